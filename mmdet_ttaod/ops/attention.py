"""Attention, with an optional key/value prefix."""

from math import ceil

import torch
import torch.nn.functional as F
from mmcv.cnn.bricks.transformer import MultiheadAttention
from torch import Tensor

_SCORE_CHUNK_SIZE = 2**20  # attention scores per chunk, so that they fit in a CPU's caches
_SOFTMAX_LANES = 32  # Softmax takes twice as long if the row length is not a multiple of this.


def is_plain_attention_faster(device: torch.device, dtype: torch.dtype) -> bool:
    """On AMD's processors, PyTorch's fused bf16 kernel takes twice as long as unfused matrix products."""
    return device.type == 'cpu' and dtype == torch.bfloat16


def attend(query: Tensor, key: Tensor, value: Tensor, heads: int, mask: Tensor | None = None) -> Tensor:
    """Attention of (B, N, C) queries over (B, M, C) keys. `mask` broadcasts to (B, heads, N, M)."""
    query, key, value = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in (query, key, value))
    kernel = _attend_unfused if is_plain_attention_faster(query.device, query.dtype) else F.scaled_dot_product_attention
    return kernel(query, key, value, mask).transpose(1, 2).flatten(2)


def _attend_unfused(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    """Unfused attention over (B, heads, N, D) operands, in chunks of sequences or, if B is 1, of heads."""
    scale, (batch, heads, rows, _), axis = query.shape[3] ** -0.5, query.shape, int(len(query) == 1)
    if mask is None:
        operands = [query * scale, key, value]
    else:
        bias = query.new_zeros(mask.shape).masked_fill_(~mask, -torch.inf) if mask.dtype == torch.bool else mask
        padding = -key.shape[2] % _SOFTMAX_LANES
        operands = [query * scale, *(F.pad(x, (0, 0, 0, padding)) for x in (key, value))]
        operands.append(F.pad(bias, (0, padding), value=-torch.inf).expand(batch, heads, rows, -1))
    chunk_size = ceil(_SCORE_CHUNK_SIZE / (rows * key.shape[2] * (1 if axis else heads)))
    outputs = []
    for q, k, v, *biases in zip(*(x.split(chunk_size, axis) for x in operands), strict=True):
        scores = q @ k.transpose(2, 3)
        outputs.append((scores.add_(*biases) if biases else scores).softmax(3) @ v)
    return torch.cat(outputs, axis)


def append_prefix(tokens: Tensor, prefix: Tensor) -> Tensor:
    """Appends the same (m, C) `prefix` to each sequence of (B, N, C) keys or values."""
    return torch.cat([tokens, prefix.expand(len(tokens), -1, -1)], 1)


class FusedAttention(MultiheadAttention):
    """mmcv's batch-first attention over an unpadded sequence, without materializing the attention map."""

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        query_pos: Tensor,
        key_pos: Tensor | None = None,
        attn_mask: Tensor | None = None,
        **unused: object,
    ) -> Tensor:
        inputs = (query + query_pos, key if key_pos is None else key + key_pos, value)
        q, k, v = map(F.linear, inputs, self.attn.in_proj_weight.chunk(3), self.attn.in_proj_bias.chunk(3))
        if attn_mask is not None:  # True masks a key. Every image and head has the same mask.
            attn_mask = ~attn_mask.view(-1, *attn_mask.shape[-2:])[:1, None]
        return query + self.attn.out_proj(attend(q, k, v, self.attn.num_heads, attn_mask))
