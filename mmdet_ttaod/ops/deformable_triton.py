"""A Triton kernel for deformable sampling. Each program computes a block of rows; a row is one head of one query."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .deformable import FeatureLevels

_BLOCK_ROWS = 32


@triton.jit(do_not_specialize=['rows', 'rows_per_image', 'tokens'])
def _sampling_kernel(
    value: tl.tensor,
    levels: tl.tensor,
    locations: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    value_grad: tl.tensor,
    location_grad: tl.tensor,
    weight_grad: tl.tensor,
    rows: tl.tensor,
    rows_per_image: tl.tensor,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    LEVELS: tl.constexpr,
    POINTS: tl.constexpr,
    ROWS: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> None:
    """Writes `out`. With BACKWARD, reads the output's gradient from `out` and writes the three input gradients."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    row_mask, channel = row < rows, tl.arange(0, HEAD_DIM)[None, :]
    out_pointers = out + row[:, None] * HEAD_DIM + channel
    value_offset = (row // rows_per_image * tokens * HEADS + row % HEADS) * HEAD_DIM
    total = tl.zeros((ROWS, HEAD_DIM), tl.float32)
    if BACKWARD:
        total = tl.load(out_pointers, row_mask[:, None], 0.0).to(tl.float32)
    for index in range(LEVELS * POINTS):
        level = levels + index // POINTS * 3
        start, height, width = tl.load(level), tl.load(level + 1).to(tl.int32), tl.load(level + 2).to(tl.int32)
        point = row * (LEVELS * POINTS) + index
        x = tl.load(locations + 2 * point, row_mask, 0.0) * width - 0.5
        y = tl.load(locations + 2 * point + 1, row_mask, 0.0) * height - 0.5
        weight = tl.load(weights + point, row_mask, 0.0)
        is_in_range = row_mask & (x >= -1) & (x < width) & (y >= -1) & (y < height)  # also false for NaN
        x, y = tl.where(is_in_range, x, 0.0), tl.where(is_in_range, y, 0.0)
        left, top = tl.floor(x), tl.floor(y)
        d_weight, d_x, d_y = tl.zeros_like(x), tl.zeros_like(x), tl.zeros_like(x)
        for corner in tl.static_range(4):
            column, map_row = left.to(tl.int32) + corner % 2, top.to(tl.int32) + corner // 2
            weight_x, weight_y = 1 - tl.abs(x - column), 1 - tl.abs(y - map_row)
            corner_mask = (is_in_range & (column >= 0) & (column < width) & (map_row >= 0) & (map_row < height))[
                :, None
            ]
            offsets = (value_offset + (start + map_row * width + column) * (HEADS * HEAD_DIM))[:, None] + channel
            features, corner_weight = (
                tl.load(value + offsets, corner_mask, 0.0).to(tl.float32),
                (weight * weight_x * weight_y)[:, None],
            )
            if BACKWARD:
                tl.atomic_add(value_grad + offsets, corner_weight * total, corner_mask, sem='relaxed')
                product = tl.sum(features * total, 1)
                d_weight += product * weight_x * weight_y
                d_x += product * weight_y * (corner % 2 * 2 - 1)
                d_y += product * weight_x * (corner // 2 * 2 - 1)
            else:
                total += corner_weight * features
        if BACKWARD:
            tl.store(weight_grad + point, d_weight, row_mask)
            tl.store(location_grad + 2 * point, d_x * weight * width, row_mask)
            tl.store(location_grad + 2 * point + 1, d_y * weight * height, row_mask)
    if not BACKWARD:
        tl.store(out_pointers, total, row_mask[:, None])


def _launch_kernel(
    value: Tensor, levels: Tensor, locations: Tensor, weights: Tensor, out: Tensor, *grads: Tensor
) -> None:
    (images, tokens, heads, head_dim), rows_per_image = value.shape, weights.shape[1] * weights.shape[2]
    tensors = (value, levels, locations, weights, out, *(grads or [weights] * 3))
    sizes = (images * rows_per_image, rows_per_image, tokens, heads, head_dim, *weights.shape[3:], _BLOCK_ROWS)
    with torch.cuda.device(value.device):
        _sampling_kernel[(triton.cdiv(images * rows_per_image, _BLOCK_ROWS),)](*tensors, *sizes, bool(grads))


class _GpuSamplingFunction(torch.autograd.Function):
    """`levels` is `FeatureLevels.table`."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, levels: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
        value, locations, weights = value.contiguous(), locations.contiguous(), weights.contiguous()
        ctx.save_for_backward(value, levels, locations, weights)
        out = value.new_empty(*weights.shape[:3], value.shape[3])
        _launch_kernel(value, levels, locations, weights, out)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor, Tensor]:
        value, levels, locations, weights = ctx.saved_tensors
        grads = weights.new_zeros(value.shape), torch.empty_like(locations), torch.empty_like(weights)
        _launch_kernel(value, levels, locations, weights, grad.contiguous(), *grads)
        return grads[0], None, *grads[1:]


def sample_with_triton(value: Tensor, levels: FeatureLevels, locations: Tensor, weights: Tensor) -> Tensor:
    """`deformable.sample_features` on a GPU."""
    return _GpuSamplingFunction.apply(value, levels.table, locations, weights).flatten(2)
