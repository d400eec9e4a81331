"""int8 prediction on a CPU, with the oneDNN kernels that PyTorch ships.

Weights have one scale per output channel. Activations are quantized on each call, so no calibration data is needed
and an image's result does not depend on the rest of its batch. The fp32 parameters stay in the model.
"""

import re
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from mmcv.cnn import Linear
from torch import Tensor, nn

from ..utils.errors import require
from .linear import ACTIVATIONS, FastLinear
from .parameter_version import ParameterVersion

_MAX_WEIGHT = 64  # Without VNNI, the sum of two products of a weight and an activation (0 to 255) must fit in int16.
_MIN_SCALE = 1e-12
_ROUNDED_ZERO_POINT = torch.tensor(128.5)  # The conversion to uint8 truncates.
_CHUNK_SIZE = 2**16  # elements, so that the fp32 intermediate stays in the cache
_SENSITIVE_LAYERS = re.compile(r'head|sampling_offsets')
_FP32_OUTPUT: Any = True if torch.__version__ < '2.2' else torch.float32
GRADIENT_ERROR = "precision='int8' cannot compute gradients. Use --method frozen or auto, or --precision auto."


def _quantize_weight(weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the int8 weight, and the scale and zero point of each output channel."""
    rows = weight.detach().flatten(1)
    scales = rows.abs().amax(1).clamp_min(_MIN_SCALE) / _MAX_WEIGHT
    integers = (rows / scales[:, None]).round_().to(torch.int8).view(weight.shape)
    return integers, scales, torch.zeros(len(scales), dtype=torch.long)


class Int8Linear(FastLinear):
    """Applies the weight to each sequence's mean token in fp32, and to the deviations in int8, scaled per token.

    Centering removes most of the outlier channels of a transformer's activations.
    """

    _int8_cache: tuple[ParameterVersion, tuple[Tensor, ...]] | None = None

    def forward(self, x: Tensor, activation: str = 'none') -> Tensor:
        """Maps (..., tokens, in_features) to (..., tokens, out_features)."""
        require(not (torch.is_grad_enabled() and (x.requires_grad or self.weight.requires_grad)), GRADIENT_ERROR)
        version = ParameterVersion.of([self.weight])
        if not self._int8_cache or self._int8_cache[0] != version:
            weight, *parameters = _quantize_weight(self.weight)
            self._int8_cache = version, (torch.ops.onednn.qlinear_prepack(weight, None), *parameters)
        deviations = x.to(torch.float32, copy=True)
        mean = deviations.mean(-2, keepdim=True)
        deviations -= mean
        scales = torch.maximum(deviations.amax(-1, True), -deviations.amin(-1, True)).clamp_min_(_MIN_SCALE) / 127
        torch.addcmul(_ROUNDED_ZERO_POINT, deviations, 1 / scales, out=deviations)
        integers = deviations.to(torch.uint8).reshape(-1, x.shape[-1])
        output = torch.ops.onednn.qlinear_pointwise(
            integers, 1.0, 128, *self._int8_cache[1], None, 1.0, 0, _FP32_OUTPUT, 'none', [], ''
        ).view(*x.shape[:-1], -1)
        with torch.autocast('cpu', enabled=False):
            torch.addcmul(F.linear(mean, self.weight, self.bias), output, scales, out=output)
        return ACTIVATIONS[activation](output.to(self.compute_dtype))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | dict(_int8_cache=None)


class Int8Convolution:
    """A dense convolution of one non-negative (1, C, H, W) channels-last feature map, such as a ReLU's output.

    Args:
        weight, bias: In fp32.
        conv: Gives the stride, padding and dilation.
    """

    def __init__(self, weight: Tensor, bias: Tensor, conv: nn.Conv2d) -> None:
        integers, scales, zero_points = _quantize_weight(weight)
        geometry = conv.stride, conv.padding, conv.dilation, 1
        packed = torch.ops.onednn.qconv_prepack(integers, scales, 1.0, 0, *geometry, None)
        output_options: tuple[Any, ...] = 1.0, 0, _FP32_OUTPUT, 'none', [], ''
        self.arguments: tuple[Any, ...] = packed, scales, zero_points, bias, *geometry, *output_options

    def __call__(self, x: Tensor) -> Tensor:
        pixels = x.permute(0, 2, 3, 1).contiguous()
        scale, half = max(float(pixels.amax()), _MIN_SCALE) / 255, torch.tensor(0.5)
        integers = torch.empty_like(pixels, dtype=torch.uint8)
        for source, destination in zip(*(y.view(-1).split(_CHUNK_SIZE) for y in (pixels, integers)), strict=True):
            destination.copy_(torch.add(half, source, alpha=1 / scale))
        return torch.ops.onednn.qconv2d_pointwise(integers.permute(0, 3, 1, 2), scale, 0, *self.arguments)


def quantize_linear_layers(model: nn.Module, keep_fp32: Sequence[str] = ()) -> None:
    """Replaces the linear layers of `model` with `Int8Linear`, in place.

    Args:
        model: A batch-first model on the CPU, with fp32 weights.
        keep_fp32: Name prefixes of layers to leave. Prediction heads and sampling offsets are always left.
    """
    for name, module in model.named_modules():
        is_kept = name.startswith(tuple(keep_fp32)) or _SENSITIVE_LAYERS.search(name)
        if type(module) in (nn.Linear, Linear, FastLinear) and not is_kept:
            module.__class__ = Int8Linear
