"""Pseudo-labels: the teacher's confident detections, which are the targets of the student and the memory."""

from collections.abc import Sequence
from typing import Any

from mmdet.registry import MODELS
from torchvision.ops import batched_nms

from ...datasets.transforms.views import View
from ...structures.detections import Detections, Queries
from ...utils.errors import require
from .base import AdaptationComponent, Batch, PredictFunction


@MODELS.register_module()
class PseudoLabeller(AdaptationComponent):
    """Sets each sample's `pseudo_labels` to the teacher's detections above `threshold`.

    Args:
        weak_view: Transforms that may resize or recolor but not move boxes. None reuses the scored pass.
        nms_iou: The IoU threshold of class-wise NMS, for a detector that repeats boxes.
    """

    priority = 40

    def __init__(
        self, threshold: float = 0.3, weak_view: Sequence[Any] | None = None, nms_iou: float | None = None
    ) -> None:
        super().__init__()
        require(0 <= threshold <= 1, f'threshold of PseudoLabeller must be in [0, 1]; got {threshold}.')
        self.threshold, self.nms_iou = threshold, nms_iou
        self.weak_view = None if weak_view is None else View(weak_view)

    def predict(self, batch: Batch, predict_next: PredictFunction) -> list[Queries]:
        outputs = predict_next(batch)
        for sample, queries in zip(batch, outputs, strict=True):
            sample.teacher_queries = queries
        return outputs

    def update_state(self, batch: Batch) -> dict[str, float]:
        if not self.adapter.should_adapt:
            return {}
        if self.weak_view is None:
            outputs = [sample.teacher_queries for sample in batch]
        else:
            outputs = self.adapter.predict_teacher([self.weak_view(sample.image) for sample in batch])
        for sample, queries in zip(batch, outputs, strict=True):
            sample.pseudo_labels = self._select_labels(self.adapter.detector.select_detections(queries).to('cpu'))
        return dict(
            pseudo_labels=sum(len(sample.pseudo_labels) for sample in batch), passes=len(batch) if self.weak_view else 0
        )

    def _select_labels(self, detections: Detections) -> Detections:
        has_area = (detections.boxes[:, 2:] > detections.boxes[:, :2]).all(1)
        labels = detections[(detections.scores > self.threshold) & has_area]
        if self.nms_iou is None:
            return labels
        return labels[batched_nms(labels.boxes, labels.scores, labels.labels, self.nms_iou)]
