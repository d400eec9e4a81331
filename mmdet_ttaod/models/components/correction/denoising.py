"""Removes noise, stuck pixels and compression artefacts."""

import cv2
import numpy as np
from scipy import fft

_BLOCK_SIZE, _SHIFT_COUNT = 16, 8
_HEAVY_NOISE = 36  # From this standard deviation on, nothing is left of the finest octave.
_COLOR_AXES = fft.dct(np.eye(3, dtype=np.float32), norm='ortho', axis=0)  # brightness, and two color differences
_THRESHOLDS = np.array([2.5, 3.4, 3.4], np.float32)  # for those, in standard deviations of the noise


def estimate_noise_map(image: np.ndarray) -> np.ndarray:
    """Cancels planes and straight edges. White noise leaves values whose median is its standard deviation."""
    second = np.array([1, -2, 1], np.float32)
    return np.abs(cv2.sepFilter2D(image, cv2.CV_32F, second, second)) / (6 * 0.6745)


def is_extreme(image: np.ndarray) -> np.ndarray:
    return (image < 3) | (image > 252)


def remove_speckles(image: np.ndarray) -> np.ndarray:
    """Fills in the black and white values that stand out, from their neighbors."""
    is_valid = ~(is_extreme(image) & (cv2.absdiff(image, cv2.medianBlur(image, 5)) > 10))
    total, weight = (
        cv2.GaussianBlur(values.astype(np.float32), (7, 7), 0.7) for values in (image * is_valid, is_valid)
    )
    return np.where(is_valid, image, (total / (weight + 1e-12)).round().astype(np.uint8))


def remove_noise(image: np.ndarray, noise: float) -> np.ndarray:
    """`noise` is the typical standard deviation. It is estimated again locally, as it often follows the light."""
    local = (
        cv2.blur(estimate_noise_map(image).mean(2), (15, 15)) * 0.845
    )  # from the mean to the median of a half-normal
    local = local.clip(0, 1.5 * noise)
    if noise < _HEAVY_NOISE:
        return shrink_dct_coefficients(image, local)
    half = ((image.shape[1] + 1) // 2, (image.shape[0] + 1) // 2)
    small, local = (cv2.resize(values, half, interpolation=cv2.INTER_AREA) for values in (image, local))
    return cv2.resize(shrink_dct_coefficients(small, local / 2), image.shape[1::-1], interpolation=cv2.INTER_CUBIC)


def shrink_dct_coefficients(image: np.ndarray, noise: np.ndarray | float) -> np.ndarray:
    """Suppresses each block's small cosine coefficients, and averages over several grids of blocks.

    `noise` is a standard deviation, for the image or for each pixel.
    """
    (height, width), block = image.shape[:2], _BLOCK_SIZE
    rows, columns = (side + -side % block + block for side in (height, width))
    margins = (block, rows - height, block, columns - width, cv2.BORDER_REFLECT)
    planes = np.tensordot(_COLOR_AXES, cv2.copyMakeBorder(image, *margins), (1, 2))
    levels = cv2.copyMakeBorder(np.full((height, width), noise, np.float32), *margins)
    basis, total = fft.dct(np.eye(block, dtype=np.float32), norm='ortho', axis=0), np.zeros_like(planes)

    def transform_blocks(values: np.ndarray, matrix: np.ndarray) -> np.ndarray:
        along_columns = matrix @ values.reshape(-1, block, columns)
        return (along_columns.reshape(-1, block) @ matrix.T).reshape(3, rows // block, block, -1, block)

    for shift in range(_SHIFT_COUNT):
        top, left = (step * shift % _SHIFT_COUNT * block // _SHIFT_COUNT for step in (1, 3))
        grid = (..., slice(top, top + rows), slice(left, left + columns))
        centers = levels[grid][block // 2 :: block, block // 2 :: block]
        cutoff = np.square(np.square(_THRESHOLDS[:, None, None] * centers + 1e-2))[:, :, None, :, None]
        coefficients = transform_blocks(planes[grid], basis)
        energy = np.square(np.square(coefficients))
        attenuation = energy / (energy + cutoff)
        attenuation[:, :, 0, :, 0] = 1
        total[grid] += transform_blocks(coefficients * attenuation, basis.T).reshape(3, rows, columns)
    inside = total[:, block : block + height, block : block + width]
    return np.tensordot(inside, _COLOR_AXES / _SHIFT_COUNT, (0, 0)).round().clip(0, 255).astype(np.uint8)
