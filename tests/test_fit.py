"""`ttaod fit`: soft targets, their geometry under augmentation, the loss, and the task file."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import SHAPES, ttaod
from PIL import Image
from torch.testing import assert_close

from mmdet_ttaod import AdaptiveDetector
from mmdet_ttaod.apis import editing
from mmdet_ttaod.datasets.labelled import ImageFile
from mmdet_ttaod.datasets.transforms.views import View
from mmdet_ttaod.models.editing.distillation import (
    DistillationDataset,
    SoftTargets,
    compute_distillation_loss,
    compute_soft_targets,
)
from mmdet_ttaod.structures.detections import Queries
from mmdet_ttaod.utils.errors import InputError
from mmdet_ttaod.utils.randomness import seed_random_state

BOXES = torch.tensor([[0.25, 0.25, 0.5, 0.75], [0.6, 0.1, 0.9, 0.3], [0.0, 0.0, 0.1, 0.1]])


def test_soft_targets_are_one_half_at_the_threshold_and_omit_an_absent_class():
    scores = torch.tensor([[0.8, 0.0], [0.4, 0.0], [0.0, 0.002]])
    (targets,) = compute_soft_targets([Queries(BOXES, scores, None)], threshold_ratio=0.5)
    assert_close(targets.scores, torch.tensor([[16 / 17, 0], [0.5, 0]]))


@pytest.mark.parametrize('zoom', [0.66, 1.0, 1.5])
@pytest.mark.parametrize('seed', range(3))
def test_targets_follow_their_object_through_zoom_and_flip(zoom, seed, tmp_path):
    image = np.zeros((80, 120, 3), np.uint8)
    image[20:60, 30:60] = 255
    Image.fromarray(image).save(tmp_path / 'a.png')
    view = View([dict(type='RandomFlip', prob=0.5), dict(type='ResizeView', short_side=64)])
    dataset = DistillationDataset(
        [ImageFile(tmp_path / 'a.png', True)], [SoftTargets(BOXES[:1], torch.ones(1, 2))], view, (zoom, zoom)
    )
    with seed_random_state(seed):
        pixels, targets = dataset[0]
    y, x = (pixels[0] > 200).nonzero().T
    assert_close(
        targets.boxes[0] * 64, torch.stack([x.min(), y.min(), x.max() + 1, y.max() + 1]).float(), atol=1.1, rtol=0
    )


def test_loss_of_a_matching_box_is_the_cross_entropy_of_all_scores():
    detector = SimpleNamespace(predict_queries=lambda views: [Queries(BOXES[:2], torch.tensor([[0.1], [0.8]]), None)])
    loss = compute_distillation_loss(detector, [None], [SoftTargets(BOXES[1:2], torch.ones(1, 1))])
    assert loss.item() == pytest.approx(-math.log(0.9) - math.log(0.8), abs=1e-5)


def test_fit_writes_a_task_that_merges_and_changes_predictions(any_detector, shapes, tmp_path):
    images, task, merged = shapes.parent / 'images', tmp_path / 'domain.task', tmp_path / 'merged.safetensors'
    command = ('fit', images, '--classes', *SHAPES, '--out', task, '--detector', any_detector, '--precision', 'fp32')
    ttaod(*command, '--cfg-options', 'distillation.steps=3', 'distillation.lr=1e-3', 'max_images=3')
    (metadata,) = editing.merge([task], merged, 'abme', detector=any_detector)
    assert (list(metadata['classes']), metadata['images']) == (SHAPES, 3) and metadata['objects'] > 0
    base, fitted = (
        AdaptiveDetector(SHAPES, any_detector, 'frozen', checkpoint=checkpoint)(images / '00000.png').pred_instances
        for checkpoint in (None, merged)
    )
    assert fitted.scores.isfinite().all() and not torch.equal(base.scores, fitted.scores)
    with pytest.raises(InputError, match='exists'):
        ttaod(*command)
