"""Merges the overlapping candidates of one object into one query."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from mmdet.registry import MODELS
from torch import Tensor
from torchvision.ops import batched_nms, box_iou

from ...structures.detections import Queries
from ...utils.errors import require
from .base import AdaptationComponent, Batch, PredictFunction
from .hazard import to_hazard

_MIN_QUERY_COUNT = 200


class Clusters(NamedTuple):
    boxes: Tensor  # (K, 4), averaged over the members by squared hazard
    features: Tensor  # (K, D), likewise
    assignment: Tensor  # (Q,), the cluster of each query


def cluster_queries(queries: Queries, iou_threshold: float) -> Clusters:
    """Assigns each of Q >= 1 queries to the best survivor of NMS that has its best class and overlaps it."""
    scores, labels = queries.scores.max(1)
    centers = batched_nms(queries.boxes, scores, labels, iou_threshold)
    is_member = (box_iou(queries.boxes[centers], queries.boxes) > iou_threshold) & (labels[centers, None] == labels)
    is_member |= centers[:, None] == torch.arange(len(scores), device=scores.device)  # An empty box has no IoU.
    assignment = is_member.byte().argmax(0)
    weights = F.one_hot(assignment, len(centers)).T * (to_hazard(scores).square() + 1e-12)
    weights = F.normalize(weights, p=1, eps=1e-20)
    return Clusters(weights @ queries.boxes, weights @ queries.features.float(), assignment)


def compute_group_maxima(scores: Tensor, groups: Tensor, group_count: int) -> Tensor:
    """The (group_count, C) maxima of (Q, C) `scores` within (Q,) `groups`, and 0 for an empty group."""
    maxima = scores.new_zeros(group_count, scores.shape[1])
    return maxima.scatter_reduce_(0, groups[:, None].expand_as(scores), scores, 'amax')


@MODELS.register_module()
class BoxClustering(AdaptationComponent):
    """Class-wise NMS with box voting. A cluster has its members' highest score for each class.

    Args:
        iou_threshold: Boxes that overlap by more are one object.
    """

    priority = 75

    def __init__(self, iou_threshold: float = 0.6) -> None:
        super().__init__()
        require(0 < iou_threshold <= 1, f'iou_threshold of BoxClustering must be in (0, 1]; got {iou_threshold}.')
        self.iou_threshold = iou_threshold

    def predict(self, batch: Batch, predict_next: PredictFunction) -> list[Queries]:
        return [self.merge_queries(queries) for queries in predict_next(batch)]

    def merge_queries(self, queries: Queries) -> Queries:
        detector = self.adapter.detector
        confident_count = int((queries.scores.amax(1) > detector.show_above).sum())
        queries = queries.select_top(max(detector.max_detections, confident_count, _MIN_QUERY_COUNT))
        queries = queries._replace(boxes=queries.boxes.clamp(0, 1))
        boxes, features, assignment = cluster_queries(queries, self.iou_threshold)
        return Queries(boxes, compute_group_maxima(queries.scores, assignment, len(boxes)), features)
