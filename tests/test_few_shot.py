"""Few-shot learning: augmentation, the quality focal loss, shrinkage, and unlabelled images."""

import math
from dataclasses import replace
from itertools import cycle
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import build_detector, ttaod
from test_editing import CPU, learn_task
from torch.testing import assert_close

from mmdet_ttaod.apis import editing
from mmdet_ttaod.apis.shrinkage import ShotEvidence, compute_change_scale, compute_mean_distance, measure_evidence
from mmdet_ttaod.datasets.formats import read_labelled
from mmdet_ttaod.datasets.images import read_image
from mmdet_ttaod.datasets.transforms.views import View
from mmdet_ttaod.models.editing.augmentation import build_mosaic, zoom_image
from mmdet_ttaod.models.editing.losses import compute_quality_focal_loss
from mmdet_ttaod.models.editing.shots import get_targets, sample_shots
from mmdet_ttaod.models.editing.statistics import gather_statistics, to_gram_matrix
from mmdet_ttaod.models.editing.task_file import TASK_KIND, TensorFile
from mmdet_ttaod.structures.detections import Detections, Queries
from mmdet_ttaod.utils.errors import InputError
from mmdet_ttaod.utils.randomness import seed_random_state

RECIPE = dict(steps=3, lr=1e-2, view=[dict(type='ResizeView', short_side=64)])
COLORS = np.array([(255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 0)], np.uint8)


def draw_rectangle(label, size, box):
    """A black image of (height, width) `size` with one rectangle in the color of `label`."""
    image = np.zeros((*size, 3), np.uint8)
    image[box[1] : box[3], box[0] : box[2]] = COLORS[label]
    return image, Detections.from_pixels(torch.tensor([box]), torch.tensor([label]), size)


def assert_boxes_enclose_their_colors(image, targets):
    for box, label in zip(targets.to_pixels(*image.shape[:2]).boxes, targets.labels, strict=True):
        y, x = (np.abs(image.astype(int) - COLORS[label]).max(2) < 100).nonzero()
        assert box.tolist() == pytest.approx([x.min(), y.min(), x.max() + 1, y.max() + 1], abs=1.6)


@pytest.mark.parametrize('seed', range(6))
def test_mosaic_keeps_an_object_of_each_image_under_its_box(seed):
    sizes, boxes = (
        [(80, 120), (60, 60), (200, 90), (80, 120)],
        [(0, 0, 20, 15), (40, 45, 60, 60), (30, 90, 50, 130), (10, 10, 100, 70)],
    )
    with seed_random_state(seed):
        image, targets = build_mosaic(list(map(draw_rectangle, range(4), sizes, boxes)), (0.75, 1.4))
    assert image.shape == (160, 240, 3) and targets.labels.tolist() == [0, 1, 2, 3]
    assert_boxes_enclose_their_colors(image, targets)


@pytest.mark.parametrize('zoom', [0.5, 1, 3])
def test_zoom_scales_the_object_and_keeps_it_in_view(zoom):
    with seed_random_state(0):
        image, targets = zoom_image(draw_rectangle(0, (80, 120), (96, 4, 120, 20)), (zoom, zoom))
    assert_close(targets.boxes[0, 2:] - targets.boxes[0, :2], torch.full((2,), 0.2 * zoom))
    assert_boxes_enclose_their_colors(image, targets)


def test_mosaic_of_images_without_objects_has_no_boxes():
    image, targets = draw_rectangle(0, (1, 40), (0, 0, 1, 1))
    assert len(build_mosaic([(image, targets[:0])] * 4, (0.75, 1.4))[1]) == 0


def test_quality_focal_loss_trains_the_matched_score_towards_its_iou():
    queries = Queries(torch.tensor([[0, 0, 0.4, 0.5], [0.6, 0.6, 1, 1]]), torch.tensor([[0.5], [0.2]]), None)
    target = Detections.from_ground_truth(torch.tensor([[0, 0, 0.5, 0.5]]), torch.tensor([0]))
    detector = SimpleNamespace(predict_queries=lambda views: [queries])
    background = -math.log(0.8) * 0.2**2
    matched = math.log(2) * (0.8 - 0.5) ** 2 + (0.05 + 0.1) + (1 - 0.8)
    assert compute_quality_focal_loss(detector, [None], [target]).item() == pytest.approx(background + matched)
    empty = compute_quality_focal_loss(detector, [None], [target[:0]]).item()
    assert empty == pytest.approx(background + math.log(2) * 0.5**2)


@pytest.mark.parametrize(
    ('base_map', 'boxes_per_class', 'diversity', 'expected'),
    [
        (1, 10, 1.0, 0.02 / 2.02),  # a good model and unrelated photos
        (0, 2, 1.0, 2.004 / 4.004),  # a poor model
        (0.5, 256, 1.0, 1.512 / 3.512),
        (1, 1000, 1.0, 0.5),  # many boxes
        (0.5, 10, 0.1, 0.45),  # similar images
        (0.5, 10, 0.625, 0.225),
        (0.8, 10, 0.1, 0.18),
        (0, 18, 0.1, 18.036 / 20.036),  # the larger of the two
        (1, 1, None, 0.25),
    ],
)
def test_change_scale_follows_the_evidence(base_map, boxes_per_class, diversity, expected):
    evidence = ShotEvidence(base_map, boxes_per_class, diversity)
    assert compute_change_scale(evidence, shrinkage=2) == pytest.approx(expected)


def test_mean_distance_is_over_pairs_and_ignores_length():
    embeddings = torch.tensor([[2.0, 0], [0, 5], [-1, 0]])
    assert compute_mean_distance(list(embeddings)) == pytest.approx((1 + 1 + 2) / 3)


def test_shots_are_scored_in_their_own_pixels_and_compared_with_unrelated_photos(shapes):
    data = read_labelled(shapes)
    data = replace(data, images=[replace(image, width=3 * image.width) for image in data.images[:2]])
    targets = [get_targets(image, data) for image in data.images]
    photo_features = cycle(torch.eye(5)[:, None])  # at a distance of 1 from each other

    def predict_queries(views):
        return [SimpleNamespace(features=next(photo_features)) if torch.is_tensor(views[0]) else views[0]]

    def measure(detections, support=data):
        detector = SimpleNamespace(
            predict_queries=predict_queries,
            select_detections=lambda queries: queries.detections,
            resize=dict(type='ResizeView', short_side=32),
        )
        features = torch.tensor([[1.0, 0, 0, 0, 0], [0.6, 0.8, 0, 0, 0]])[: len(detections), None]
        views = [SimpleNamespace(detections=a, features=b) for a, b in zip(detections, features, strict=True)]
        return measure_evidence(detector, support, views)

    assert measure(targets) == pytest.approx((1, sum(map(len, targets)) / 2, 0.4))
    assert measure([found[found.labels == 0] for found in targets]).base_map == pytest.approx(0.5)
    assert measure(targets[:1], replace(data, images=data.images[:1])).diversity is None


def test_task_keeps_the_stated_fraction_of_the_change(owl, shapes, tmp_path):
    metadata = editing.learn(shapes, tmp_path / 'shrunk', 1, detector=owl, finetune=RECIPE, **CPU)
    shrunk = TensorFile(tmp_path / 'shrunk', TASK_KIND)
    whole = TensorFile(learn_task(owl, shapes, tmp_path / 'whole', 1, finetune=dict(RECIPE, shrinkage=0)), TASK_KIND)
    assert 0.3 < metadata['change_scale'] < 0.9
    for name in whole.get_weight_names():
        assert_close(shrunk.get('change', name), metadata['change_scale'] * whole.get('change', name))


def test_default_recipe_lowers_its_loss_on_the_shots(owl, shapes, tmp_path):
    recipe = dict(steps=30, lr=1e-3, view=RECIPE['view'])
    learn_task(owl, shapes, tmp_path / 'task', 1, finetune=recipe)
    editing.merge([tmp_path / 'task'], tmp_path / 'merged.safetensors', detector=owl, **CPU)
    support, losses = sample_shots(read_labelled(shapes), 1, seed=0), []
    for checkpoint in (None, str(tmp_path / 'merged.safetensors')):
        detector = build_detector(owl, checkpoint=checkpoint)
        detector.set_classes(list(support.categories))
        views = [View([detector.resize])(read_image(*image.file)) for image in support.images]
        targets = [get_targets(image, support) for image in support.images]
        losses.append(compute_quality_focal_loss(detector, views, targets).item())
    assert losses[1] < 0.9 * losses[0]


def test_augmented_views_raise_the_rank_of_the_statistics(owl, shapes, tmp_path):
    ranks = []
    for view_count in (0, 4):
        recipe = dict(RECIPE, min_statistics_views=view_count)
        task = TensorFile(learn_task(owl, shapes, tmp_path / str(view_count), 1, finetune=recipe), TASK_KIND)
        gram = to_gram_matrix(task.get('keys', max(task.get_weight_names())))
        ranks.append(torch.linalg.matrix_rank(gram, rtol=1e-6))
    assert ranks[1] > ranks[0]


def test_warmup_starts_at_a_fraction_of_the_learning_rate(owl, shapes, tmp_path):
    sizes = []
    for warmup_steps in (0, 4):
        recipe = dict(RECIPE, steps=1, warmup_steps=warmup_steps)
        task = TensorFile(learn_task(owl, shapes, tmp_path / str(warmup_steps), 1, finetune=recipe), TASK_KIND)
        sizes.append(task.get('change', max(task.get_weight_names())).norm().item())
    assert sizes[1] == pytest.approx(sizes[0] / 5, rel=0.01)


def test_extra_views_do_not_raise_the_weight_of_a_task(owl):
    detector, view = build_detector(owl), torch.arange(3 * 64 * 64).view(3, 64, 64).byte()
    detector.set_classes(['cat'])
    once, repeated = (
        gather_statistics(detector, [view] * count, 1, detector.get_ffn_outputs(), count) for count in (1, 3)
    )
    for name, keys in once.items():
        assert_close(to_gram_matrix(repeated[name]), to_gram_matrix(keys), atol=1e-4, rtol=1e-4)


def test_unlabelled_images_continue_from_the_shots(owl, shapes, tmp_path, capsys):
    changes, command = {}, ('abme', 'learn', '--data', shapes, '--shots', 1, '--detector', owl, '--precision', 'fp32')
    for name, lr in dict(shots=None, still=0, trained=1e-3).items():
        config = tmp_path / f'{name}.py'
        config.write_text(
            f"_base_ = [__import__('mmdet_ttaod').config_path('abme/fit.py')]\nfinetune = {RECIPE!r}\n"
            f'distillation = dict(steps=2, lr={lr})\nmax_images = 3'
        )
        unlabelled = () if lr is None else ('--unlabelled', shapes.parent / 'images')
        ttaod(*command, '--config', config, '--out', tmp_path / name, *unlabelled)
        assert ('model-labelled' in capsys.readouterr().out) == bool(unlabelled)
        task = TensorFile(tmp_path / name, TASK_KIND)
        changes[name] = task.get('change', max(task.get_weight_names()))
    assert torch.equal(changes['still'], changes['shots']) and not torch.equal(changes['trained'], changes['shots'])


@pytest.mark.parametrize(
    ('fields', 'message'),
    [
        (dict(finetune=dict(zoom=2)), 'finetune.zoom must be'),
        (dict(finetune=dict(mosaic=2)), 'finetune.mosaic must be'),
        (dict(finetune=dict(shrinkage=-1)), 'finetune.shrinkage must be'),
        (dict(finetune=dict(loss='hinge')), 'finetune.loss'),
        (dict(unlabelled='missing-directory'), 'missing-directory'),
    ],
)
def test_invalid_settings_are_refused_before_training(owl, shapes, tmp_path, fields, message):
    with pytest.raises(InputError, match=message):
        learn_task(owl, shapes, tmp_path / 'task', **fields)
    assert not (tmp_path / 'task_log').exists()
