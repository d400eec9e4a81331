"""The losses that the student minimizes."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from mmdet.registry import MODELS
from torch import Tensor

from ...datasets.transforms.views import View
from ...structures.detections import Queries
from ...utils.errors import require
from ..detectors.batch_norm import use_batch_statistics
from .base import AdaptationComponent, Batch, PredictFunction
from .memory.hallucination import MemoryHallucination
from .pseudo_labels import PseudoLabeller


class Objective(AdaptationComponent):
    def is_used(self) -> bool:
        return bool(self.adapter.get_trainable_components())


@MODELS.register_module()
class SelfTraining(Objective):
    """The detector's own loss against the pseudo-labels, on a strongly augmented view.

    Args:
        strong_view: mmdet transforms.
        keep_unlabelled: Whether an image without a pseudo-label is learned as pure background.
        weight: The factor of every loss term.
    """

    def __init__(self, strong_view: Sequence[Any], keep_unlabelled: bool = True, weight: float = 1.0) -> None:
        super().__init__()
        self.strong_view, self.keep_unlabelled, self.weight = strong_view, keep_unlabelled, weight

    def setup(self) -> None:
        require(self.adapter.find_component(PseudoLabeller), 'SelfTraining needs the component pseudo_labels.')
        hallucination = self.adapter.find_component(MemoryHallucination)
        self.view = View([*([hallucination] if hallucination else []), *self.strong_view])

    def compute_losses(self, batch: Batch) -> dict[str, Tensor]:
        views, targets = [], []
        for sample in batch:
            view, target = self.view.apply_with_labels(sample.image, sample.pseudo_labels)
            if len(target) and not len(sample.pseudo_labels):
                sample.hallucination = (view, target)
            if len(target) or self.keep_unlabelled:
                views.append(view)
                targets.append(target)
        losses = self.adapter.detector.compute_target_losses(views, targets) if any(map(len, targets)) else {}
        return {name: self.weight * term for name, term in losses.items()}


def compute_entropy(probabilities: Tensor) -> Tensor:
    """The entropy of the distributions along the last axis, in nats."""
    return -(probabilities * probabilities.clamp_min(1e-12).log()).sum(-1)


@MODELS.register_module()
class EntropyMinimisation(Objective):
    """Tent's loss: the entropy of the class distribution, averaged over the `queries` best queries of each image.

    Args:
        batch_statistics: Whether BatchNorm layers normalize with the batch's statistics, in predictions and in steps.
    """

    def __init__(self, queries: int = 20, batch_statistics: bool = False) -> None:
        super().__init__()
        require(queries >= 1, f'queries of {type(self).__name__} must be >= 1; got {queries}.')
        self.query_count, self.batch_statistics = queries, batch_statistics

    def _configure_batch_norm(self) -> Any:
        return use_batch_statistics(self.adapter.detector) if self.batch_statistics else nullcontext()

    def predict(self, batch: Batch, predict_next: PredictFunction) -> list[Queries]:
        with self._configure_batch_norm():
            return predict_next(batch)

    def compute_losses(self, batch: Batch) -> dict[str, Tensor]:
        entropies = [compute_entropy(probabilities).mean() for probabilities in self.predict_distributions(batch)]
        return dict(loss_entropy=torch.stack(entropies).mean()) if entropies else {}

    def predict_distributions(self, batch: Batch) -> list[Tensor]:
        """The (queries, classes) class distributions of each image that has queries."""
        with self._configure_batch_norm():
            outputs = self.adapter.detector.predict_queries([sample.inputs for sample in batch]) if batch else []
        scores = [queries.select_top(self.query_count).scores for queries in outputs if len(queries.scores)]
        # With a single class, the distribution is over that class and the background.
        return [
            F.normalize(best, p=1, dim=1) if best.shape[1] > 1 else torch.cat([best, 1 - best], 1) for best in scores
        ]
