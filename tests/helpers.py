"""What many tests need: detectors, drawn shapes, and the command run in this process."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from mmdet.registry import MODELS
from mmengine.dataset import pseudo_collate
from PIL import Image, ImageDraw

from mmdet_ttaod.cli import build_parser
from mmdet_ttaod.datasets.vocabulary import Vocabulary
from mmdet_ttaod.engine.config import read_config, resolve_adapter_config, resolve_detector_config
from mmdet_ttaod.structures.samples import pack_image

ROOT = Path(__file__).parent.parent
SHAPES = ['disc', 'square']


def config(name='ttaod/own_data.py', **fields):
    cfg = read_config(name)
    cfg.merge_from_dict({'device': 'cpu', 'precision': 'fp32', **fields})
    return cfg


def build_detector(name, **settings):
    return MODELS.build(resolve_detector_config(config(detector=name, model=dict(detector=settings))))


def build_adapter(detector, /, method='ttaod', classes=SHAPES, seed=0, **model):
    adapter = MODELS.build(resolve_adapter_config(config(detector=detector, method=method, model=model)))
    adapter.reset_state(Vocabulary.from_names(classes), seed)
    return adapter


def apply_prompts(detector, prompts, method, *arguments):
    with detector.use_prompts(**prompts._asdict()):
        return method(*arguments)


def pack_batch(adapter, images):
    return pseudo_collate([pack_image(image, adapter.test_view) for image in images])


def adapt(adapter, images):
    """Predicts and adapts batch by batch, and returns the samples."""
    samples = []
    for start in range(0, len(images), adapter.batch_size):
        outputs = adapter.test_step(pack_batch(adapter, images[start : start + adapter.batch_size]))
        adapter.adapt_step(outputs)
        samples += outputs
    return samples


def get_prediction_tensors(samples):
    return [[sample.pred_instances.get(field) for field in ('bboxes', 'scores', 'labels')] for sample in samples]


def ttaod(*arguments):
    """Runs the command, letting its errors through."""
    options = build_parser().parse_args([str(argument) for argument in arguments])
    options.run(options)


def run_test(work_dir, detector, data, *flags, config='ttaod/own_data.py', method='ttaod'):
    ttaod(
        *('test', config, '--detector', detector, '--method', method, '--data', data, '--work-dir', work_dir),
        *('--device', 'cpu', '--precision', 'fp32', '--cfg-options', 'test_dataloader.num_workers=0', *flags),
    )
    return json.loads((work_dir / 'results.json').read_text())


def predictions(work_dir, domain='clean'):
    return json.loads((work_dir / domain / 'predictions.json').read_text())


def get_real_data(name):
    if 'TTAOD_DATA' not in os.environ:
        pytest.skip('set TTAOD_DATA to the directory of real data sets')
    return Path(os.environ['TTAOD_DATA'], name)


def draw_shapes(seed, size=(64, 64)):
    """An image with one or two shapes, their boxes in pixels, and their labels."""
    random = np.random.default_rng(seed)
    image = Image.new('RGB', size, tuple(random.integers(0, 50, 3).tolist()))
    boxes, labels = [], []
    for half in random.permutation(2)[: random.integers(1, 3)]:
        side, label = int(random.integers(18, 29)), int(random.integers(2))
        x, y = int(half * size[0] // 2 + random.integers(size[0] // 2 - side)), int(random.integers(size[1] - side))
        color = np.roll([230, 90, 90], label) + random.integers(-25, 25, 3)
        pen = ImageDraw.Draw(image)
        (pen.rectangle if label else pen.ellipse)([x, y, x + side - 1, y + side - 1], tuple(color.tolist()))
        boxes.append([x, y, x + side, y + side])
        labels.append(label)
    return np.array(image), boxes, labels


def draw_shape_images(count):
    return [draw_shapes(seed)[0] for seed in range(count)]


def write_shapes(directory, seeds, size=(64, 64), names=SHAPES):
    """A COCO data set of drawn shapes. Returns its annotation file."""
    (directory / 'images').mkdir(parents=True)
    images, annotations = [], []
    for seed in seeds:
        image, boxes, labels = draw_shapes(seed, size)
        Image.fromarray(image).save(directory / 'images' / f'{seed:05d}.png')
        images.append(dict(id=seed + 100, file_name=f'{seed:05d}.png', width=size[0], height=size[1]))
        for (x1, y1, x2, y2), label in zip(boxes, labels, strict=True):
            box = dict(bbox=[x1, y1, x2 - x1, y2 - y1], area=(x2 - x1) * (y2 - y1), iscrowd=0)
            annotations.append(dict(box, id=len(annotations) + 1, image_id=seed + 100, category_id=7 - 4 * label))
    categories = [dict(id=7, name=names[0]), dict(id=3, name=names[1])]
    path = directory / 'shapes.json'
    path.write_text(json.dumps(dict(info={}, images=images, annotations=annotations, categories=categories)))
    return path
