"""Clustering, tiling, containment, normalization, rescoring and the label threshold, on values worked out by hand."""

import cv2
import numpy as np
import pytest
import torch
from helpers import adapt, build_adapter, draw_shape_images, get_prediction_tensors
from torch.testing import assert_close

from mmdet_ttaod.models.components.containment import ContainmentSuppression
from mmdet_ttaod.models.components.hazard import to_hazard, to_score
from mmdet_ttaod.models.components.tiling import build_grid
from mmdet_ttaod.structures.detections import Queries
from mmdet_ttaod.structures.samples import AdaptationSample

COMPONENTS = ('correction', 'clustering', 'tiling', 'containment', 'normalization', 'rescoring')


def build_queries(boxes, hazards, features=None):
    features = torch.ones(len(boxes), 2) if features is None else torch.tensor(features).float()
    return Queries(torch.tensor(boxes).float(), to_score(torch.tensor(hazards).float()), features)


def build_components(detector, *names, **settings):
    return build_adapter(detector, 'auto', **{name: None for name in COMPONENTS if name not in names} | settings)


def run_component(component, queries):
    """Predicts one image whose next component returns `queries`, and adapts to it."""
    batch = [AdaptationSample(queries=queries)]
    (output,) = component.predict(batch, lambda _: [queries])
    component.update_state(batch)
    return output


def detect_bright_squares(inputs):
    """A mock detector that sees a white square only if it is at least 5 pixels wide in its input."""
    outputs = []
    for view in inputs:
        stats = cv2.connectedComponentsWithStats((view[0] > 127).byte().numpy())[2][1:, :4]
        boxes = np.column_stack([stats[:, :2], stats[:, :2] + stats[:, 2:]])[stats[:, 2:].max(1, initial=0) >= 5] / 64
        outputs.append(build_queries([[0, 0, 1, 1], *boxes.tolist()], [[0.001, 0], *[[0.9, 0]] * len(boxes)]))
    return outputs


def build_mock_tiling(detector, monkeypatch, **tiling):
    adapter = build_components(detector, 'clustering', 'tiling', tiling=tiling)
    monkeypatch.setattr(adapter.detector, 'predict_queries', detect_bright_squares)
    return adapter


def draw_squares(size, side, corners):
    image = np.zeros((size, size, 3), np.uint8)
    for x, y in corners:
        image[y : y + side, x : x + side] = 255
    return image


def test_hazards_keep_scores_near_one_apart_and_stay_finite():
    scores = torch.tensor([0, 1e-6, 0.9, 0.99, 0.999, 1])
    assert to_hazard(scores).tolist() == pytest.approx([0, 1e-6, 2.3026, 4.6052, 6.9078, 16.6355], rel=1e-4)
    assert_close(to_score(to_hazard(scores)), scores)


def test_clustering_averages_boxes_of_one_class_by_squared_hazard(owl):
    boxes = [[0, 0, 0.5, 0.5], [0, 0, 0.6, 0.5], [0, 0, 0.5, 0.5], [0.2, 0.2, 0.2, 0.2]]
    queries = build_queries(boxes, [[0.8, 0.1], [0.4, 0.3], [0.1, 0.5], [0.2, 0.0]])
    merged = build_components(owl, 'clustering').components.clustering.merge_queries(queries)
    assert_close(merged.boxes, torch.tensor([[0, 0, 0.52, 0.5], boxes[2], boxes[3]]))
    assert_close(to_hazard(merged.scores), torch.tensor([[0.8, 0.3], [0.1, 0.5], [0.2, 0.0]]))


def test_containment_lowers_a_group_and_its_parts_but_no_separate_box():
    boxes = [[0, 0, 0.6, 0.3], [0, 0, 0.2, 0.3], [0.4, 0, 0.6, 0.3], [0.7, 0.7, 1, 1]]
    scores = ContainmentSuppression().suppress_scores(build_queries(boxes, [[0.2], [0.8], [0.6], [0.3]])).scores
    group = 0.2 * 0.2 / (0.2 + 0.6)
    expected = [group, 0.8 * (0.8 / (0.8 + group)) ** 0.5, 0.6 * (0.6 / (0.6 + group)) ** 0.5, 0.3]
    assert_close(to_hazard(scores[:, 0]), torch.tensor(expected))


def test_normalization_raises_a_weak_image_but_keeps_the_order_of_peaks(owl):
    component = build_components(owl, 'normalization').components.normalization
    outputs = [
        to_hazard(run_component(component, build_queries([[0, 0, 1, 1]], [[peak]])).scores).item()
        for peak in [0.5] * 20 + [0.1, 0]
    ]
    assert outputs[-3:] == pytest.approx([0.5, 0.1 * 3**0.4, 0])


def test_rescoring_moves_a_score_towards_its_neighbors_only(owl):
    component = build_components(
        owl, 'rescoring', rescoring=dict(self_similarity=1.0, class_weight=1.0)
    ).components.rescoring
    box = [0, 0, 1, 1]
    first = build_queries([box] * 2, [[0.7], [0.1]], [[1, 0], [-1, 0]])
    assert_close(run_component(component, first).scores, first.scores)
    scores = run_component(component, build_queries([box] * 2, [[0.1], [0.3]], [[1, 0], [0, 1]])).scores
    assert_close(to_hazard(scores[:, 0]), torch.tensor([(0.1 * 0.4) ** 0.5, 0.3]), atol=1e-4, rtol=0)
    assert to_hazard(component.scores[:, 0]).tolist() == pytest.approx([0.7, 0.1, 0.3, 0.1])  # as before rescoring
    assert to_hazard(component.rescore_queries(first, image_index=0).scores[0]).item() == pytest.approx(
        (0.7 * 0.4) ** 0.5, abs=0.04
    )


@pytest.mark.parametrize('family', ['owl', 'gdino', 'glip'])
def test_auto_has_a_bounded_state_that_restores_exactly(request, family, tmp_path):
    settings = dict(rescoring=dict(capacity=20), normalization=dict(window=3), tiling=dict(max_box_size=5))
    adapter, resumed = (build_adapter(request.getfixturevalue(family), 'auto', **settings) for _ in range(2))
    images = draw_shape_images(8)
    adapt(adapter, images[:6])
    assert len(adapter.components.rescoring.features) == 20 and len(adapter.components.normalization.peaks) == 3
    adapter.save_state(tmp_path / 'state')
    resumed.load_state(tmp_path / 'state')
    actual, expected = (get_prediction_tensors(adapt(each, images[6:])) for each in (resumed, adapter))
    assert_close(actual, expected, atol=0, rtol=0)


def test_the_coarse_grid_has_four_tiles_of_three_fifths():
    assert_close(
        build_grid(2, 2), torch.tensor([[0, 0, 0.6, 0.6], [0.4, 0, 1, 0.6], [0, 0.4, 0.6, 1], [0.4, 0.4, 1, 1]])
    )


def test_tiling_zooms_where_objects_are_small_and_finds_smaller_ones(owl, monkeypatch):
    adapter = build_mock_tiling(owl, monkeypatch)
    small = draw_squares(128, 12, [(8, 100)]) | draw_squares(128, 7, [(30, 90)])
    large_sample, small_sample = adapt(adapter, [draw_squares(128, 60, [(10, 10)]), small])
    assert len(large_sample.tiles) == 0
    assert_close(small_sample.tiles, torch.tensor([[0, 0.4, 0.6, 1]]))
    assert_close(
        small_sample.pred_instances.bboxes[:2], torch.tensor([[8.0, 100, 20, 112], [30, 90, 37, 97]]), atol=1.5, rtol=0
    )
    assert to_hazard(small_sample.pred_instances.scores[:2]).tolist() == pytest.approx([0.9, 0.9 / 2**0.5])


def test_tiling_finds_objects_that_the_whole_large_image_does_not_show(owl, monkeypatch):
    adapter = build_mock_tiling(owl, monkeypatch)
    corners = [(x, y) for x in range(20, 380, 70) for y in range(20, 380, 70)]
    (sample,) = adapt(adapter, [draw_squares(400, 13, corners)])
    labels = adapter.select_labels(sample).to_pixels(400, 400)
    assert (
        len(labels) == len(corners)
        and torch.cdist(torch.tensor(corners).float(), labels.boxes[:, :2]).amin(1).max() < 3
    )


def test_tiling_keeps_the_mean_passes_within_the_limit(owl, monkeypatch):
    adapter = build_mock_tiling(owl, monkeypatch, max_passes=2)
    adapt(adapter, [draw_squares(128, 12, [(8, 8), (8, 100), (100, 8), (100, 100)])] * 60)
    assert 100 < adapter.get_summary()['passes'] <= 2 * 60 + 28


@pytest.mark.parametrize(('max_passes', 'expected_sides'), [(2.5, [64]), (5, [64, 32])])
def test_a_larger_budget_adds_a_reduced_view(owl, monkeypatch, max_passes, expected_sides):
    adapter, sides = build_components(owl, 'clustering', 'tiling', tiling=dict(max_passes=max_passes)), []

    def predict_by_side(inputs):
        sides.append(inputs[0].shape[1])
        return [build_queries([[0.1, 0.1, 0.9, 0.9]], [[0.7 if sides[-1] == 64 else 0.1, 0]])]

    monkeypatch.setattr(adapter.detector, 'predict_queries', predict_by_side)
    (sample,) = adapt(adapter, [draw_squares(64, 50, [(7, 7)])])
    assert sides == expected_sides and adapter.get_summary()['passes'] == len(sides)
    assert to_hazard(sample.pred_instances.scores[0]).item() == pytest.approx(0.7 if max_passes == 2.5 else 0.5)


def test_a_negative_min_utility_predicts_every_tile(owl, monkeypatch):
    adapter = build_mock_tiling(owl, monkeypatch, max_passes=5, min_utility=-1, reduced_scale=None)
    (sample,) = adapt(adapter, [draw_squares(128, 100, [(10, 10)])])
    assert_close(sample.tiles, build_grid(2, 2))


def test_the_label_threshold_follows_the_stream_above_a_lower_bound(owl):
    adapter = build_adapter(owl, 'frozen')
    sample = AdaptationSample(queries=build_queries([[0, 0, 0.3, 0.3], [0.5, 0.5, 1, 1]], [[0.08, 0.07], [0.01, 0.02]]))
    assert adapter.select_labels(sample).labels.tolist() == [0]  # one class, and nothing below 0.1 ** 1.5
    for _ in range(20):
        run_component(adapter.components.label_threshold, build_queries([[0, 0, 1, 1]], [[0.8, 0.0]]))
    assert len(adapter.select_labels(sample)) == 0 and len(adapter.select_labels(sample, threshold=0.01)) == 2
