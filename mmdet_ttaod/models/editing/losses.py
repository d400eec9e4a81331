"""The losses with which a task is learned from labels."""

from collections.abc import Sequence

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torchvision.ops import box_convert, box_iou, generalized_box_iou

from ...structures.detections import Detections
from ..detectors import BaseDetectorWrapper

_FOCAL_ALPHA = 0.3


def compute_cross_entropy(scores: Tensor, expected: Tensor) -> Tensor:
    """Elementwise binary cross-entropy of probabilities, which is finite at 0 and 1."""
    scores = scores.clamp(1e-7, 1 - 1e-6)
    return -(expected * scores.log() + (1 - expected) * (-scores).log1p())


def _compute_quality_focal_terms(scores: Tensor, expected: Tensor) -> Tensor:
    return compute_cross_entropy(scores, expected) * (scores - expected).square()


def compute_quality_focal_loss(
    detector: BaseDetectorWrapper, views: Sequence[Tensor], targets: Sequence[Detections]
) -> Tensor:
    """L1 and GIoU on one query for each box, whose score is trained towards its IoU.

    Every other score is trained towards 0. The sum is divided by the number of boxes.
    """
    terms = []
    for (boxes, scores, _), target in zip(detector.predict_queries(views), targets, strict=True):
        target = target.to(scores.device)
        distances = torch.cdist(box_convert(boxes, 'xyxy', 'cxcywh'), box_convert(target.boxes, 'xyxy', 'cxcywh'), p=1)
        box_costs, class_scores = distances + 1 - generalized_box_iou(boxes, target.boxes), scores[:, target.labels]
        positive, negative = (_compute_quality_focal_terms(class_scores, torch.tensor(value)) for value in (1.0, 0.0))
        costs = box_costs + _FOCAL_ALPHA * positive - (1 - _FOCAL_ALPHA) * negative
        queries, rows = linear_sum_assignment(costs.detach().nan_to_num().cpu())
        expected = torch.zeros_like(scores)
        expected[queries, target.labels[rows]] = box_iou(boxes[queries].detach(), target.boxes[rows]).diagonal()
        terms.append(_compute_quality_focal_terms(scores, expected).sum() + box_costs[queries, rows].sum())
    return torch.stack(terms).sum() / max(sum(map(len, targets)), 1)


LOSSES = {'detector': BaseDetectorWrapper.compute_total_loss, 'quality-focal': compute_quality_focal_loss}
