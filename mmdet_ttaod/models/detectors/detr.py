"""mmdet's DETR with Hugging Face's weights and a faster ResNet."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from mmdet.models import ResNet
from mmdet.registry import MODELS
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from ...ops.hardware import PRECISIONS
from ...ops.parameter_version import ParameterVersion
from ...ops.quantization import Int8Convolution, quantize_linear_layers
from .hugging_face import convert_detr_weights, is_hugging_face
from .stock import StockDetector


@MODELS.register_module()
class DETRDetector(StockDetector):
    """DETR on a plain ResNet-50 or ResNet-101. It takes the arguments of `StockDetector`."""

    precisions = PRECISIONS

    def __init__(self, name: str, **options: Any) -> None:
        super().__init__(name, **options)
        self.net.backbone.__class__ = FoldedResNet
        if self.precision == 'int8':
            self.net.backbone.is_int8, self.bf16_modules = True, ()
            quantize_linear_layers(self.net)

    def _convert_weights(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        return convert_detr_weights(weights) if is_hugging_face(weights) else weights


class FoldedResNet(ResNet):
    """For inference, folds BatchNorm into cached channels-last convolution weights of the autocast dtype."""

    is_int8 = False
    _cache: tuple[Any, dict[nn.Module, Callable[[Tensor], Tensor]]] | None = None

    def forward(self, x: Tensor) -> Sequence[Tensor]:
        # The folded pass calls no submodule, so it would skip their hooks.
        has_hooks = any(item._forward_hooks or item._forward_pre_hooks for item in self.modules() if item is not self)
        if torch.is_grad_enabled() or self.norm1.training or has_hooks:
            return super().forward(x)
        dtype = F.linear(x.new_zeros(1), x.new_zeros(1, 1)).dtype  # what autocast selects, on any device
        key = (dtype, ParameterVersion.of([*self.parameters(), *self.buffers()]))
        if self._cache is None or self._cache[0] != key:
            self._cache = key, {}
        folded = self._cache[1]

        def convolve(x: Tensor, conv: Any, norm: Any) -> Tensor:
            if conv not in folded:
                statistics = norm.running_mean, norm.running_var, norm.eps
                fused = fuse_conv_bn_weights(conv.weight, conv.bias, *statistics, norm.weight, norm.bias)
                weight, bias = fused[0].data.to(dtype, memory_format=torch.channels_last), fused[1].data.to(dtype)
                geometry = dict(stride=conv.stride, padding=conv.padding, dilation=conv.dilation)
                if self.is_int8 and conv is not self.conv1:  # The first input has negative values.
                    folded[conv] = Int8Convolution(weight, bias, conv)
                else:
                    folded[conv] = partial(F.conv2d, weight=weight, bias=bias, **geometry)
            return folded[conv](x)

        x = self.maxpool(convolve(x.to(dtype, memory_format=torch.channels_last), self.conv1, self.norm1)).relu_()
        stage_outputs = []
        for name in self.res_layers:
            for block in getattr(self, name):
                shortcut = x if block.downsample is None else convolve(x, *block.downsample)
                x = convolve(x, block.conv1, block.norm1).relu_()
                x = convolve(x, block.conv2, block.norm2).relu_()
                x = convolve(x, block.conv3, block.norm3).add_(shortcut).relu_()
            stage_outputs.append(x)
        return tuple(stage_outputs[index] for index in self.out_indices)
