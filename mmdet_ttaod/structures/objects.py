"""Reduces a detector's overlapping candidates to one box and one class for each object."""

from torchvision.ops import nms

from .detections import Detections, Queries

DEFAULT_NMS_IOU = 0.5


def select_objects(queries: Queries, threshold: float, nms_iou: float | None = None) -> Detections:
    """The best class of each query at or above `threshold`, after class-agnostic NMS, on the CPU."""
    scores, labels = queries.scores.max(1)
    objects = Detections(queries.boxes.clamp(0, 1), labels, scores)[scores >= threshold].to('cpu')
    objects = objects[(objects.boxes[:, 2:] > objects.boxes[:, :2]).all(1)]
    return objects[nms(objects.boxes, objects.scores, DEFAULT_NMS_IOU if nms_iou is None else nms_iou)]
