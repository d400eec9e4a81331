"""The geometry of Grounding DINO's image tokens. The values equal mmdet's, computed for all levels at once."""

from math import pi
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ops.constants import constant
from ...ops.deformable import FeatureLevels, Shapes


class TokenGrid(NamedTuple):
    """The geometry of B images with S tokens on L levels. Points are (x, y) fractions unless stated otherwise."""

    level_indices: Tensor  # (S,)
    valid_ratios: Tensor  # (B, L, 2), the fraction of each level that is not padding
    positions: Tensor  # (B, S, 2), the input of the position embedding, as (y, x)
    reference_points: Tensor  # (B, S, L, 2), each token's center on each padded level
    anchors: Tensor  # (B, S, 4), the logits of a proposal's initial (cx, cy, w, h)
    invalid_proposal_mask: Tensor  # (B, S, 1), true for tokens without an anchor
    padding_mask: Tensor | None  # (B, S), or None if no image is padded


@constant
def build_token_grid(
    shapes: Shapes,
    image_sizes: Shapes,
    batch_shape: tuple[int, int],
    offset: float,
    eps: float,
    device: torch.device,
) -> tuple[FeatureLevels, TokenGrid]:
    """Returns the layout and the geometry of a batch's tokens.

    Args:
        shapes: The (height, width) of each feature map.
        image_sizes: The (height, width) of each image in pixels, before padding.
        batch_shape: The (height, width) of the padded batch in pixels.
        offset, eps: Those of mmdet's `SinePositionalEncoding`.
        device: The device of the result.
    """

    def count_valid_cells(axis: int) -> Tensor:
        is_valid = (torch.arange(batch_shape[axis]) < torch.tensor(image_sizes)[:, axis, None]).float()
        return torch.stack([F.interpolate(is_valid[None], shape[axis])[0].sum(1) for shape in shapes], 1)

    levels = FeatureLevels.from_shapes(shapes, device)
    indices = torch.arange(sum(height * width for height, width in shapes), device=device)
    level_indices = (indices[:, None] >= levels.table[1:, 0]).sum(1)
    starts, _, widths = levels.table[level_indices].unbind(1)
    cells = torch.stack([(indices - starts) % widths, (indices - starts) // widths], 1)

    extents = torch.stack([count_valid_cells(1), count_valid_cells(0)], 2)
    valid_ratios = (extents / torch.tensor(shapes).flip(1)).to(device, non_blocking=True)
    extents = extents.to(device, non_blocking=True)[:, level_indices]
    centers = (cells + 0.5) / extents
    boxes = torch.cat([centers, (0.05 * 2.0 ** level_indices[:, None]).expand_as(centers)], 2)
    invalid_proposal_mask = ((boxes <= 0.01) | (boxes >= 0.99)).any(2, keepdim=True)
    return levels, TokenGrid(
        level_indices,
        valid_ratios,
        ((cells + 1 + offset) / (extents + eps)).flip(2),
        centers[:, :, None] * valid_ratios[:, None],
        boxes.logit().masked_fill(invalid_proposal_mask, torch.inf),
        invalid_proposal_mask,
        (centers > 1).any(2) if set(image_sizes) != {batch_shape} else None,
    )


def compute_sine_embedding(points: Tensor, width: int, temperature: float = 10_000) -> Tensor:
    """Maps (..., n) coordinates to (..., n * width) alternating sines and cosines."""
    angles = points[..., None] * _get_frequencies(width, temperature, points.device)
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(-3)


@constant
def _get_frequencies(width: int, temperature: float, device: torch.device) -> Tensor:
    return 2 * pi / temperature ** (torch.arange(0, width, 2, device=device) / width)
