"""Decides which batches are worth an optimizer step."""

from statistics import fmean
from typing import Any

from mmdet.registry import MODELS

from ...structures.detections import Queries
from ...utils.errors import require
from .base import AdaptationComponent, Batch, PredictFunction

_RECENT_RATE, _LONG_RUN_RATE = 0.2, 0.02  # of the two moving averages of the confidence
_CONFIDENCE_QUERY_COUNT = 5


@MODELS.register_module()
class ConfidenceSkipping(AdaptationComponent):
    """Adapts to the first batches, then to every `interval`-th, and to all while the confidence is unusual.

    Args:
        tolerance: The relative difference between recent and long-run confidence that counts as unusual.
    """

    priority = 20

    def __init__(self, first_batches: int = 50, interval: int = 10, tolerance: float = 0.25) -> None:
        super().__init__()
        require(interval >= 1, f'interval of ConfidenceSkipping must be >= 1; got {interval}.')
        self.first_batches, self.interval, self.tolerance = first_batches, interval, tolerance
        self.batch_count, self.recent_mean, self.long_run_mean = 0, 0.0, 0.0

    def predict(self, batch: Batch, predict_next: PredictFunction) -> list[Queries]:
        outputs = predict_next(batch)
        for sample, queries in zip(batch, outputs, strict=True):
            sample.confidence = queries.get_top_scores(_CONFIDENCE_QUERY_COUNT).mean().item()
        return outputs

    def update_state(self, batch: Batch) -> dict[str, float]:
        confidences = self.adapter.communicator.concatenate([sample.confidence for sample in batch])
        self.adapter.should_adapt = self.observe_confidence(fmean(confidences))
        return {}

    def observe_confidence(self, confidence: float) -> bool:
        """Updates the moving averages with a batch's mean confidence, and returns whether to adapt to the batch."""
        self.batch_count += 1
        self.recent_mean += max(_RECENT_RATE, 1 / self.batch_count) * (confidence - self.recent_mean)
        self.long_run_mean += max(_LONG_RUN_RATE, 1 / self.batch_count) * (confidence - self.long_run_mean)
        is_unusual = abs(self.recent_mean - self.long_run_mean) > self.tolerance * self.long_run_mean
        return self.batch_count <= self.first_batches or self.batch_count % self.interval == 0 or is_unusual

    def get_extra_state(self) -> list[Any]:
        return [self.batch_count, self.recent_mean, self.long_run_mean]

    def set_extra_state(self, state: list[Any]) -> None:
        self.batch_count, self.recent_mean, self.long_run_mean = state
