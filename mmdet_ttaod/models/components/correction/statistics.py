"""Cheap statistics that measure how an image differs from an ordinary photograph."""

from typing import NamedTuple

import cv2
import numpy as np

from .deblurring import BlurFit, estimate_blur
from .denoising import estimate_noise_map, is_extreme

_CENTER_SIDE = 512


class ImageStatistics(NamedTuple):
    """In gray levels, except the ratios."""

    noise: float  # a robust estimate of the standard deviation of pixel noise
    speckle_fraction: (
        float  # the fraction of values that are black or white and stand out, less twice that of other outliers
    )
    spread: float  # between the 1st and 99th percentile, in the channel that has most
    brightness: float  # the median
    black_level: float  # how light the darkest parts are
    detail: float  # local contrast at a scale of several pixels
    blockiness: float  # how unevenly edges fall on the columns of a short period
    column_repeats: float  # how many columns there are for each that differs from the one before
    blur: BlurFit | None  # if a blur explains the spectrum well

    def detect_symptoms(self) -> frozenset[str]:
        speckled, flat = self.speckle_fraction > 0.004, self.spread < 90
        pixelated = self.blockiness > 0.3 and 1.4 < self.column_repeats < 16
        blocky = self.blockiness > 0.11 and self.noise < 1 and not (pixelated or flat)
        noisy = self.noise > 10 and not speckled
        # Compression softens an image too, but only by a pixel or so.
        blur = None if pixelated or flat or (blocky and self.blur and self.blur.blur.size < 3) else self.blur
        hazy = self.detail < 6 and self.black_level > 10 and not (flat or blur)
        present = {
            'speckled': speckled,
            'noisy': noisy,
            'blocky': blocky,
            'pixelated': pixelated,
            'blurred': blur,
            'soft': blur and blur.blur.shape == 'gaussian' and blur.blur.size < 2,
            'flat': flat,
            'hazy': hazy,
            'washed out': self.black_level > 50 and not (flat or hazy),
            'dark': self.brightness < 25 and not flat,
        }
        return frozenset(name for name, is_present in present.items() if is_present)


def compute_image_statistics(image: np.ndarray) -> ImageStatistics:
    """For an (H, W, 3) uint8 RGB image."""
    coarse = image[:: max(image.shape[0] // 128, 1), :: max(image.shape[1] // 128, 1)].reshape(-1, 3)
    low, middle, high = np.percentile(coarse, [1, 50, 99], axis=0)
    top, left = (max(side - _CENTER_SIDE, 0) // 2 for side in image.shape[:2])
    center = image[top : top + _CENTER_SIDE, left : left + _CENTER_SIDE]
    green, gray = center[..., 1].copy(), cv2.cvtColor(center.astype(np.float32), cv2.COLOR_RGB2GRAY)
    outliers, extreme = cv2.absdiff(green, cv2.medianBlur(green, 3)) > 60, is_extreme(green)
    fine, medium, broad = (cv2.GaussianBlur(gray, (0, 0), sigma) for sigma in (0.8, 2, 6))
    detail = float((medium - broad).std())
    soft = (gray - fine).std() < 0.42 * detail
    blur = estimate_blur(cv2.cvtColor(image.astype(np.float32), cv2.COLOR_RGB2GRAY)) if soft else None
    edges = np.abs(np.diff(gray, axis=1)).mean(0)
    return ImageStatistics(
        noise=float(np.median(estimate_noise_map(green)[::2, ::2])),
        speckle_fraction=float((outliers & extreme).mean() - 2 * (outliers & ~extreme).mean()),
        spread=float((high - low).max()),
        brightness=float(middle.mean()),
        black_level=float(np.percentile(coarse.min(1), 2)),
        detail=detail,
        blockiness=_compute_periodicity(edges),
        column_repeats=len(edges) / max(int((edges > 0.1 * edges.sum() / max(len(edges), 1)).sum()), 1),
        blur=blur if blur and blur.explained_fraction > 0.6 else None,
    )


def _compute_periodicity(edges: np.ndarray) -> float:
    """The strongest period of 2 to 16 pixels in the columns' edge strength, relative to its mean."""
    if len(edges) < 32:
        return 0.0
    spectrum = np.abs(np.fft.rfft(edges - edges.mean(), 4 * len(edges)))
    return float(spectrum[len(edges) // 4 :].max() / (edges.sum() + 1e-3))
