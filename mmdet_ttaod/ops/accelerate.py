"""Replaces the stock layers of one model with their fast subclasses, in place."""

from collections.abc import Sequence

import torch
from mmcv.cnn import Linear
from mmcv.cnn.bricks.transformer import FFN, MultiheadAttention
from mmcv.ops import MultiScaleDeformableAttention
from mmdet.models.utils.vlfuse_helper import BiMultiHeadAttention, SingleScaleBiAttentionBlock
from torch import nn

from .attention import FusedAttention
from .deformable import FastDeformableAttention
from .fusion import FastFusionBlock, FoldedBiAttention
from .linear import FastFFN, FastLinear

_FAST_LAYERS: dict[type, type] = {
    nn.Linear: FastLinear,
    Linear: FastLinear,
    FFN: FastFFN,
    MultiheadAttention: FusedAttention,
    MultiScaleDeformableAttention: FastDeformableAttention,
    BiMultiHeadAttention: FoldedBiAttention,
    SingleScaleBiAttentionBlock: FastFusionBlock,
}


def accelerate(model: nn.Module, dtype: torch.dtype, keep_fp32: Sequence[str] = ()) -> None:
    """Linear layers compute in `dtype`, except those whose name starts with one of `keep_fp32`."""
    for name, module in model.named_modules():
        module.__class__ = _FAST_LAYERS.get(type(module), type(module))
        if isinstance(module, FastLinear):
            module.compute_dtype = torch.float32 if name.startswith(tuple(keep_fp32)) else dtype
