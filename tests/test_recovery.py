"""A small Grounding DINO, trained here on drawn shapes, loses accuracy under a shift and recovers some."""

import pytest
import stock
import tiny
import torch
from helpers import SHAPES, adapt, build_adapter, build_detector, draw_shapes, run_test, write_shapes
from real_shift import COMPONENTS

from mmdet_ttaod.apis import editing
from mmdet_ttaod.apis.fitting import fit
from mmdet_ttaod.models.editing.distillation import compute_distillation_loss, compute_soft_targets
from mmdet_ttaod.structures.detections import Detections

STEPS, BATCH = 300, 8


def train_detector(directory, dinov2, seed=0):
    torch.manual_seed(seed)
    overrides = tiny.overrides(tiny.GDINO, tiny.write_bert(directory / 'bert'), layers=1, queries=6)
    overrides['backbone']['drop_path_rate'] = 0.0
    model = stock.build_model(tiny.GDINO, overrides)
    model.bbox_head.init_weights()
    torch.nn.init.normal_(model.level_embed)
    torch.save(model.state_dict(), directory / 'shapes.pth')
    settings = dict(checkpoint=str(directory / 'shapes.pth'), overrides=overrides)
    file = tiny.write_detector_file(directory / 'shapes.py', 'mm-gdino-t', settings, dinov2, threshold=0.3)
    detector = build_detector(file)
    detector.set_classes(SHAPES)
    weights = [weight.requires_grad_() for name, weight in detector.net.named_parameters() if 'language' not in name]
    optimizer = torch.optim.AdamW(weights)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, total_steps=STEPS, pct_start=0.1)
    for step in range(STEPS):
        samples = [draw_shapes(1000 + step * BATCH + index) for index in range(BATCH)]
        images = [torch.from_numpy(image).permute(2, 0, 1) for image, _, _ in samples]
        targets = [
            Detections.from_ground_truth(torch.tensor(boxes) / 64, torch.tensor(labels)) for _, boxes, labels in samples
        ]
        detector.compute_total_loss(images, targets).backward()
        torch.nn.utils.clip_grad_norm_(weights, 0.1)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    torch.save(detector.net.state_dict(), directory / 'shapes.pth')
    return file


@pytest.fixture(scope='module')
def detector(tmp_path_factory, dinov2):
    return train_detector(tmp_path_factory.mktemp('trained'), dinov2)


def test_ttaod_recovers_accuracy_lost_to_a_shift(detector, tmp_path):
    data = write_shapes(tmp_path / 'data', range(160))
    shift = ('--corruption', 'brightness', '--severity', 4, '--baseline')
    # The paper's rates, with a momentum that suits a stream of 40 steps.
    settings = ('--batch-size', 4, '--cfg-options', 'model.teacher.momentum=0.8')
    clean = run_test(tmp_path / 'clean', detector, data, '--limit', 40, method='frozen')['domains']['clean']
    shifted = run_test(tmp_path / 'shifted', detector, data, *shift, *settings)['domains']['brightness']
    print(f'mAP: clean {clean["mAP"]:.1f}, frozen {shifted["frozen"]["mAP"]:.1f}, adapted {shifted["mAP"]:.1f}')
    assert clean['mAP'] > 70 and shifted['frozen']['mAP'] < clean['mAP'] - 10
    assert shifted['mAP'] > shifted['frozen']['mAP'] + 2


def score_auto(detector, data, work_dir, *flags, only=None):
    """The frozen mAP and that of `auto`, or of its components named in `only`."""
    omitted = [f'model.{name}=None' for name in COMPONENTS if only and name not in only]
    results = run_test(
        work_dir, detector, data, '--baseline', *flags, '--cfg-options', 'seed=0', *omitted, method='auto'
    )
    (scores,) = results['domains'].values()
    return scores['frozen']['mAP'], scores['mAP']


@pytest.fixture(scope='module')
def small_objects(tmp_path_factory):
    """Images of 120 pixels, in which the shapes are about half as large as in training."""
    return write_shapes(tmp_path_factory.mktemp('small_objects'), range(60), size=(120, 120))


def test_tiling_finds_small_objects(detector, small_objects, tmp_path):
    frozen, tiled = score_auto(detector, small_objects, tmp_path, only=('clustering', 'tiling'))
    assert tiled > frozen + 5


def test_filters_recover_accuracy_lost_to_low_contrast(detector, tmp_path):
    data = write_shapes(tmp_path / 'data', range(60))
    frozen, filtered = score_auto(detector, data, tmp_path / 'run', '--corruption', 'contrast', only=['correction'])
    assert filtered > frozen + 5


@pytest.mark.parametrize('component', ['containment', 'normalization', 'rescoring'])
def test_component_keeps_the_accuracy_on_the_training_domain(detector, component, tmp_path):
    data = write_shapes(tmp_path / 'data', range(60))
    frozen, adapted = score_auto(detector, data, tmp_path / 'run', only=('clustering', component))
    assert frozen > 70 and adapted > frozen - 0.5


def test_fit_moves_the_student_towards_the_teacher_on_unseen_images(detector, tmp_path):
    unlabelled = write_shapes(tmp_path / 'data', range(40), size=(120, 120)).parent / 'images'
    fit(unlabelled, tmp_path / 'small.task', SHAPES, detector=detector, precision='fp32', distillation=dict(lr=1e-3))
    editing.merge([tmp_path / 'small.task'], tmp_path / 'fitted.safetensors', 'average', detector=detector)
    teacher = build_adapter(detector, 'auto', tiling=dict(max_passes=5))
    samples = adapt(teacher, [draw_shapes(seed, (120, 120))[0] for seed in range(100, 140)])
    targets = compute_soft_targets([sample.queries for sample in samples], threshold_ratio=0.35)
    student = build_detector(detector, checkpoint=str(tmp_path / 'fitted.safetensors'))
    student.set_classes(SHAPES)
    base_loss, fitted_loss = (
        compute_distillation_loss(model, [sample.inputs for sample in samples], targets)
        for model in (teacher.detector, student)
    )
    assert fitted_loss < 0.95 * base_loss
