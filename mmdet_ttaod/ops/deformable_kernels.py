"""Numba kernels for deformable attention on a CPU. They need no C++ compiler and serve every image size.

Each call handles one image and the heads in [start, stop). `value` is (heads, S, 32), `levels` is
`FeatureLevels.table`, `locations` is (Q, heads, L, P, 2) in [0, 1] as (x, y), and `weights` is (Q, heads, L, P).
Every array is C-contiguous. The corners of a block of queries are computed first, in a loop that LLVM vectorizes.
They are then read one head at a time, so that adjacent queries hit the cache.
"""

from typing import Any

import numpy as np
from numba import float32, int32, njit
from numpy import ndarray

from .row_vectors import add_scaled, dot, load, prefetch, store, zeros

# No other fastmath flag: the bounds checks must still reject NaN.
_kernel = njit(nogil=True, cache=True, fastmath={'contract'}, error_model='numpy')
_inline = njit(inline='always')
_BLOCK_SIZE = 64


@_inline
def _interpolate_axis(location: Any, size: Any) -> Any:
    """The two pixels around a location on one axis, their weights, and those weights' derivatives."""
    zero, one = float32(0), float32(1)
    position = location * size - float32(0.5)
    position = position if (position > -one) & (position < size) else float32(-2)  # Both neighbors of -2 lie outside.
    low = np.floor(position)
    high, fraction = low + one, position - low
    has_low, has_high = one if low >= zero else zero, one if (high >= zero) & (high < size) else zero
    return (
        (int32(low * has_low), int32(high * has_high)),
        ((one - fraction) * has_low, fraction * has_high),
        (-has_low * size, has_high * size),
    )


@_inline
def _get_point_layout(start: int, stop: int, levels: ndarray, tokens: int, points: int) -> Any:
    """For each of a query's points: the first row of `value` in its map, and that map's height and width."""
    index = np.arange(start * points, stop * points)
    level = levels[index % points * len(levels) // points]
    start_row = index // points * tokens + level[:, 0]
    return start_row.astype(int32), level[:, 1].astype(float32), level[:, 2].astype(float32)


@_inline
def _prefetch_operands(output_row: int, points: int, locations: ndarray, weights: ndarray, rows: ndarray) -> None:
    """Prefetches the operands of one head of one query, whose stride is too long for the hardware prefetcher."""
    prefetch(weights, output_row * points)
    for half in range(2):
        prefetch(locations, (2 * output_row + half) * points)
        prefetch(rows, 32 * output_row + 16 * half)


@_kernel
def _compute_corners(layout: Any, locations: ndarray, weights: ndarray, rows: ndarray, corner_weights: ndarray) -> None:
    """Writes the four rows of `value` around each point, and their weights. All arrays are flat."""
    start_row, height, width = layout
    for point in range(len(start_row)):
        (x0, x1), (left, right), _ = _interpolate_axis(locations[2 * point], width[point])
        (y0, y1), (top, bottom), _ = _interpolate_axis(locations[2 * point + 1], height[point])
        upper, lower = start_row[point] + y0 * int32(width[point]), start_row[point] + y1 * int32(width[point])
        top, bottom = top * weights[point], bottom * weights[point]
        rows[4 * point], corner_weights[4 * point] = upper + x0, top * left
        rows[4 * point + 1], corner_weights[4 * point + 1] = upper + x1, top * right
        rows[4 * point + 2], corner_weights[4 * point + 2] = lower + x0, bottom * left
        rows[4 * point + 3], corner_weights[4 * point + 3] = lower + x1, bottom * right


@_kernel
def sample_forward(
    start: int, stop: int, levels: ndarray, value: ndarray, locations: ndarray, weights: ndarray, out: ndarray
) -> None:
    """Writes the weighted sums of bilinear samples to `out`, (Q, heads, 32)."""
    (queries, heads), points = weights.shape[:2], weights[0, 0].size
    layout, flat_locations, flat_weights = (
        _get_point_layout(start, stop, levels, value.shape[1], points),
        locations.ravel(),
        weights.ravel(),
    )
    rows, corner_weights = (
        np.empty((_BLOCK_SIZE, 4 * len(layout[0])), int32),
        np.empty((_BLOCK_SIZE, 4 * len(layout[0])), float32),
    )
    for block in range(0, queries, _BLOCK_SIZE):
        block_indices = range(min(_BLOCK_SIZE, queries - block))
        for index in block_indices:
            offset = ((block + index) * heads + start) * points
            _compute_corners(
                layout, flat_locations[2 * offset :], flat_weights[offset:], rows[index], corner_weights[index]
            )
        for head in range(stop - start):
            for index in block_indices:
                output_row, total = (block + index) * heads + start + head, zeros()
                _prefetch_operands(output_row + _BLOCK_SIZE * heads, points, locations, weights, out)
                for point in range(head * points, (head + 1) * points):
                    partial_sum = zeros()  # a separate accumulator shortens the dependency chain
                    for corner in range(4):
                        slot = np.uintp(4 * point + corner)
                        partial_sum = add_scaled(
                            partial_sum, corner_weights[index, slot], load(value, rows[index, slot])
                        )
                    total = add_scaled(total, 1, partial_sum)
                store(out, output_row, total)


@_kernel
def _compute_point_gradients(
    layout: Any, locations: ndarray, weights: ndarray, products: ndarray, grad_locations: ndarray, grad_weights: ndarray
) -> None:
    """Writes the gradients of points from those of their corners. All arrays are flat."""
    _, height, width = layout
    for point in range(len(width)):
        _, (left, right), (d_left, d_right) = _interpolate_axis(locations[2 * point], width[point])
        _, (top, bottom), (d_top, d_bottom) = _interpolate_axis(locations[2 * point + 1], height[point])
        a, b, c, d = products[4 * point], products[4 * point + 1], products[4 * point + 2], products[4 * point + 3]
        upper, lower, weight = left * a + right * b, left * c + right * d, weights[point]
        grad_weights[point] = top * upper + bottom * lower
        grad_locations[2 * point] = weight * (d_left * (top * a + bottom * c) + d_right * (top * b + bottom * d))
        grad_locations[2 * point + 1] = weight * (d_top * upper + d_bottom * lower)


@_kernel
def sample_backward(
    start: int,
    stop: int,
    levels: ndarray,
    value: ndarray,
    locations: ndarray,
    weights: ndarray,
    grad: ndarray,
    grad_value: ndarray,
    grad_locations: ndarray,
    grad_weights: ndarray,
) -> None:
    """From `grad`, (Q, heads, 32), adds to `grad_value` and writes these heads' slice of the other two."""
    (queries, heads), points = weights.shape[:2], weights[0, 0].size
    layout, flat_locations, flat_weights = (
        _get_point_layout(start, stop, levels, value.shape[1], points),
        locations.ravel(),
        weights.ravel(),
    )
    rows, corner_weights = (
        np.empty((_BLOCK_SIZE, 4 * len(layout[0])), int32),
        np.empty((_BLOCK_SIZE, 4 * len(layout[0])), float32),
    )
    products, d_locations, d_weights = np.empty_like(corner_weights), grad_locations.ravel(), grad_weights.ravel()
    for block in range(0, queries, _BLOCK_SIZE):
        block_indices = range(min(_BLOCK_SIZE, queries - block))
        for index in block_indices:
            offset = ((block + index) * heads + start) * points
            _compute_corners(
                layout, flat_locations[2 * offset :], flat_weights[offset:], rows[index], corner_weights[index]
            )
        for head in range(stop - start):
            for index in block_indices:
                output_row = (block + index) * heads + start + head
                _prefetch_operands(output_row + _BLOCK_SIZE * heads, points, locations, weights, grad)
                _prefetch_operands(output_row, points, grad_locations, grad_weights, grad)
                output_grad = load(grad, output_row)
                for corner in range(4 * points):
                    slot = np.uintp(4 * points * head + corner)
                    row = rows[index, slot]
                    products[index, slot] = dot(output_grad, load(value, row))
                    store(grad_value, row, add_scaled(load(grad_value, row), corner_weights[index, slot], output_grad))
        for index in block_indices:
            offset = ((block + index) * heads + start) * points
            _compute_point_gradients(
                layout,
                flat_locations[2 * offset :],
                flat_weights[offset:],
                products[index],
                d_locations[2 * offset :],
                d_weights[offset:],
            )
