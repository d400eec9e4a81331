"""CTTAOD-Skip: a step only when the stream's features are far from the source's, or moving away."""

from collections.abc import Mapping
from typing import Any

from mmdet.registry import MODELS

from ....utils.errors import require
from ..base import AdaptationComponent, Batch
from .cttaod import MeanAlignment


@MODELS.register_module()
class DistanceSkipping(AdaptationComponent):
    """Adapts to every `interval`-th batch, and to any at which the image-level distance of `MeanAlignment` is high.

    Args:
        source_ratio: A distance above this multiple of the distance within the source images is high.
        average_ratio: So is one above this multiple of its own moving average, which starts at the source's.
        momentum: The fraction of that average that each batch keeps.
    """

    priority = MeanAlignment.priority + 1

    def __init__(
        self, source_ratio: float = 2.2, average_ratio: float = 1.05, momentum: float = 0.99, interval: int = 10
    ) -> None:
        super().__init__()
        require(
            interval >= 1 and 0 <= momentum <= 1,
            f'DistanceSkipping needs interval >= 1 and momentum in [0, 1]; got interval={interval}, '
            f'momentum={momentum}.',
        )
        self.source_ratio, self.average_ratio = source_ratio, average_ratio
        self.momentum, self.interval = momentum, interval
        self.batch_count, self.source_distance, self.average_distance = 0, 0.0, 0.0

    def _get_alignment(self) -> Any:
        return self.adapter.find_component(MeanAlignment)

    def setup(self) -> None:
        require(self._get_alignment(), 'DistanceSkipping needs a MeanAlignment component.')

    def reset_state(self) -> None:
        self.source_distance = self.average_distance = self._get_alignment().compute_source_distance().item()

    def update_state(self, batch: Batch) -> dict[str, float]:
        alignment = self._get_alignment()
        self.adapter.should_adapt = self.observe_distance(alignment.compute_image_distance(alignment.running).item())
        return {}

    def observe_distance(self, distance: float) -> bool:
        """Returns whether to adapt to a batch with this distance, and adds it to the moving average."""
        self.batch_count += 1
        limit = min(self.source_ratio * self.source_distance, self.average_ratio * self.average_distance)
        self.average_distance += (1 - self.momentum) * (distance - self.average_distance)
        return distance > limit or self.batch_count % self.interval == 0

    def get_notes(self, counts: Mapping[str, float]) -> list[str]:
        return [f'Skipped {counts["skipped_batches"]} of {counts["batches"]} batches.']

    def get_extra_state(self) -> list[Any]:
        return [self.batch_count, self.average_distance]

    def set_extra_state(self, state: list[Any]) -> None:
        self.batch_count, self.average_distance = state
