"""Replays a pass as a CUDA graph. Launched one by one from Python, its kernels leave a GPU idle most of the time."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from .constants import collect_constants
from .parameter_version import ParameterVersion

PassFunction = Callable[[Sequence[Tensor]], Sequence[Tensor]]
_MIN_CALL_COUNT = 3  # Recording costs a few passes, so rare shapes are not recorded.
_MAX_GRAPHS, _MAX_COUNTED_SHAPES = 16, 256


class _Graph:
    """A graph reads fixed addresses, so it owns its inputs and keeps the constants that it read alive."""

    def __init__(self, function: PassFunction, inputs: Sequence[Tensor], stream: torch.cuda.Stream, pool: Any) -> None:
        with torch.inference_mode(False):
            self.inputs = [x.detach().to(stream.device, copy=True) for x in inputs]
        self.graph = torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream), collect_constants() as self.constants:
            self.graph.capture_begin(pool, capture_error_mode='thread_local')  # A data loader pins memory.
            try:
                self.outputs = function(self.inputs)
            finally:
                self.graph.capture_end()
        torch.cuda.current_stream().wait_stream(stream)

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        for static_input, new_input in zip(self.inputs, inputs, strict=True):
            static_input.copy_(new_input, non_blocking=True)
        self.graph.replay()
        return [output.clone() for output in self.outputs]  # The next graph reuses their memory.


class CudaGraphCache:
    """The graphs of one model. They share one memory pool."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.stream = device, torch.cuda.Stream(device)
        self.clear()

    def __reduce__(self) -> tuple[Any, ...]:
        return CudaGraphCache, (self.device,)  # A copy of the model records its own graphs.

    def clear(self) -> None:
        self.graphs: dict[Hashable, _Graph] = {}
        self.call_counts: Counter[Hashable] = Counter()
        self.version: ParameterVersion | None = None

    def __call__(
        self, function: PassFunction, inputs: Sequence[Tensor], variant: Hashable, version: ParameterVersion
    ) -> Sequence[Tensor]:
        """Returns `function(inputs)`, which may depend only on `inputs`, `variant` and the weights in `version`."""
        if version != self.version:
            self.clear()
            self.version = version
        key = (variant, *((x.shape, x.dtype) for x in inputs))
        with torch.cuda.device(self.device):
            if key in self.graphs:
                self.graphs[key] = self.graphs.pop(key)  # The most recently used graph is last.
                return self.graphs[key](inputs)
            outputs = function(inputs)  # This also fills every cache, which a capture must not do.
            if len(self.call_counts) == _MAX_COUNTED_SHAPES:
                self.call_counts.clear()
            self.call_counts[key] += 1
            if self.call_counts[key] == _MIN_CALL_COUNT:
                self._record_graph(key, function, inputs)
            return outputs

    def _record_graph(self, key: Hashable, function: PassFunction, inputs: Sequence[Tensor]) -> None:
        pool = next((graph.graph.pool() for graph in self.graphs.values()), None)
        self.graphs[key] = _Graph(function, inputs, self.stream, pool)
        del self.call_counts[key]
        if len(self.graphs) > _MAX_GRAPHS:
            del self.graphs[next(iter(self.graphs))]
