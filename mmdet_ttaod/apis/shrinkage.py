"""Shrinks a task's change towards the base model, so that its size follows the evidence of the shots."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..datasets.labelled import LabelledSet
from ..datasets.photos import load_bundled_photos
from ..datasets.transforms.views import View
from ..evaluation.coco_results import to_box_table
from ..evaluation.scores import compute_scores
from ..models.detectors import BaseDetectorWrapper
from ..models.editing.shots import get_targets

_MIN_EVIDENCE_PER_BOX = 0.002  # so that hundreds of boxes for each class change even a good model
# The scale that similar shots justify falls from its maximum to 0 over each of these two ranges.
_MAX_SIMILARITY_SCALE, _DIVERSITY_RANGE, _BASE_MAP_RANGE = 0.45, (0.4, 0.85), (0.5, 1.0)
_SINGLE_IMAGE_SCALE = 0.25


class ShotEvidence(NamedTuple):
    """What the base model's predictions on the shots say about a task."""

    base_map: float  # COCO mAP in [0, 1]
    boxes_per_class: float  # the mean over the classes that have a training box
    diversity: float | None  # 0 for equal images, about 1 for unrelated photos, and None for a single image


@torch.no_grad()
def measure_evidence(detector: BaseDetectorWrapper, support: LabelledSet, views: Iterable[Tensor]) -> ShotEvidence:
    """Predicts on `views`, one for each image of `support`, with the detector's current classes."""
    tables, embeddings, diversity = [], [], None
    for index, (image, view) in enumerate(zip(support.images, views, strict=True)):
        (queries,) = detector.predict_queries([view])
        detections = detector.select_detections(queries).to('cpu')
        boxes = detections.to_pixels(image.height, image.width).boxes
        tables.append(to_box_table(index, boxes, detections.scores, detections.labels))
        embeddings.append(queries.features.float().mean(0))
    if len(embeddings) > 1:
        photos = map(View([detector.resize]), load_bundled_photos())
        reference = [detector.predict_queries([photo])[0].features.float().mean(0) for photo in photos]
        diversity = compute_mean_distance(embeddings) / max(compute_mean_distance(reference), 1e-12)
    labels = torch.cat([get_targets(image, support).labels for image in support.images])
    base_map = compute_scores(support, np.concatenate(tables))['mAP'] / 100
    return ShotEvidence(base_map, len(labels) / len(labels.unique()), diversity)


def compute_mean_distance(embeddings: Sequence[Tensor]) -> float:
    """The mean cosine distance over all pairs of two or more (D,) vectors, in linear time."""
    return F.normalize(torch.stack(list(embeddings))).var(0).sum().item()


def compute_change_scale(evidence: ShotEvidence, shrinkage: float) -> float:
    """The fraction of the fine-tuned change that a task keeps: the larger of two that the evidence justifies.

    The first grows with the boxes and the base model's error on them, and is 0.5 where that product equals
    `shrinkage`. The second grows with the shots' similarity, since similar shots predict the task's other images.
    Diverse shots that the model already does well justify neither: what they teach is mostly their own noise.
    """
    weighted_error = evidence.boxes_per_class * ((1 - evidence.base_map) ** 8 + _MIN_EVIDENCE_PER_BOX)
    similarity_scale = _SINGLE_IMAGE_SCALE
    if evidence.diversity is not None:
        similarity = np.interp(evidence.diversity, _DIVERSITY_RANGE, (1, 0))
        base_error = np.interp(evidence.base_map, _BASE_MAP_RANGE, (1, 0))
        similarity_scale = float(_MAX_SIMILARITY_SCALE * similarity * base_error)
    return max(weighted_error / (weighted_error + shrinkage), similarity_scale)
