"""Scores a method on difficult streams: very short ones, one sorted by class, or a video of near-equal frames.

Each domain is split into pieces of `--lengths` images, and the method is reset for each piece.
"""

import argparse
from statistics import fmean

import numpy as np

from mmdet_ttaod import AdaptiveDetector
from mmdet_ttaod.datasets.images import read_image
from mmdet_ttaod.datasets.labelled_source import load_labelled_data
from mmdet_ttaod.datasets.transforms.corruptions import corrupt, expand_corruptions
from mmdet_ttaod.evaluation.coco_results import to_box_table
from mmdet_ttaod.evaluation.scores import compute_scores

import pass_cache  # isort: skip  # noqa: F401


def predict_in_pieces(model: AdaptiveDetector, images: list[np.ndarray], length: int) -> np.ndarray:
    """A row of (image index, x, y, width, height, score, label) for each detection."""
    tables = []
    for start in range(0, len(images), length):
        model.reset()
        for index, sample in enumerate(model(images[start : start + length]), start):
            instances = sample.pred_instances
            tables.append(to_box_table(index, instances.bboxes, instances.scores, instances.labels))
    return np.concatenate(tables)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('data')
    parser.add_argument('--split')
    parser.add_argument('--detector', default='owlvit-b32')
    parser.add_argument('--method', default='auto')
    parser.add_argument('--corruption', nargs='+', default=['all'])
    parser.add_argument('--lengths', nargs='+', type=int, default=[4, 20])
    parser.add_argument('--limit', type=int)
    parser.add_argument('--cache', help='a directory for the outputs of each view, if the method trains nothing')
    parser.add_argument('--sort-by-class', action='store_true', help="order the images by their first box's class")
    parser.add_argument('--frames', type=int, default=1, help='repeat each image, with new sensor noise each time')
    options = parser.parse_args()
    data, vocabulary = load_labelled_data(dict(path=options.data, split=options.split), limit=options.limit)
    entries = [image for image in data.images for _ in range(options.frames)]
    if options.sort_by_class:
        entries.sort(key=lambda image: [box.label for box in image.boxes[:1]])
    data.images[:] = entries
    cache = dict(cache=dict(type='PassCache', directory=options.cache)) if options.cache else {}
    frozen = AdaptiveDetector(vocabulary.names, options.detector, 'frozen', model=cache)
    model = AdaptiveDetector(vocabulary.names, frozen.detector, options.method, model=cache)
    print(f'{"mAP":20}', *(f'{heading:>7}' for heading in ('frozen', *options.lengths)))
    rows = []
    for name in expand_corruptions(options.corruption):
        images = [corrupt(read_image(*image.file), name, 5, 0, image.file.path.stem) for image in data.images]
        if options.frames > 1:
            random = np.random.default_rng(0)
            images = [
                (image + random.normal(0, 2, image.shape)).round().clip(0, 255).astype(np.uint8) for image in images
            ]
        runs = [(frozen, len(images)), *((model, length) for length in options.lengths)]
        rows.append([compute_scores(data, predict_in_pieces(each, images, length))['mAP'] for each, length in runs])
        print(f'{name:20}', *(f'{value:7.1f}' for value in rows[-1]), flush=True)
    print(f'{"mean":20}', *(f'{fmean(column):7.1f}' for column in zip(*rows, strict=True)))


if __name__ == '__main__':
    main()
