"""Writes the files in this directory. Run it here, with a checkout of commit ca28b34 and its tests on PYTHONPATH.

The models have random weights, and the images are drawn shapes. Never regenerate the files with newer code.
"""

import mmdet_ttaod  # isort: skip

import json
import shutil
from pathlib import Path

import numpy as np
import tiny
import torch
from helpers import SHAPES, ttaod, write_shapes
from PIL import Image
from transformers import Dinov2Config, Dinov2Model, OwlViTConfig, OwlViTForObjectDetection

from mmdet_ttaod.apis import editing

OPTIONS = dict(detector='small-owl.py', device='cpu', precision='fp32')
METHODS = {
    'auto': {},
    'ttaod': {},
    'ttaod-skip': dict(skipping=dict(first_batches=2, interval=3)),
    'tent': {},
    'mean-teacher': {},
}


def write_models():
    config = OwlViTConfig.from_pretrained(tiny.write_owlvit(Path('owl')))
    for tower in (config.text_config, config.vision_config):
        tower.update(dict(hidden_size=12, intermediate_size=16, num_hidden_layers=1))
    config.vision_config.update(dict(image_size=32, patch_size=8))
    config.projection_dim = 12
    torch.manual_seed(0)
    model = OwlViTForObjectDetection(config).requires_grad_(False)
    for name, weight in model.named_parameters():
        if weight.dim() > 1:
            weight.normal_(std=0.3 if 'embedding.' in name and 'patch' not in name else weight[0].numel() ** -0.5)
    model.class_head.logit_scale.bias.fill_(2)
    model.class_head.logit_scale.weight.mul_(0.1)
    model.class_head.logit_shift.weight.mul_(0.1)
    model.save_pretrained('owl')
    config = Dinov2Config(
        hidden_size=8, num_hidden_layers=1, num_attention_heads=2, image_size=28, initializer_range=0.2
    )
    Dinov2Model(config).save_pretrained('dinov2')


def predict(detector, images):
    samples = [sample.pred_instances for sample in detector(images, learn=False)]
    return [torch.column_stack([item.bboxes, item.scores, item.labels]).tolist() for item in samples]


def write_noisy_image(images):
    """Search for noise on which `auto` adopts its denoiser, so that its state changes the predictions."""
    detector = mmdet_ttaod.AdaptiveDetector(SHAPES, method='auto', **OPTIONS)
    for seed in range(100):
        noise = np.random.default_rng(seed).normal(60, 40, (64, 64, 3))
        pixels = np.array(Image.open(images[seed % len(images)])) + noise
        Image.fromarray(pixels.clip(0, 255).astype('uint8')).save('noisy.png')
        detector.reset()
        detector(['noisy.png'] * 20)
        if 'It is in use' in detector.summary()['notes'][0]:
            return
    raise RuntimeError('No seed makes auto adopt a filter.')


def main():
    write_models()
    data = write_shapes(Path('shapes'), range(4))
    images = sorted(map(str, Path('shapes/images').iterdir()))
    write_noisy_image(images)
    queries = ['noisy.png', images[1]]
    expected = dict(frozen=predict(mmdet_ttaod.AdaptiveDetector(SHAPES, method='frozen', **OPTIONS), queries))
    for method, model in METHODS.items():
        detector = mmdet_ttaod.AdaptiveDetector(SHAPES, method=method, model=model, **OPTIONS)
        detector(['noisy.png'] * 20 if method == 'auto' else images * 2)
        detector.save(f'{method}.state')
        expected[method] = dict(model=model, summary=detector.summary(), loaded=predict(detector, queries))
        detector(images)
        expected[method]['continued'] = predict(detector, queries)

    tasks = ['first.task', 'second.task']
    for seed, task in enumerate(tasks):
        editing.learn(data, task, 1 + seed, seed=seed, **OPTIONS)
    editing.add('both.total', tasks)
    for name in ('merged.safetensors', 'merged.pth'):
        editing.merge(tasks, name, retain='shapes/images', retain_classes=SHAPES, **OPTIONS)
    merged = mmdet_ttaod.AdaptiveDetector(SHAPES, method='frozen', checkpoint='merged.safetensors', **OPTIONS)
    expected['merged'] = predict(merged, queries)
    Path('expected.json').write_text(json.dumps(expected))

    # Label the images with two of the frozen model's boxes, so that the scores are not zero.
    content = json.loads(data.read_text())
    detections = predict(mmdet_ttaod.AdaptiveDetector(SHAPES, method='frozen', **OPTIONS), images)
    boxes = [
        (image['id'], row) for image, rows in zip(content['images'], detections, strict=True) for row in rows[:3:2]
    ]
    content['annotations'] = [
        dict(id=number, image_id=image_id, category_id=7 - 4 * int(label), bbox=[x1, y1, x2 - x1, y2 - y1])
        for number, (image_id, (x1, y1, x2, y2, _, label)) in enumerate(boxes, 1)
    ]
    Path('shapes/model_labelled.json').write_text(json.dumps(content))
    flags = [f'--{key}={value}' for key, value in OPTIONS.items()]
    flags += ['--data=shapes/model_labelled.json', '--cfg-options', 'test_dataloader.num_workers=0']
    ttaod('test', 'ttaod/own_data.py', '--method=tent', '--baseline', '--work-dir=results', *flags)
    ttaod('report', 'results')
    for path in [*Path().glob('*_log'), *Path('results').glob('2*')]:
        shutil.rmtree(path)
    for path in Path().rglob('*.lock'):
        path.unlink()


if __name__ == '__main__':
    main()
