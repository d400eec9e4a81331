"""The F1 of the default labels, at IoU 0.5, beside that of the best fixed threshold for each real shift."""

import argparse
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from mmengine.dataset import pseudo_collate
from real_shift import OTHER_STREAMS, REAL_SHIFTS
from torchvision.ops import box_convert, box_iou

from mmdet_ttaod import AdaptiveDetector
from mmdet_ttaod.cli import build_parser, flags
from mmdet_ttaod.datasets.images import read_image
from mmdet_ttaod.datasets.labelled import LabelledImage
from mmdet_ttaod.datasets.labelled_source import load_labelled_data
from mmdet_ttaod.structures.detections import Detections
from mmdet_ttaod.structures.samples import pack_image


def match_objects(objects: Detections, image: LabelledImage, names: tuple[str, ...]) -> np.ndarray:
    """For each object by descending score: 1 if it matches a box, 0 if not, and -1 if it matches an ignored one."""
    truth = box_convert(torch.tensor([box.xywh for box in image.boxes]).view(-1, 4), 'xywh', 'xyxy')
    same_class = objects.labels[:, None] == torch.tensor([names.index(box.label) for box in image.boxes])
    overlaps = (box_iou(objects.to_pixels(image.height, image.width).boxes, truth) * same_class).numpy()
    outcomes = np.zeros(len(objects))
    for row in range(len(objects)):
        if overlaps[row].max(initial=0) >= 0.5:
            column = overlaps[row].argmax()
            outcomes[row] = -1 if image.boxes[column].ignored else 1
            overlaps[:, column] *= image.boxes[column].ignored
    return outcomes


def measure_stream(options: argparse.Namespace, stream: str) -> tuple[float, float]:
    """The F1 of the default labels and of the best threshold."""
    directory, image_count, data_flags = (REAL_SHIFTS | OTHER_STREAMS)[stream]
    parsed = build_parser().parse_args(
        ['test', 'ttaod/own_data.py', '--data', str(options.data / directory), *data_flags]
    )
    limit = min(filter(None, (image_count, options.limit)), default=None)
    settings = flags.resolve_config(parsed, parsed.config).data
    data, vocabulary = load_labelled_data(settings, limit=limit)
    cache = dict(cache=dict(type='PassCache', directory=str(options.cache)))
    adapter = AdaptiveDetector(
        vocabulary.names,
        options.detector,
        options.method,
        prompts=settings.prompts,
        checkpoint=options.checkpoint,
        model=cache,
    ).adapter
    rows = []
    for start in range(0, len(data.images), adapter.batch_size):
        images = data.images[start : start + adapter.batch_size]
        samples = adapter.test_step(
            pseudo_collate([pack_image(read_image(*item.file), adapter.test_view) for item in images])
        )
        for image, sample in zip(images, samples, strict=True):
            objects = adapter.select_labels(sample, threshold=0)
            is_default = np.arange(len(objects)) < len(adapter.select_labels(sample))
            rows.append(np.column_stack([objects.scores, match_objects(objects, image, vocabulary.names), is_default]))
        adapter.adapt_step(samples)
    table = np.concatenate(rows)
    _, hits, is_default = table[table[:, 1] >= 0][np.argsort(-table[table[:, 1] >= 0, 0])].T
    box_count = sum(not box.ignored for image in data.images for box in image.boxes)
    best = (2 * hits.cumsum() / (box_count + np.arange(1, len(hits) + 1))).max()
    return 2 * (hits * is_default).sum() / (box_count + is_default.sum()), best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('data', type=Path)
    parser.add_argument('--detector', default='owlvit-b32')
    parser.add_argument('--checkpoint')
    parser.add_argument('--method', default='auto')
    parser.add_argument('--streams', nargs='+', choices=[*REAL_SHIFTS, *OTHER_STREAMS], default=list(REAL_SHIFTS))
    parser.add_argument('--limit', type=int)
    parser.add_argument('--cache', type=Path, default=Path('work_dirs/pass_cache'))
    options = parser.parse_args()
    rows = []
    print(f'{"F1":12} default    best   ratio')
    for stream in options.streams:
        default, best = measure_stream(options, stream)
        rows.append((default, best, default / best))
        print(f'{stream:12}', *(f'{value:7.3f}' for value in rows[-1]), flush=True)
    print(f'{"mean":12}', *(f'{fmean(column):7.3f}' for column in zip(*rows, strict=True)))


if __name__ == '__main__':
    main()
