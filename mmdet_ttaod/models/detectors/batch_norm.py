"""Runs a detector's BatchNorm layers with statistics other than their stored ones."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from ...utils.attributes import override_attributes
from .base import BaseDetectorWrapper


def find_batch_norms(detector: BaseDetectorWrapper) -> dict[str, Any]:
    """Returns the BatchNorm layers that have stored statistics, by their names within `net`."""
    modules = detector.net.named_modules()
    return {name: module for name, module in modules if isinstance(module, _BatchNorm) and module.track_running_stats}


@contextmanager
def intercept_batch_norms(detector: BaseDetectorWrapper, prepare: Callable[[str, Any, Tensor], None]) -> Iterator[None]:
    """Calls `prepare(name, layer, inputs)` before each BatchNorm, with all images of a call in one padded batch.

    `prepare` may replace the layer's statistics or set its `training` flag. Both are restored on exit.
    A detector without BatchNorm runs as it does outside the context.
    """

    def call_prepare(name: str, layer: Any, inputs: tuple[Tensor, ...]) -> None:
        prepare(name, layer, inputs[0])

    layers = find_batch_norms(detector)
    with ExitStack() as stack:
        stack.enter_context(override_attributes([detector] if layers else [], batches_on_cpu=True, pad_batches=True))
        # In training mode, a layer that does not track its statistics leaves them unchanged.
        stack.enter_context(override_attributes(layers.values(), training=False, track_running_stats=False))
        for name, layer in layers.items():
            stack.callback(layer._buffers.update, dict(layer._buffers))
            stack.enter_context(layer.register_forward_pre_hook(partial(call_prepare, name)))
        yield


def use_batch_statistics(detector: BaseDetectorWrapper) -> Any:
    """A context in which BatchNorm normalizes with the batch's statistics, unless a channel has a single value."""
    return intercept_batch_norms(detector, lambda _, layer, inputs: layer.train(inputs[:, 0].numel() > 1))
