"""The restoration filter for each symptom. Each takes its strength from the image's statistics."""

from collections.abc import Callable, Collection
from typing import NamedTuple

import cv2
import numpy as np

from .deblurring import deconvolve_image
from .denoising import remove_noise, remove_speckles, shrink_dct_coefficients
from .statistics import ImageStatistics


class RestorationFilter(NamedTuple):
    name: str
    apply: Callable[[np.ndarray, ImageStatistics], np.ndarray]
    removes_noise: bool = False


def _blur_gaussian(image: np.ndarray, sigma: float) -> np.ndarray:
    return cv2.GaussianBlur(image, (0, 0), sigma)


def _limit_bandwidth(image: np.ndarray, sigma: float) -> np.ndarray:
    """Drops what is finer than `sigma`, and restores the contrast of the rest."""
    smooth = _blur_gaussian(image, sigma)
    return cv2.addWeighted(smooth, 2.2, _blur_gaussian(smooth, 1.25 * sigma), -1.2, 0)


def _stretch_contrast(image: np.ndarray) -> np.ndarray:
    """Stretches each channel about its mean by one common gain, which keeps the colors."""
    sample = image[::4, ::4].reshape(-1, 3)
    mean = sample.mean(0)
    low, high = np.percentile(sample - mean, [0.5, 99.5])
    gain = float(np.clip(235 / max(high - low, 1), 1, 30))
    center = mean + np.clip(0, -gain * low - mean.mean(), 255 - gain * high - mean.mean())
    table = ((np.arange(256)[:, None] - mean) * gain + center).round().clip(0, 255).astype(np.uint8)
    return cv2.LUT(image, table[None])


def _remove_haze(image: np.ndarray) -> np.ndarray:
    """Takes out most of the slowly varying light, and stretches what is left."""
    small = cv2.resize(image, (64, 64), interpolation=cv2.INTER_AREA).astype(np.float32).mean(2)
    light = cv2.resize(_blur_gaussian(small, 3), image.shape[1::-1])[..., None]
    return _stretch_contrast((image - 0.8 * (light - light.mean())).round().clip(0, 255).astype(np.uint8))


def _correct_gamma(image: np.ndarray) -> np.ndarray:
    """The gamma that moves the median half-way to mid-gray."""
    median = np.clip(np.median(image[::4, ::4]) / 255, 0.02, 0.95)
    gamma = np.log((median + 0.45) / 2) / np.log(median)
    return cv2.LUT(image, (255 * (np.arange(256) / 255) ** gamma).round().astype(np.uint8))


# In the order in which they are tried and applied.
FILTERS = {
    'speckled': RestorationFilter('despeckling', lambda image, _: remove_speckles(image), removes_noise=True),
    'noisy': RestorationFilter(
        'denoising', lambda image, statistics: remove_noise(image, statistics.noise), removes_noise=True
    ),
    'blocky': RestorationFilter(
        'deblocking', lambda image, statistics: shrink_dct_coefficients(image, min(95 * statistics.blockiness, 24))
    ),
    'pixelated': RestorationFilter(
        'resampling', lambda image, statistics: _limit_bandwidth(image, 0.48 * max(statistics.column_repeats, 1))
    ),
    'blurred': RestorationFilter(
        'deconvolution',
        lambda image, statistics: deconvolve_image(image, statistics.blur) if statistics.blur else image,
    ),
    'soft': RestorationFilter('band-limiting', lambda image, _: _limit_bandwidth(image, 2.8)),
    'flat': RestorationFilter('a contrast stretch', lambda image, _: _stretch_contrast(image)),
    'hazy': RestorationFilter('dehazing', lambda image, _: _remove_haze(image)),
    'washed out': RestorationFilter('a contrast stretch', lambda image, _: _stretch_contrast(image)),
    'dark': RestorationFilter('a gamma curve', lambda image, _: _correct_gamma(image)),
}


def apply_filters(image: np.ndarray, statistics: ImageStatistics, symptoms: Collection[str]) -> np.ndarray:
    """Applies the filters for `symptoms` to an (H, W, 3) uint8 RGB image."""
    for symptom, restoration_filter in FILTERS.items():
        if symptom in symptoms:
            image = restoration_filter.apply(image, statistics)
    return image
