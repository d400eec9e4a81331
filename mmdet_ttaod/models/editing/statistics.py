"""The second moments of a layer's inputs, its keys K."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from math import isqrt

import numpy as np
import torch
from torch import Tensor

from ..detectors.open_vocabulary import OpenVocabularyDetector

_BLOCK_SIZE = 384


@lru_cache(maxsize=8)
def _get_lower_triangle_mask(width: int) -> np.ndarray:
    return np.tri(width, dtype=bool)


def pack_lower_triangle(symmetric: Tensor) -> Tensor:
    """The (n (n + 1) / 2,) lower triangle of an (n, n) matrix, row by row."""
    return torch.from_numpy(symmetric.numpy()[_get_lower_triangle_mask(len(symmetric))])


def to_gram_matrix(stored: Tensor) -> Tensor:
    """KᵀK in float64, from K itself (2-D) or from the packed triangle (1-D)."""
    if stored.dim() == 2:
        return stored.double().T @ stored.double()
    width = isqrt(2 * len(stored))
    matrix = torch.empty(width, width, dtype=torch.float64)
    rows, values = matrix.numpy(), stored.numpy()
    for row in range(width):
        first = row * (row + 1) // 2
        rows[row, : row + 1] = values[first : first + row + 1]
    for start in range(0, width, _BLOCK_SIZE):  # Mirror one block of rows at a time, which fits in the CPU cache.
        block = slice(start, start + _BLOCK_SIZE)
        matrix[block, block] = matrix[block, block].tril() + matrix[block, block].tril(-1).T
        matrix[:start, block] = matrix[block, :start].T
    return matrix


class _GramAccumulator:
    """Accumulates KᵀK. It keeps K itself while that is smaller than half of KᵀK, as for a short text."""

    def __init__(self) -> None:
        self.keys: list[Tensor] = []
        self.total: Tensor | None = None

    def add(self, keys: Tensor) -> None:
        self.keys.append(keys)
        if self.total is not None or 2 * sum(map(len, self.keys)) > keys.shape[1]:
            pending, self.keys = torch.cat(self.keys), []
            if self.total is None:
                self.total = pending.new_zeros(keys.shape[1], keys.shape[1], dtype=torch.float64)
            for start in range(0, len(self.total), _BLOCK_SIZE):  # Only the lower triangle is kept.
                end = start + _BLOCK_SIZE
                self.total[start:end, :end] += pending[:, start:end].T @ pending[:, :end]

    def to_stored(self, repeats: float) -> Tensor:
        """The input of `to_gram_matrix`, in float32, with every key counted `repeats` times."""
        if self.total is None:
            return (torch.cat(self.keys) * repeats**0.5).cpu()
        return pack_lower_triangle((self.total * repeats).float().cpu())


def gather_statistics(
    detector: OpenVocabularyDetector,
    views: Iterable[Tensor],
    image_count: int,
    layers: Iterable[str],
    view_count: int | None = None,
) -> Mapping[str, Tensor]:
    """The key statistics of each layer's weight, in the form that `to_gram_matrix` takes.

    Args:
        detector: An editable detector whose classes are set.
        views: (3, H, W) uint8 RGB inputs. Memory does not grow with their number.
        image_count: The statistics are scaled to this many images, with one text for each.
        layers: The names of linear layers.
        view_count: The number of `views`, if it is not `image_count`.
    """
    accumulators = {layer: _GramAccumulator() for layer in layers}
    detector.observe_keys(views, accumulators, lambda layer, keys: accumulators[layer].add(keys))
    return {
        f'{layer}.weight': accumulators.pop(layer).to_stored(
            image_count if layer.startswith(detector.language_prefix) else image_count / (view_count or image_count)
        )
        for layer in list(accumulators)
    }
