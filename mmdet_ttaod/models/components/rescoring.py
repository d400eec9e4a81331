"""Neighbor rescoring: a box's score moves towards those of similar boxes in earlier images."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from mmdet.registry import MODELS
from torch import Tensor

from ...structures.detections import Queries
from ...utils.errors import require
from .base import AdaptationComponent, Batch, PredictFunction
from .hazard import to_hazard, to_score


@MODELS.register_module()
class NeighborRescoring(AdaptationComponent):
    """The new hazard is the geometric mean of a box's own and a softmax-weighted mean over its nearest neighbors.

    The memory is a queue of the latest boxes, with their scores before rescoring, so errors do not compound.

    Args:
        capacity: Boxes in the memory.
        boxes_per_image: How many of each image's best boxes enter it.
        neighbors: How many are averaged.
        temperature: Of the softmax over similarities. A similarity is the cosine of the centered query features,
            less `size_weight` times the distance of the boxes' log sizes.
        self_similarity: The box itself joins the mean with this similarity. A box without close neighbors, such as
            one of a rare class, therefore keeps its score.
        class_weight: 1 averages each class's score. 0 averages the best score only, and keeps the box's class ratios.
    """

    priority = 60
    state_transfer = 'reset'
    features: Tensor
    scores: Tensor
    log_sizes: Tensor
    image_indices: Tensor

    def __init__(
        self,
        capacity: int = 6400,
        boxes_per_image: int = 100,
        neighbors: int = 30,
        temperature: float = 0.1,
        size_weight: float = 0.1,
        self_similarity: float = 0.7,
        class_weight: float = 0.3,
    ) -> None:
        super().__init__()
        require(
            min(capacity, boxes_per_image, neighbors, temperature) > 0,
            'capacity, boxes_per_image, neighbors and temperature of NeighborRescoring must be positive; '
            f'got {capacity}, {boxes_per_image}, {neighbors} and {temperature}.',
        )
        self.capacity, self.boxes_per_image, self.neighbor_count = capacity, boxes_per_image, neighbors
        self.temperature, self.size_weight = temperature, size_weight
        self.self_similarity, self.class_weight = self_similarity, class_weight
        for name in ('features', 'scores', 'log_sizes'):
            self.register_buffer(name, torch.zeros(0))
        self.register_buffer('image_indices', torch.zeros(0, dtype=torch.long))

    def predict(self, batch: Batch, predict_next: PredictFunction) -> list[Queries]:
        for sample, queries in zip(batch, predict_next(batch), strict=True):
            sample.unrescored_queries = queries
        return [self.rescore_queries(sample.unrescored_queries) for sample in batch]

    def rescore_queries(self, queries: Queries, image_index: int | None = None) -> Queries:
        """`image_index` is the position in the stream of an image whose own boxes are in the memory."""
        if not len(self.features):
            return queries
        center = self.features.mean(0)
        similarity = F.normalize(queries.features.float() - center) @ F.normalize(self.features - center).T
        similarity -= self.size_weight * torch.cdist(_compute_log_sizes(queries.boxes), self.log_sizes)
        if image_index is not None:
            similarity[:, self.image_indices == image_index] = -torch.inf
        nearest, rows = similarity.topk(min(self.neighbor_count, len(self.features)), 1)
        weights = (F.pad(nearest, (0, 1), value=self.self_similarity) / self.temperature).softmax(1)
        hazards, stored_hazards = to_hazard(queries.scores), to_hazard(self.scores)
        best = hazards.amax(1, keepdim=True)

        def average_neighbors(stored: Tensor, current: Tensor) -> Tensor:
            return (
                F.embedding_bag(rows, stored, per_sample_weights=weights[:, :-1], mode='sum')
                + weights[:, -1:] * current
            )

        by_class = average_neighbors(stored_hazards, hazards)
        by_objectness = average_neighbors(stored_hazards.amax(1, keepdim=True), best) * hazards / best.clamp_min(1e-20)
        average = by_class**self.class_weight * by_objectness ** (1 - self.class_weight)
        return queries._replace(scores=to_score((hazards * average).sqrt()))

    def update_state(self, batch: Batch) -> dict[str, float]:
        counts = dict(rescored=len(batch) if len(self.features) else 0)
        local = [sample.unrescored_queries.select_top(self.boxes_per_image) for sample in batch]
        for queries in self.adapter.communicator.concatenate(local):
            boxes, scores, features = (tensor.to(self.features) for tensor in queries)
            index = self.image_indices[-1:] + 1 if len(self.image_indices) else self.image_indices.new_zeros(1)
            rows = dict(features=features, scores=scores, log_sizes=_compute_log_sizes(boxes))
            for name, values in dict(rows, image_indices=index.expand(len(boxes))).items():
                setattr(self, name, torch.cat([getattr(self, name), values])[-self.capacity :])
        return dict(counts)

    def get_notes(self, counts: Mapping[str, float]) -> list[str]:
        return [f'Rescored the boxes of {counts["rescored"]} images from similar boxes in earlier images.']


def _compute_log_sizes(boxes: Tensor) -> Tensor:
    return (boxes[:, 2:] - boxes[:, :2]).clamp_min(1e-3).log()
