"""Memory Enhancement: a confident box gains score from its similarity to the stored instances of a class."""

import torch
from mmdet.registry import MODELS
from torch import Tensor

from ....structures.detections import Queries
from ....utils.errors import require
from ..base import Batch, PredictFunction
from .crops import CropCache
from .instance_memory import MemoryReader

_MAX_UNCHANGED_SCORE = 0.99


@MODELS.register_module()
class MemoryEnhancement(MemoryReader):
    """Adds `alpha * exp(-beta * (1 - similarity))` to the class scores of the best `max_boxes` above `threshold`."""

    priority = 10

    def __init__(self, alpha: float = 1.0, beta: float = 5.0, threshold: float = 0.3, max_boxes: int = 300) -> None:
        super().__init__()
        require(min(alpha, beta) >= 0, f'alpha and beta of MemoryEnhancement must be >= 0; got {alpha} and {beta}.')
        self.alpha, self.beta, self.threshold, self.max_boxes = alpha, beta, threshold, max_boxes

    def predict(self, batch: Batch, predict_next: PredictFunction) -> list[Queries]:
        pairs = zip(predict_next(batch), batch, strict=True)
        return [self.enhance_scores(queries, self.memory.get_crops(sample)) for queries, sample in pairs]

    def enhance_scores(self, queries: Queries, crops: CropCache) -> Queries:
        """Only the class with the highest sum takes its sum, so no box appears twice with one label."""
        scores = queries.scores.clone()
        confidence, rows = scores.amax(1).topk(min(self.max_boxes, len(scores)))
        rows = rows[confidence > self.threshold]
        if len(rows) and self.memory.queues:
            labels, prototypes = self.memory.compute_prototypes()
            similarity = crops.compute_features(queries.boxes[rows].cpu()) @ prototypes.T
            enhanced = scores[rows]
            enhanced[:, labels] += self.alpha * torch.exp(-self.beta * (1 - similarity)).to(scores.device)
            best, best_labels = enhanced.max(1)
            scores[rows, best_labels] = best
        return queries._replace(scores=self.compress_scores(scores))

    def compress_scores(self, scores: Tensor) -> Tensor:
        """Maps [0.99, 1 + alpha] linearly to [0.99, 1]. The ranking, and any threshold up to 0.99, are unaffected."""
        slope = (1 - _MAX_UNCHANGED_SCORE) / (1 - _MAX_UNCHANGED_SCORE + self.alpha)
        return torch.minimum(scores, _MAX_UNCHANGED_SCORE + slope * (scores - _MAX_UNCHANGED_SCORE)).clamp_max(1)
