"""T3A: prototypes of the stream's most certain features replace the rows of the classifier."""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from mmdet.registry import MODELS
from torch import Tensor

from ....structures.detections import Queries
from ....utils.errors import require
from ...detectors.stock_outputs import find_linear_classifiers
from ..base import AdaptationComponent, Batch, PredictFunction


class Supports(NamedTuple):
    features: Tensor  # (N, D), of unit length
    labels: Tensor  # (N,), where the last label is the background
    entropies: Tensor  # (N,)

    def merge(self, other: 'Supports', capacity: int) -> 'Supports':
        """The `capacity` rows of lowest entropy for each label, from both."""
        merged = Supports(*(torch.cat([ours, theirs.to(ours)]) for ours, theirs in zip(self, other, strict=True)))
        order = merged.entropies.argsort(stable=True)
        labels, by_label = merged.labels[order].sort(stable=True)
        ranks = torch.arange(len(labels), device=labels.device) - torch.searchsorted(labels, labels)
        return Supports(*(field[order[by_label][ranks < capacity]] for field in merged))

    def compute_prototypes(self, label_count: int) -> Tensor:
        """The (label_count, D) normalized sums of each label's features."""
        return F.normalize(F.one_hot(self.labels, label_count).T.to(self.features) @ self.features, dim=1)


@MODELS.register_module()
class PrototypeClassifier(AdaptationComponent):
    """Classifies an image's boxes by the prototypes of the stored supports and of that image's own features.

    The frozen classifier gives each feature its label and entropy. The background is a class like the others. A
    sigmoid classifier has no row for it, and is read as a softmax one whose background logit is 0.

    Args:
        capacity: The number of features that each class keeps, M in the paper.
    """

    priority = 91

    def __init__(self, capacity: int = 100) -> None:
        super().__init__()
        require(capacity >= 1, f'capacity of PrototypeClassifier must be >= 1; got {capacity}.')
        self.capacity = capacity
        self.supports: dict[str, Supports] = {}  # by classifier name; a cascade has several

    def setup(self) -> None:
        detector = self.adapter.detector
        self.classifiers = find_linear_classifiers(detector.net)
        require(
            self.classifiers,
            'The method t3a needs a linear classifier with a row for each class, as in Faster R-CNN and DETR, and '
            f'{detector.name} has none.',
        )

    def reset_state(self) -> None:
        for name, (layer, is_sigmoid) in self.classifiers.items():
            rows = F.pad(F.normalize(layer.weight, dim=1), (0, 0, 0, int(is_sigmoid)))
            labels = torch.arange(len(rows), device=rows.device)
            self.supports[name] = Supports(rows, labels, torch.full_like(rows[:, 0], torch.inf))

    def predict(self, batch: Batch, predict_next: PredictFunction) -> list[Queries]:
        outputs = []
        for sample in batch:
            sample.supports = {}
            with ExitStack() as hooks:
                for name, (layer, _) in self.classifiers.items():
                    hooks.enter_context(layer.register_forward_hook(partial(self._classify, name, sample.supports)))
                outputs += predict_next([sample])
        return outputs

    def _classify(self, name: str, recorded: dict[str, Supports], _layer: Any, inputs: Any, logits: Tensor) -> Tensor:
        """A forward hook that returns the prototypes' logits, and stores the new supports in `recorded`."""
        features, is_sigmoid = inputs[0].flatten(0, -2).float(), self.classifiers[name][1]
        probabilities = F.pad(logits.flatten(0, -2).float(), (0, int(is_sigmoid))).softmax(1)
        entropies = torch.special.entr(probabilities).sum(1)
        recorded[name] = Supports(F.normalize(features, dim=1), probabilities.argmax(1), entropies)
        rows = self.supports[name].merge(recorded[name], self.capacity).compute_prototypes(probabilities.shape[1])
        return F.linear(features, rows[:-1] - rows[-1] if is_sigmoid else rows).view_as(logits).to(logits)

    def update_state(self, batch: Batch) -> dict[str, float]:
        for recorded in self.adapter.communicator.concatenate([sample.get('supports', {}) for sample in batch]):
            for name, supports in recorded.items():
                self.supports[name] = self.supports[name].merge(supports, self.capacity)
        return {}

    def get_notes(self, counts: Mapping[str, float]) -> list[str]:
        feature_count = sum(int(supports.entropies.isfinite().sum()) for supports in self.supports.values())
        return [f"The classifier's prototypes hold {feature_count} features of the stream."]

    def get_extra_state(self) -> dict[str, Supports]:
        return self.supports

    def set_extra_state(self, state: Mapping[str, Any]) -> None:
        device = self.adapter.detector.device
        self.supports = {name: Supports(*(field.to(device) for field in fields)) for name, fields in state.items()}
