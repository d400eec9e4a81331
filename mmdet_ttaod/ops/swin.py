"""Swin's forward pass with fused window attention and deep visual prompts."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .attention import append_prefix, attend
from .constants import constant
from .recompute import Runner, run_directly


class _WindowIndices(NamedTuple):
    """Padding, shifting and partitioning as one gather. Windows that need a mask come last."""

    gather: Tensor  # (windows * n,) the token of each slot; height * width denotes padding
    scatter: Tensor  # (height * width,) the slot of each token
    mask: Tensor  # (masked windows, 1, n, n)


@constant
def _build_window_indices(height: int, width: int, size: int, shift: int, device: torch.device) -> _WindowIndices:
    def partition_windows(grid: Tensor) -> Tensor:
        return grid.unfold(0, size, size).unfold(1, size, size).reshape(-1, size * size)

    token_count = height * width
    tokens = F.pad(
        torch.arange(token_count).view(height, width), (0, -width % size, 0, -height % size), value=token_count
    )
    # Tokens that the cyclic shift wraps around an edge must not attend to their new neighbors.
    wrapped_rows, wrapped_columns = (torch.arange(side) >= side - shift for side in tokens.shape)
    regions = partition_windows(2 * wrapped_rows[:, None] + wrapped_columns)
    masked = regions.any(1)
    slots = partition_windows(tokens.roll((-shift, -shift), (0, 1)))
    gather = torch.cat([slots[~masked], slots[masked]]).flatten()
    mask = -100.0 * (regions[masked][:, None, :, None] != regions[masked][:, None, None, :])
    scatter = gather.new_empty(token_count + 1).scatter_(0, gather, torch.arange(len(gather)))[:token_count]
    return _WindowIndices(*(table.to(device, non_blocking=True) for table in (gather, scatter, mask)))


def _compute_window_attention(attention: Any, x: Tensor, shape: tuple[int, int], prefix: Tensor | None) -> Tensor:
    """Shifted-window attention on (B, H * W, C) tokens. The (m, C) `prefix` adds unbiased keys to every window."""
    layer, n = attention.w_msa, attention.window_size**2
    batch, _, width = x.shape
    windows = _build_window_indices(*shape, attention.window_size, attention.shift_size, x.device)
    slots = F.pad(x.to(layer.qkv.compute_dtype), (0, 0, 0, 1)).index_select(1, windows.gather)
    slots = slots.view(batch, -1, n, width).transpose(0, 1).reshape(-1, n, width)
    query, key, value = layer.qkv(slots).chunk(3, -1)
    bias = layer.relative_position_bias_table[layer.relative_position_index].permute(2, 0, 1)[None]
    biases = [bias, (bias + windows.mask).repeat_interleave(batch, 0)] if len(windows.mask) else [bias]
    if prefix is not None:
        _, prefix_key, prefix_value = layer.qkv(prefix).chunk(3, -1)
        key, value = append_prefix(key, prefix_key), append_prefix(value, prefix_value)
        query = query.contiguous() if query.requires_grad else query  # or backward would keep all of qkv
        biases = [F.pad(bias, (0, len(prefix))) for bias in biases]
    biases = [bias.to(query.dtype).contiguous() for bias in biases]
    if len(biases) == 1:
        outputs = attend(query, key, value, layer.num_heads, biases[0])
    else:
        sizes = [len(slots) - len(biases[1]), len(biases[1])]
        groups = zip(query.split(sizes), key.split(sizes), value.split(sizes), biases, strict=True)
        outputs = torch.cat([attend(q, k, v, layer.num_heads, bias) for q, k, v, bias in groups if len(q)])
    outputs = outputs.reshape(-1, batch, n, width).transpose(0, 1).reshape(batch, -1, width)
    return attention.drop(layer.proj(outputs.index_select(1, windows.scatter)))


def run_swin_block(block: Any, x: Tensor, shape: tuple[int, int], prompt: Tensor | None) -> Tensor:
    """Runs one of mmdet's Swin blocks on (B, H * W, C) tokens with `shape` (H, W), and (m, C) prompt tokens."""
    x = x + _compute_window_attention(
        block.attn, block.norm1(x), shape, None if prompt is None else block.norm1(prompt)
    )
    return block.ffn(block.norm2(x), identity=x)


def _merge_patches(merging: Any, x: Tensor, shape: tuple[int, int]) -> tuple[Tensor, tuple[int, int]]:
    height, width = shape
    grid = F.pad(x.unflatten(1, shape), (0, 0, 0, width % 2, 0, height % 2))
    cells = F.pixel_unshuffle(grid.permute(0, 3, 1, 2), 2).permute(0, 2, 3, 1)
    return merging.reduction(merging.norm(cells.flatten(1, 2))), (cells.shape[1], cells.shape[2])


def compute_swin_features(
    swin: Any,
    pixels: Tensor,
    prompts: Sequence[Tensor] | None = None,
    run: Runner = run_directly,
    token_means: list[Tensor] | None = None,
) -> list[Tensor]:
    """Returns the (B, C, H, W) feature maps of mmdet's `SwinTransformer`.

    Args:
        swin: The backbone.
        pixels: (B, 3, H, W), normalized.
        prompts: (m, C) prompt tokens for each block.
        run: Runs one block, with or without activation checkpointing.
        token_means: Receives the mean input token of each block.
    """
    x, shape = swin.patch_embed(pixels)
    prompt_iterator = iter(prompts or ())
    maps = []
    for index, stage in enumerate(swin.stages):
        for block in stage.blocks:
            if token_means is not None:
                token_means.append(x.float().mean((0, 1)))
            x = run(run_swin_block, block, x, tuple(shape), next(prompt_iterator, None))
        if index in swin.out_indices:
            maps.append(getattr(swin, f'norm{index}')(x).unflatten(1, shape).permute(0, 3, 1, 2))
        if stage.downsample is not None:
            x, shape = _merge_patches(stage.downsample, x, shape)
    return maps
