"""The instance memory, enhancement and hallucination."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmdet.registry import MODELS
from torch.testing import assert_close
from torchvision.ops import box_iou

from mmdet_ttaod.datasets.transforms.views import View
from mmdet_ttaod.models.components.memory.crops import CropCache, DINOv2Encoder
from mmdet_ttaod.models.components.memory.enhancement import MemoryEnhancement
from mmdet_ttaod.models.components.memory.hallucination import MemoryHallucination
from mmdet_ttaod.models.components.memory.instance_memory import Instance, InstanceMemory
from mmdet_ttaod.structures.detections import Detections, Queries
from mmdet_ttaod.utils.randomness import seed_random_state

RED_THEN_BLUE = np.zeros((20, 40, 3), np.uint8)
RED_THEN_BLUE[:, :20, 0] = RED_THEN_BLUE[:, 20:, 2] = 255
LEFT, RIGHT = [0, 0, 0.5, 1], [0.5, 0, 1, 1]
NO_LABELS = Detections.from_ground_truth(torch.zeros(0, 4), torch.zeros(0))


class MeanColorEncoder:
    crop_count = 0

    def __call__(self, crops):
        self.crop_count += len(crops)
        return torch.tensor(np.stack([crop.mean((0, 1)) / 255 for crop in crops]), dtype=torch.float32)


def attach_memory(component, memory):
    vars(component)['memory'] = memory
    return component


def add_pseudo_labels(memory, entries, box=LEFT):
    labels, scores = (torch.tensor([entry[field] for entry in entries]) for field in (0, 1))
    detections = Detections(torch.tensor([box] * len(entries)).view(-1, 4), labels, scores)
    memory.add_instances(memory.select_top_instances([CropCache(RED_THEN_BLUE, memory.encoder)], [detections]))


@given(
    st.lists(st.lists(st.tuples(st.integers(0, 2), st.floats(0, 1, width=32)), max_size=6), max_size=6),
    st.integers(1, 4),
)
def test_each_queue_holds_its_classs_best_scores(batches, capacity):
    memory = InstanceMemory(MeanColorEncoder(), capacity)
    for batch in batches:
        add_pseudo_labels(memory, batch)
    for label in range(3):
        offered = sorted(
            (score for batch in batches for entry_label, score in batch if entry_label == label), reverse=True
        )
        assert [instance.score for instance in memory.queues.get(label, [])] == offered[:capacity]


def test_only_crops_that_enter_are_encoded():
    memory = InstanceMemory(MeanColorEncoder(), 1)
    add_pseudo_labels(memory, [(0, 0.75)])
    add_pseudo_labels(memory, [(0, 0.5), (0, 0.75)], RIGHT)
    assert memory.encoder.crop_count == 1 and memory.compute_prototypes()[1].tolist() == [[1, 0, 0]]


@given(st.lists(st.floats(-0.5, 1.5), min_size=4, max_size=4))
def test_any_box_gives_a_crop(box):
    assert CropCache(RED_THEN_BLUE, MeanColorEncoder()).copy_pixels(torch.tensor(box)).size > 0


def test_enhancement_follows_the_papers_formula():
    memory = InstanceMemory(MeanColorEncoder())
    add_pseudo_labels(memory, [(0, 0.9)], LEFT)
    add_pseudo_labels(memory, [(2, 0.9)], RIGHT)
    scores = torch.tensor([[0.4, 0.1, 0.2], [0.1, 0.29, 0.2], [0.1, 0.45, 0.0]])
    queries = Queries(torch.tensor([RIGHT, LEFT, [0.25, 0, 0.75, 1]]), scores, torch.zeros(3, 1))
    enhancement = attach_memory(MemoryEnhancement(alpha=5, beta=5), memory)
    enhanced = enhancement.enhance_scores(queries, CropCache(RED_THEN_BLUE, memory.encoder)).scores
    expected = torch.tensor([[0.4, 0.1, 5.2], [0.1, 0.29, 0.2], [0.1 + 5 * math.exp(-2.5), 0.45, 0.0]])
    assert_close(enhanced, enhancement.compress_scores(expected))


def test_reported_scores_keep_their_order_within_the_unit_interval():
    mapped = MemoryEnhancement(alpha=5).compress_scores(torch.linspace(0, 6, 1000))
    assert (mapped.diff() > 0).all() and mapped[0] == 0 and mapped[-1] == pytest.approx(1)
    scores = torch.tensor([0.3, 0.8, 0.99])
    assert torch.equal(MemoryEnhancement(alpha=5).compress_scores(scores), scores)


@given(st.integers(0, 1000), st.integers(4, 80), st.integers(4, 80))
def test_hallucinated_boxes_cover_what_was_pasted(seed, height, width):
    memory = InstanceMemory(MeanColorEncoder())
    red = torch.tensor([255, 0, 0], dtype=torch.uint8)
    memory.add_instances(
        Instance(label, 0.5, red.expand(side, 2 * side, 3), torch.zeros(3)) for label, side in enumerate((3, 9, 20, 60))
    )
    blank = np.zeros((height, width, 3), np.uint8)
    with seed_random_state(seed):
        view, labels = View([attach_memory(MemoryHallucination(), memory)]).apply_with_labels(blank, NO_LABELS)
    covered = torch.zeros(height, width, dtype=torch.bool)
    for x1, y1, x2, y2 in labels.to_pixels(height, width).boxes.round().int().tolist():
        covered[y1:y2, x1:x2] = True
    assert 1 <= len(labels) <= 3 and torch.equal(view[0] > 0, covered) and not view[1:].any() and not blank.any()
    assert (box_iou(labels.boxes, labels.boxes).triu(1) <= 0.2 + 1e-6).all()


def test_hallucination_leaves_a_labelled_image_alone():
    memory = InstanceMemory(MeanColorEncoder())
    add_pseudo_labels(memory, [(0, 0.9)])
    labels = Detections.from_ground_truth(torch.tensor([RIGHT]), torch.tensor([1]))
    view, kept = View([attach_memory(MemoryHallucination(), memory)]).apply_with_labels(RED_THEN_BLUE, labels)
    assert np.array_equal(view.permute(1, 2, 0), RED_THEN_BLUE) and kept.labels.tolist() == [1]


@pytest.mark.parametrize('size', [28, 56, 60])
def test_dinov2_features_equal_those_of_transformers(dinov2, size):
    from transformers import Dinov2Model

    crops = np.random.default_rng(0).integers(256, size=(3, size, size, 3), dtype=np.uint8)
    pixels = (torch.from_numpy(crops) / 255 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
    expected = Dinov2Model.from_pretrained(dinov2)(pixels.permute(0, 3, 1, 2)).pooler_output
    encoder = DINOv2Encoder(dinov2, torch.device('cpu'), torch.float32, size)
    assert_close(encoder(list(crops)), expected / expected.norm(dim=1, keepdim=True))


def test_center_crop_encodes_the_central_square_only(dinov2):
    encoder = DINOv2Encoder(dinov2, torch.device('cpu'), torch.float32, 28, center_crop=True)
    wide = np.random.default_rng(0).integers(256, size=(32, 80, 3), dtype=np.uint8)
    plain = DINOv2Encoder(dinov2, torch.device('cpu'), torch.float32, 28)
    assert_close(encoder([wide]), plain([wide[2:30, 26:54]]))


def test_an_mmpretrain_backbone_can_encode_crops(tmp_path):
    models = pytest.importorskip('mmpretrain.models')
    backbone = dict(type='ResNet', depth=18, base_channels=4, stem_channels=4)
    weights = models.build_backbone(dict(backbone, _scope_='mmpretrain')).state_dict()
    torch.save({f'backbone.{key}': value for key, value in weights.items()}, tmp_path / 'resnet.pth')
    settings = dict(backbone=backbone, checkpoint=str(tmp_path / 'resnet.pth'), size=32)
    encoder = MODELS.build(dict(type='MMPretrainEncoder', device=torch.device('cpu'), dtype=torch.float32, **settings))
    features = CropCache(RED_THEN_BLUE, encoder).compute_features(torch.tensor([LEFT, RIGHT]))
    assert_close(features.norm(dim=1), torch.ones(2))
    assert features[0] @ features[1] < 0.999
