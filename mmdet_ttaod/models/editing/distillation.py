"""Self-distillation: soft targets from a frozen teacher's queries, and the student's loss against them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.utils.data import Dataset
from torchvision.ops import generalized_box_iou

from ...datasets.images import read_image
from ...datasets.labelled import ImageFile
from ...datasets.transforms.views import View
from ...structures.detections import Detections, Queries
from ..detectors import BaseDetectorWrapper
from .augmentation import zoom_image
from .losses import compute_cross_entropy

_REFERENCE_IMAGE_COUNT = 10  # A class's threshold follows its best score in this many images.
_MIN_RELATIVE_THRESHOLD = 0.15  # of the highest class's, or an absent class would get labels
_STEP_SHARPNESS = 4
_MIN_TARGET = 0.05


class SoftTargets(NamedTuple):
    boxes: Tensor  # (N, 4) normalized xyxy
    scores: Tensor  # (N, classes) in [0, 1]


def compute_soft_targets(outputs: Sequence[Queries], threshold_ratio: float) -> list[SoftTargets]:
    """Passes the best class score of each teacher box through a soft step at that class's threshold.

    Args:
        outputs: For each image, one query for each object.
        threshold_ratio: A class's threshold, relative to the mean of its ten best images' scores.
    """
    peaks = torch.stack([queries.scores.amax(0) for queries in outputs])
    thresholds = threshold_ratio * peaks.topk(min(_REFERENCE_IMAGE_COUNT, len(peaks)), 0).values.mean(0)
    thresholds = thresholds.clamp_min(_MIN_RELATIVE_THRESHOLD * thresholds.max() + 1e-9)
    targets = []
    for boxes, scores, _ in outputs:
        soft = (_STEP_SHARPNESS * (scores / thresholds).log()).sigmoid() * F.one_hot(scores.argmax(1), len(thresholds))
        is_kept = (soft.amax(1) > _MIN_TARGET) & (boxes[:, 2:] > boxes[:, :2]).all(1)
        targets.append(SoftTargets(boxes[is_kept].clamp(0, 1), soft[is_kept]))
    return targets


class DistillationDataset(Dataset):
    """Randomly zoomed and augmented views of unlabelled images, with their soft targets.

    Args:
        zoom: The range of the magnification. Below 1, the image is padded.
    """

    def __init__(
        self, files: Sequence[ImageFile], targets: Sequence[SoftTargets], view: View, zoom: Sequence[float]
    ) -> None:
        self.files, self.targets, self.view, self.zoom = files, targets, view, zoom

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[Tensor, SoftTargets]:
        boxes, scores = self.targets[index]
        # The labels are row numbers, so that the scores follow their boxes through the transforms.
        rows = torch.arange(len(boxes))
        image, zoomed = zoom_image(
            (read_image(*self.files[index]), Detections.from_ground_truth(boxes, rows)), self.zoom
        )
        visible_fraction = torch.zeros(len(boxes)).index_copy(0, zoomed.labels, zoomed.scores)
        view, kept = self.view.apply_with_labels(image, zoomed)
        return view, SoftTargets(kept.boxes, (scores * visible_fraction[:, None])[kept.labels])


def compute_distillation_loss(detector: BaseDetectorWrapper, views: Sequence[Tensor], targets: Sequence[Any]) -> Tensor:
    """Binary cross-entropy on all scores, plus L1 and GIoU on the matched boxes, weighted by their targets."""
    terms, total_weight = [], 0.0
    for (boxes, scores, _), target in zip(detector.predict_queries(views), targets, strict=True):
        target_boxes, target_scores = (tensor.to(scores.device) for tensor in target)
        weights, labels = target_scores.max(1)
        box_costs = torch.cdist(boxes, target_boxes, p=1) + 1 - generalized_box_iou(boxes, target_boxes)
        # Among the queries that fit a box, prefer the one that already scores highest.
        costs = box_costs - 0.1 * scores[:, labels].clamp_min(1e-6).log()
        queries, rows = linear_sum_assignment(costs.detach().nan_to_num().cpu())
        expected = torch.zeros_like(scores)
        expected[queries] = target_scores[rows]
        terms.append(compute_cross_entropy(scores, expected).sum() + (weights[rows] * box_costs[queries, rows]).sum())
        total_weight += weights.sum().item()
    return torch.stack(terms).sum() / max(total_weight, 1)
