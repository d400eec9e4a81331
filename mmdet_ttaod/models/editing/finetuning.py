"""The weights that a task tunes, and their loss."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from mmengine.model import BaseModel
from torch import Tensor
from torch.nn import ParameterList
from torchvision.ops import batched_nms

from ...structures.detections import Detections
from ...utils.errors import InputError, format_truncated_list, require, require_choice
from ..detectors.open_vocabulary import OpenVocabularyDetector

Weights = dict[str, Tensor]  # by parameter name
LossFunction = Callable[[Sequence[Tensor], Sequence[Any]], Tensor]


def select_edited_layers(detector: OpenVocabularyDetector, pattern: str | None) -> list[str]:
    """The FFN output projections whose name contains a match of the regular expression `pattern`."""
    names = list(detector.get_ffn_outputs())
    try:
        selected = [name for name in names if re.search(pattern or '', name)]
    except re.error as error:
        raise InputError(f'finetune.layers={pattern!r} is not a regular expression: {error}') from error
    require(
        selected,
        f'finetune.layers={pattern!r} matches no FFN output projection. They are named {names[0]} to {names[-1]}.',
    )
    return selected


def get_layer_weights(detector: OpenVocabularyDetector, layers: Iterable[str]) -> Weights:
    return {f'{layer}.weight': detector.net.get_submodule(layer).weight for layer in layers}


class FineTunedLayers(BaseModel):
    """Trainable copies of some layers' weights. See `engine.finetuning.fine_tune` for the arguments."""

    def __init__(
        self,
        detector: OpenVocabularyDetector,
        layers: Sequence[str],
        importance: Weights | None = None,
    ) -> None:
        super().__init__()
        self._detector = [detector]  # not a submodule, so that the runner neither trains nor initializes it
        self.compute_loss: LossFunction = detector.compute_total_loss
        self.base_weights, self.importance = get_layer_weights(detector, layers), importance or {}
        self.copies = ParameterList(weight.clone() for weight in self.base_weights.values())
        self.non_finite_step_count = 0

    @property
    def tuned_weights(self) -> Weights:
        return dict(zip(self.base_weights, self.copies, strict=True))

    @property
    def detector(self) -> OpenVocabularyDetector:
        return self._detector[0]

    def get_parameter_groups(self) -> list[tuple[str, list[Tensor], float]]:
        """For each group: the name of the weight that it changes, its parameters, and a factor on their rate."""
        return [(name, [copy], 1.0) for name, copy in zip(self.base_weights, self.copies, strict=True)]

    def step_optimizer(self, optim_wrapper: Any) -> None:
        optim_wrapper.step()

    def forward(self, views: Sequence[Tensor], targets: Sequence[Any]) -> Tensor:  # type: ignore[override]
        tuned = dict(zip(self.base_weights, self.copies, strict=True))
        penalty = sum(
            (value * (tuned[name] - self.base_weights[name]) ** 2).sum() for name, value in self.importance.items()
        )
        return self.compute_loss(views, targets) + penalty / 2

    def train_step(self, data: Sequence[tuple[Tensor, Any]], optim_wrapper: Any) -> dict[str, Tensor]:
        """Run one optimizer step, unless the loss or a gradient is not finite."""
        with self.detector.use_weights(self.tuned_weights), self.detector.enable_training_layers():
            loss = self(*zip(*data, strict=True))
            if loss.isfinite():
                optim_wrapper.backward(loss)
        if loss.isfinite() and all(item.grad is None or item.grad.isfinite().all() for item in self.parameters()):
            self.step_optimizer(optim_wrapper)
        else:
            self.non_finite_step_count += 1
        optim_wrapper.zero_grad()
        return dict(loss=loss.detach())


def _predict_targets(detector: OpenVocabularyDetector, view: Tensor) -> Detections:
    detections = detector.select_detections(detector.predict_queries([view])[0])
    has_area = (detections.boxes[:, 2:] > detections.boxes[:, :2]).all(1)
    detections = detections[(detections.scores > detector.show_above) & has_area]
    return detections[batched_nms(detections.boxes, detections.scores, detections.labels, 0.5)]


def compute_fisher_information(
    detector: OpenVocabularyDetector,
    layers: Sequence[str],
    views: Iterable[Tensor],
    labels: Sequence[Detections] | None = None,
) -> Weights:
    """The mean squared gradient on (3, H, W) `views`. Their default `labels` are the detector's confident boxes."""
    weights = {name: weight.clone().requires_grad_() for name, weight in get_layer_weights(detector, layers).items()}
    totals, image_count = {name: torch.zeros_like(weight) for name, weight in weights.items()}, 0
    for index, view in enumerate(views):
        targets = _predict_targets(detector, view) if labels is None else labels[index]
        if len(targets):
            with detector.use_weights(weights):
                loss = detector.compute_total_loss([view], [targets])
                gradients = torch.autograd.grad(loss, list(weights.values()), allow_unused=True, materialize_grads=True)
            for total, gradient in zip(totals.values(), gradients, strict=True):
                total.addcmul_(gradient, gradient)
            image_count += 1
    require(image_count, f'EWC needs detections above {detector.show_above} in the --retain images; there are none.')
    return {name: total / image_count for name, total in totals.items()}


def select_changed_weights(
    detector: OpenVocabularyDetector,
    finetuned: Mapping[str, Tensor],
    layers: Sequence[str],
    other_layers: str | None,
    source: object,
) -> Weights:
    """The weights that a task takes from a model that was fine-tuned by another program.

    Args:
        detector: The base model.
        finetuned: The fine-tuned state dict.
        layers: The edited layers.
        other_layers: What to do with changes outside `layers`: `refuse` (the default), `drop` or `average`.
        source: The checkpoint's name, for messages.
    """
    require_choice('other_layers value', other_layers or 'refuse', ('refuse', 'drop', 'average'))
    changed = {
        name: finetuned[name]
        for name, weight in detector.net.named_parameters()
        if not torch.equal(weight, finetuned[name])
    }
    edited = {name: changed[name] for name in get_layer_weights(detector, layers) if name in changed}
    others = changed.keys() - edited.keys()
    require(
        not others or other_layers in ('drop', 'average'),
        f'{source} also changed {format_truncated_list(sorted(others))}. Use --other-layers drop to keep the base '
        'weights there, or --other-layers average to average them over the merged tasks.',
    )
    selected = changed if other_layers == 'average' else edited
    require(selected, f'{source} does not differ from the base model in any edited layer.')
    return selected
