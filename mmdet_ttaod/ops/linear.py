"""Linear layers and FFNs for frozen weights."""

from contextlib import nullcontext
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from mmcv.cnn.bricks.transformer import FFN
from torch import Tensor, nn

from .parameter_version import ParameterVersion

# oneDNN uses AVX-512 on any vendor's processor. With AVX2 alone, MKL is as fast or faster.
_USE_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == 'AVX512'
# oneDNN reorders an unpacked weight on every call, and runs at half speed on a transposed view. Copying a large
# weight is amortized only above this many input rows.
_MIN_ROWS_FOR_COPY, _LARGE_WEIGHT_SIZE = 1024, 500_000
ACTIVATIONS: dict[str, Any] = {'none': lambda x: x, 'relu': torch.relu_, 'gelu': F.gelu}
# On a CPU, an FFN computes this many hidden activations per chunk, to stay within the caches.
_HIDDEN_CHUNK_SIZE = 2**22


def _run_onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str = 'none') -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, activation, [], 'none')


class _Affine:
    """A frozen weight and bias in one dtype. bf16 needs a copy anyway, so on a CPU that copy has oneDNN's layout."""

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        self.source, self.dtype, self.bias = weight, dtype, None if bias is None else bias.to(dtype)
        self.onednn = _USE_ONEDNN and weight.is_cpu
        self.packed = self.onednn and dtype == torch.bfloat16

    def _convert_weight(self, weight: Tensor) -> Tensor:
        weight = weight.to(self.dtype)
        if not self.packed:
            return weight
        return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _MIN_ROWS_FOR_COPY)

    @cached_property
    def weight(self) -> Tensor:
        return self._convert_weight(self.source)

    @cached_property
    def transposed(self) -> Tensor:
        return self._convert_weight(self.source.t())

    def __call__(self, x: Tensor, activation: str = 'none') -> Tensor:
        few_rows = x.numel() <= _MIN_ROWS_FOR_COPY * x.shape[-1]
        if self.packed or (self.onednn and not (few_rows and self.source.numel() > _LARGE_WEIGHT_SIZE)):
            return _run_onednn_linear(x, self.weight, self.bias, activation)
        return ACTIVATIONS[activation](F.linear(x, self.weight, self.bias))

    def compute_input_gradient(self, grad: Tensor) -> Tensor:
        if self.packed or (self.onednn and grad.numel() > _MIN_ROWS_FOR_COPY * grad.shape[-1]):
            return _run_onednn_linear(
                grad.contiguous(), self.transposed if self.packed else self.transposed.contiguous()
            )
        return grad @ self.weight


class _OneDnnLinearFunction(torch.autograd.Function):
    """Adds the input gradient, which oneDNN's linear op lacks."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, affine: _Affine) -> Tensor:
        ctx.affine = affine
        return affine(x).detach()  # Autograd forbids in-place changes to the view that it returns.

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.affine.compute_input_gradient(grad), None


class _FrozenFFNFunction(torch.autograd.Function):
    """Saves the input and recomputes the hidden layer. For a ReLU on a CPU, saves only a bit mask."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, fc1: _Affine, activation: str, fc2: _Affine) -> Tensor:
        hidden = fc1(x, activation)
        ctx.layers, ctx.has_bit_mask = (fc1, activation, fc2), x.is_cpu and activation == 'relu'
        ctx.save_for_backward(torch.from_numpy(np.packbits(hidden.bool().numpy(), -1)) if ctx.has_bit_mask else x)
        return fc2(hidden).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (saved,), (fc1, activation, fc2) = ctx.saved_tensors, ctx.layers
        grad = fc2.compute_input_gradient(grad)
        if ctx.has_bit_mask:
            grad = grad * torch.from_numpy(np.unpackbits(saved.numpy(), -1, grad.shape[-1]))
        elif activation == 'relu':
            grad = torch.ops.aten.threshold_backward(grad, fc1(saved), 0)
        else:
            grad = torch.ops.aten.gelu_backward(grad, fc1(saved))
        return fc1.compute_input_gradient(grad), None, None, None


class FastLinear(nn.Linear):
    """Computes in `compute_dtype`, regardless of autocast, from a cached copy of frozen weights."""

    compute_dtype = torch.float32
    _cache: tuple[ParameterVersion, _Affine] | None = None

    def forward(self, x: Tensor, activation: str = 'none') -> Tensor:
        x = x.to(self.compute_dtype)
        with torch.autocast(x.device.type, enabled=False) if x.dtype == torch.float32 else nullcontext():
            if self.weight.requires_grad:
                bias = None if self.bias is None else self.bias.to(x.dtype)
                return ACTIVATIONS[activation](F.linear(x, self.weight.to(x.dtype), bias))
            affine = self.get_frozen_affine()
            if affine.onednn and x.requires_grad and torch.is_grad_enabled():
                return ACTIVATIONS[activation](_OneDnnLinearFunction.apply(x, affine))
            return affine(x, activation)

    def get_frozen_affine(self) -> _Affine:
        weight: Any = self._parameters['weight']  # faster than the module's attributes
        bias, dtype = self._parameters['bias'], self.compute_dtype
        if dtype == weight.dtype:
            return _Affine(weight, bias, dtype)
        version = ParameterVersion.of([weight] if bias is None else [weight, bias])
        if not self._cache or self._cache[0] != version:
            self._cache = version, _Affine(weight, bias, dtype)
        return self._cache[1]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | dict(_cache=None)  # oneDNN's tensors cannot be copied or pickled.


class FastFFN(FFN):
    """mmcv's two-layer FFN without dropout between the layers."""

    def forward(self, x: Tensor, identity: Tensor | None = None) -> Tensor:
        if x.is_cpu:
            chunks = x.flatten(0, -2).split(_HIDDEN_CHUNK_SIZE // self.feedforward_channels)
            update = torch.cat([self._compute_update(chunk) for chunk in chunks]).view_as(x)
        else:
            update = self._compute_update(x)
        return (x if identity is None else identity) + self.dropout_layer(update)

    def _compute_update(self, x: Tensor) -> Tensor:
        (fc1, activation, _), fc2, _ = self.layers
        name = type(activation).__name__.lower()
        if not (x.requires_grad and torch.is_grad_enabled()) or fc1.weight.requires_grad or fc2.weight.requires_grad:
            return fc2(fc1(x, name))
        return _FrozenFFNFunction.apply(x.to(fc1.compute_dtype), fc1.get_frozen_affine(), name, fc2.get_frozen_affine())
