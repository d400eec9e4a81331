"""The interface of the parts that an adaptation method is composed of."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Literal

from mmengine.model import BaseModule
from torch import Tensor

from ...structures.detections import Queries
from ...structures.samples import AdaptationSample
from ...utils.parameters import substitute_parameters

if TYPE_CHECKING:
    from ..adapter import Adapter

Batch = list[AdaptationSample]
PredictFunction = Callable[[Batch], list[Queries]]
Values = dict[str, Tensor]


class AdaptationComponent(BaseModule):
    """One part of a method. Every method has a default, and `state_dict()` is the state that is saved.

    The adapter trains any `nn.Parameter` of a component on the sum of all components' losses.

    Attributes:
        priority: The call order, lowest first, so the lowest `predict` is the outermost.
        lr: The learning rate of this component's parameters.
        state_transfer: What happens to a state that was saved with other classes or other weights of the same
            detector. It is refused, kept, or reset.
        adapter: The adapter that holds this component, from `setup` on.
    """

    priority = 50
    lr = 1e-3
    state_transfer: Literal['refuse', 'keep', 'reset'] = 'refuse'
    adapter: 'Adapter'

    def is_used(self) -> bool:
        """Whether the method's other components need this one. An unused component is removed before `setup`."""
        return True

    def setup(self) -> None:
        """Checks the detector and the other components, and builds what depends on them. Called once."""

    def predict(self, batch: Batch, predict_next: PredictFunction) -> list[Queries]:
        """The queries of each sample. It may set fields of the samples, and must not change the state."""
        return predict_next(batch)

    def update_state(self, batch: Batch) -> dict[str, float]:
        """Updates memories and statistics, without gradients. The returned counts are summed over the run."""
        return {}

    def compute_losses(self, batch: Batch) -> dict[str, Tensor]:
        """Loss terms, computed with the student's parameters in use. Without any term, no step is taken."""
        return {}

    def reset_state(self) -> None:
        """Called at the start of a stream, when the classes are known and all attributes have their initial values."""

    def check_state(self, state: Mapping[str, Any]) -> str | None:
        """Why a stored `state_dict()` does not fit this component, or None if it does."""
        names = self.state_dict().keys()
        return None if state.keys() == names else f'it holds {sorted(state)}, not {sorted(names)}'

    def get_notes(self, counts: Mapping[str, float]) -> list[str]:
        """Sentences that tell the user what this component did, given the run's counts."""
        return []

    def get_preprocessor(self) -> Callable[[AdaptationSample], None] | None:
        """A picklable, stateless function with which loader workers may precompute fields of a sample."""
        return None

    def is_trainable(self) -> bool:
        return bool(self.get_values())

    def get_values(self) -> Values:
        """The trainable tensors, as the teacher has them. The mean teacher updates them in place."""
        return {name: value for name, value in self.named_parameters() if value.requires_grad}

    @contextmanager
    def apply_values(self, values: Values, is_student: bool) -> Iterator[None]:
        """Computes with `values` in place of those of `get_values`."""
        with substitute_parameters(self, values):
            yield

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        for name, buffer in self._buffers.items():  # A buffer may have grown along the stream.
            if buffer is not None and prefix + name in state_dict:
                self._buffers[name] = buffer.new_empty(state_dict[prefix + name].shape)
        super()._load_from_state_dict(state_dict, prefix, *args)
