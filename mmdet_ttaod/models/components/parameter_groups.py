"""What adaptation may train: text prompts, visual prompts, or the detector's own weights."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from mmdet.registry import MODELS
from torch import Tensor, nn

from ...utils.errors import require
from ..detectors.base import SupportsPrompts
from .base import AdaptationComponent, Batch, Values

_NORMALIZATION_LAYERS = (nn.LayerNorm, nn.GroupNorm, nn.modules.batchnorm._BatchNorm)


class ParameterGroup(AdaptationComponent, ABC):
    """Trainable tensors that the detector computes with. They are created after the first batch is predicted."""

    def __init__(self, lr: float) -> None:
        super().__init__()
        require(lr >= 0, f'lr of {type(self).__name__} must be >= 0; got {lr}.')
        self.lr = lr
        self.values: Values = {}

    @abstractmethod
    def initialize_values(self, first_input: Tensor) -> Values:
        """The initial values, given the stream's first (3, H, W) input."""

    def update_state(self, batch: Batch) -> dict[str, float]:
        if not self.values:
            communicator = self.adapter.communicator
            initial = self.initialize_values(batch[0].inputs) if communicator.rank == 0 and batch else {}
            self.set_extra_state(communicator.gather({name: value.cpu() for name, value in initial.items()})[0])
        return {}

    def is_trainable(self) -> bool:
        return True

    def get_values(self) -> Values:
        return self.values

    def get_extra_state(self) -> Values:
        return self.values

    def set_extra_state(self, state: Values) -> None:
        device = self.adapter.detector.device
        self.values = {name: value.detach().to(device, copy=True) for name, value in state.items()}


class PromptGroup(ParameterGroup):
    def setup(self) -> None:
        detector = self.adapter.detector
        require(
            isinstance(detector, SupportsPrompts),
            f'{type(self).__name__} needs a detector that takes prompts, and {detector.name} does not. '
            'Use the method auto, tent or mean-teacher.',
        )


@MODELS.register_module()
class TextPrompts(PromptGroup):
    """An offset to the text encoder's output, which starts at zero."""

    priority = 15

    def initialize_values(self, first_input: Tensor) -> Values:
        detector: Any = self.adapter.detector
        return {'offset': torch.zeros(detector.text_prompt_shape)}

    def apply_values(self, values: Values, is_student: bool) -> Any:
        detector: Any = self.adapter.detector
        return detector.use_prompts(text=values['offset'])


@MODELS.register_module()
class VisualPrompts(PromptGroup):
    """Tokens that join the keys and values of each block of the image encoder.

    Args:
        count: Tokens for each block.
        dropout: The rate on the student's tokens. Without it, tokens that start equal stay equal.
        warm_start: Whether to start from the first image's mean token instead of random values.
    """

    priority = 16

    def __init__(self, lr: float, count: int = 10, dropout: float = 0.1, warm_start: bool = True) -> None:
        super().__init__(lr)
        require(
            count >= 1 and 0 <= dropout < 1,
            f'VisualPrompts needs count >= 1 and dropout in [0, 1); got count={count}, dropout={dropout}.',
        )
        self.count, self.dropout, self.warm_start = count, dropout, warm_start

    def initialize_values(self, first_input: Tensor) -> Values:
        detector: Any = self.adapter.detector
        if self.warm_start:
            tokens = [mean.repeat(self.count, 1) for mean in detector.compute_token_means(first_input)]
        else:
            widths = detector.visual_prompt_widths
            tokens = [nn.init.xavier_uniform_(torch.empty(self.count, width)) for width in widths]
        return {str(block): value for block, value in enumerate(tokens)}

    def apply_values(self, values: Values, is_student: bool) -> Any:
        detector: Any = self.adapter.detector
        return detector.use_prompts(visual=[F.dropout(value, self.dropout, is_student) for value in values.values()])


@MODELS.register_module()
class DetectorWeights(ParameterGroup):
    """Copies of the detector's weights.

    Args:
        normalisation_only: Whether to train only the normalization layers outside the text encoder.
        module: The name of a submodule of the detector, such as 'backbone', to which training is limited.
    """

    priority = 17

    def __init__(self, lr: float, normalisation_only: bool = False, module: str | None = None) -> None:
        super().__init__(lr)
        self.normalisation_only, self.module = normalisation_only, module

    def _select_weights(self) -> Values:
        detector = self.adapter.detector

        def is_selected(layer: str) -> bool:
            is_normalization = isinstance(detector.net.get_submodule(layer), _NORMALIZATION_LAYERS)
            return not self.normalisation_only or (is_normalization and not layer.startswith(detector.language_prefix))

        weights = detector.net.get_submodule(self.module or '').named_parameters(self.module or '')
        return {name: value for name, value in weights if is_selected(name.rpartition('.')[0])}

    def setup(self) -> None:
        detector = self.adapter.detector
        require(
            (self.module or '') in dict(detector.net.named_modules()),
            f'The method trains the module {self.module!r}, and {detector.name} has none of that name.',
        )
        require(self._select_weights(), f'{detector.name} has no normalization layer to train.')

    def initialize_values(self, first_input: Tensor) -> Values:
        return self._select_weights()

    def apply_values(self, values: Values, is_student: bool) -> Any:
        return self.adapter.detector.use_weights(values)

    def check_state(self, state: Mapping[str, Any]) -> str | None:
        stored, expected = state['_extra_state'].keys(), self._select_weights().keys()
        if stored and stored != expected:
            return f'its method trains {len(stored)} weight tensors, and this method trains {len(expected)}'
        return None
