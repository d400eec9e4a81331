"""Multi-scale deformable attention, with a Numba kernel on a CPU and a Triton kernel or mmcv's op on a GPU."""

import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import product
from math import ceil
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from mmcv.ops import MultiScaleDeformableAttention
from mmcv.ops.multi_scale_deform_attn import MultiScaleDeformableAttnFunction
from torch import Tensor

from ..compat.mmcv_lite import has_compiled_ops
from .recompute import run_checkpointed

Shapes = tuple[tuple[int, int], ...]  # (height, width) of each level
_KERNEL_HEAD_DIM = 32  # channels per head in every published Grounding DINO


class FeatureLevels(NamedTuple):
    """The layout of L feature maps that are flattened into one token sequence."""

    shapes: Shapes
    table: Tensor  # (L, 3) int64 rows of (start index, height, width)
    cell_sizes: Tensor  # (1, 1, L, 2), as (x, y) fractions of a level

    @classmethod
    def from_shapes(cls, shapes: Shapes, device: torch.device) -> 'FeatureLevels':
        sizes = torch.tensor(shapes)
        token_counts = sizes.prod(1, keepdim=True)
        table = torch.cat([token_counts.cumsum(0) - token_counts, sizes], 1)
        return cls(shapes, *(x.to(device, non_blocking=True) for x in (table, 1 / sizes[None, None].flip(-1))))


def _run_cpu_kernel(kernel: Callable[..., None], table: Tensor, *tensors: Tensor) -> None:
    """Distributes the heads over threads, so that their writes are disjoint. `tensors[0]` is the value."""
    arrays = [(x.view(torch.int16) if x.dtype == torch.bfloat16 else x).detach().contiguous().numpy() for x in tensors]
    batch_size, head_count = tensors[0].shape[:2]
    heads_per_thread = ceil(head_count / torch.get_num_threads())

    def run_heads(image_index: int, start: int) -> None:
        stop = min(start + heads_per_thread, head_count)
        kernel(start, stop, table.numpy(), *(array[image_index] for array in arrays))

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(lambda job: run_heads(*job), product(range(batch_size), range(0, head_count, heads_per_thread))))


class _CpuSamplingFunction(torch.autograd.Function):
    """`value` is (B, heads, S, 32), so that the tokens of one head are contiguous."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, table: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
        from .deformable_kernels import sample_forward  # Numba is slow to import, and a GPU never needs it.

        ctx.save_for_backward(value, table, locations, weights)
        output = value.new_empty(*weights.shape[:3], value.shape[3])
        _run_cpu_kernel(sample_forward, table, value, locations, weights, output)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor, Tensor]:
        from .deformable_kernels import sample_backward

        value, table, locations, weights = ctx.saved_tensors
        grads = weights.new_zeros(value.shape), locations.new_empty(locations.shape), weights.new_empty(weights.shape)
        _run_cpu_kernel(sample_backward, table, value, locations, weights, grad, *grads)
        return grads[0], None, *grads[1:]


def sample_with_torch(value: Tensor, levels: FeatureLevels, locations: Tensor, weights: Tensor) -> Tensor:
    """`sample_features` with one `grid_sample` call per level, on any device."""
    token_counts = [height * width for height, width in levels.shapes]
    maps = value.permute(0, 2, 3, 1).flatten(0, 1).split(token_counts, 2)
    grids = (2 * locations - 1).transpose(1, 2).flatten(0, 1).unbind(2)
    level_weights = weights.transpose(1, 2).flatten(0, 1)[:, None].unbind(3)
    total: Any = sum(
        (F.grid_sample(level.unflatten(2, shape), grid, align_corners=False) * weight).sum(3)
        for level, shape, grid, weight in zip(maps, levels.shapes, grids, level_weights, strict=True)
    )
    return total.unflatten(0, (len(value), -1)).permute(0, 3, 1, 2).flatten(2)


def sample_with_mmcv(value: Tensor, levels: FeatureLevels, locations: Tensor, weights: Tensor) -> Tensor:
    """`sample_features` with mmcv's compiled CUDA op."""
    sizes, start_indices = levels.table[:, 1:].contiguous(), levels.table[:, 0].contiguous()
    return MultiScaleDeformableAttnFunction.apply(value.float(), sizes, start_indices, locations, weights, len(value))


def sample_features(value: Tensor, levels: FeatureLevels, locations: Tensor, weights: Tensor) -> Tensor:
    """Returns weighted sums of bilinear samples, (B, Q, heads * D), accumulated in fp32.

    Args:
        value: (B, S, heads, D).
        levels: The layout of the S tokens.
        locations: (B, Q, heads, L, P, 2), as (x, y) fractions of each level.
        weights: (B, Q, heads, L, P).
    """
    if value.is_cpu and value.shape[3] == _KERNEL_HEAD_DIM:
        value = value.transpose(1, 2).contiguous()
        return _CpuSamplingFunction.apply(value, levels.table, locations, weights).flatten(2)
    if value.is_cuda and (kernel := get_gpu_kernel(value.device, value.shape[3])):
        return kernel(value, levels, locations, weights)
    # The samples are too large to keep for the backward pass.
    return run_checkpointed(sample_with_torch, value.float(), levels, locations, weights)


@cache
def get_gpu_kernel(device: torch.device, head_dim: int) -> Callable[..., Tensor] | None:
    """Returns the fastest implementation of `sample_features` that runs on `device`, or None for `grid_sample`."""
    fallback = sample_with_mmcv if has_mmcv_cuda_op() else None
    if head_dim != _KERNEL_HEAD_DIM:
        return fallback
    try:  # Triton needs Linux, a C compiler and a recent GPU. Only a launch tests all three.
        from .deformable_triton import sample_with_triton

        value, locations = torch.zeros(1, 1, 1, head_dim, device=device), torch.zeros(1, 1, 1, 1, 1, 2, device=device)
        sample_with_triton(value, FeatureLevels.from_shapes(((1, 1),), device), locations, locations[..., 0])
    except Exception as error:
        if fallback is None:
            warnings.warn(f'Deformable attention is slower, as Triton cannot run on {device}: {error}', stacklevel=1)
        return fallback
    return sample_with_triton


@cache
def has_mmcv_cuda_op() -> bool:
    from mmcv.ops import get_compiling_cuda_version

    return has_compiled_ops() and get_compiling_cuda_version() != 'not available'


class FastDeformableAttention(MultiScaleDeformableAttention):
    """mmcv's batch-first layer without dropout and without host synchronization."""

    def forward(
        self,
        query: Tensor,
        value: Tensor,
        query_pos: Tensor,
        key_padding_mask: Tensor | None,
        reference_points: Tensor,
        spatial_shapes: FeatureLevels,
        **unused: object,
    ) -> Tensor:
        """Takes mmcv's arguments, except that `spatial_shapes` also replaces `level_start_index`."""
        positioned_query = (query + query_pos).to(self.sampling_offsets.compute_dtype)
        value = self.value_proj(value)
        if key_padding_mask is not None:
            value = value.masked_fill(key_padding_mask[..., None], 0.0)
        if reference_points.shape[-1] == 2:
            offset_scale = spatial_shapes.cell_sizes
        else:
            offset_scale = reference_points[..., 2:] * (0.5 / self.num_points)
        origin, offset_scale = (
            x.repeat(1, 1, 1, self.num_points).flatten(2)[:, :, None] for x in (reference_points[..., :2], offset_scale)
        )
        offsets = self.sampling_offsets(positioned_query).float().unflatten(2, (self.num_heads, -1))
        weights = self.attention_weights(positioned_query).unflatten(2, (self.num_heads, -1)).softmax(3, torch.float32)
        sampled = sample_features(
            value.unflatten(2, (self.num_heads, -1)),
            spatial_shapes,
            torch.addcmul(origin, offsets, offset_scale).unflatten(3, (self.num_levels, self.num_points, 2)),
            weights.unflatten(3, (self.num_levels, self.num_points)),
        )
        return query + self.output_proj(sampled)
