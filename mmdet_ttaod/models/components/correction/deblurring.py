"""Blind deconvolution: picks the blur that best explains an image's spectrum, and inverts it."""

from functools import cache
from typing import NamedTuple

import cv2
import numpy as np
from scipy import fft, special

_TILE_SIZE, _FREQUENCY_COUNT = 128, 1500
_COARSE_FREQUENCY_COUNT, _SHORTLIST_SIZE = 250, 48  # Every blur is fitted on a few frequencies, and the best on all.
_SPECTRAL_SLOPE = 2.4  # The power of a photograph falls about as frequency to this power.
_MIN_NOISE_POWER = 1 / 36  # the power that rounding three channels leaves in their mean
WIENER_NOISE_FACTOR = (
    10  # The inverse takes the noise as this many times what it is, as the blur is only roughly known.
)
_MARGIN = 32


class Blur(NamedTuple):
    shape: str  # gaussian, disc (out of focus), line (steady motion) or trail (motion that dies away)
    size: float  # in pixels
    angle: float = 0.0

    def compute_response(self, fy: np.ndarray, fx: np.ndarray) -> np.ndarray:
        """The kernel's transform at frequencies in cycles per pixel."""
        if self.shape in ('gaussian', 'disc'):
            phase = 2 * np.pi * self.size * np.hypot(fy, fx) + 1e-6
            return np.exp(-(phase**2) / 2) if self.shape == 'gaussian' else 2 * special.j1(phase) / phase
        cycles = self.size * (fy * float(np.sin(self.angle)) + fx * float(np.cos(self.angle)))
        return np.sinc(cycles) if self.shape == 'line' else 1 / (1 + 2j * np.pi * cycles)


class BlurFit(NamedTuple):
    blur: Blur
    signal: float  # the sharp image's power at one cycle per pixel, over the noise's
    artifacts: float  # likewise, the power of compression artifacts
    explained_fraction: float  # the fraction of the residual of "no blur" that the blur explains


@cache
def _build_blur_candidates() -> tuple[list[Blur], np.ndarray, np.ndarray, np.ndarray]:
    """The blurs, the frequencies at which they are compared, their radii, and each blur's power there."""
    angles = np.arange(36) * np.pi / 36
    blurs = [
        *(Blur('gaussian', size) for size in (0, *np.geomspace(0.5, 12, 40).tolist())),
        *(Blur('disc', size) for size in np.arange(2, 16, 0.125).tolist()),
        *(Blur('line', size, angle) for size in np.geomspace(6, 40, 14).tolist() for angle in angles.tolist()),
        *(Blur('trail', size, angle) for size in (2, 4, 6, 9, 12, 16) for angle in angles.tolist()),
    ]
    fy, fx = (f.ravel() for f in np.meshgrid(fft.fftfreq(_TILE_SIZE), fft.rfftfreq(_TILE_SIZE), indexing='ij'))
    radius = np.hypot(fy, fx)
    usable = np.flatnonzero((radius > 2 / _TILE_SIZE) & (radius < 0.3))
    # A fixed sample that favors low frequencies, where a blur leaves most signal.
    chosen = usable[np.argsort(np.random.default_rng(0).random(len(usable)) * radius[usable])[:_FREQUENCY_COUNT]]
    # The window spreads each frequency over its neighbors, which fills in a blur's zeros.
    offsets = np.array([(0, 0.8), (0.8, 0), (0, -0.8), (-0.8, 0)]).T[..., None] / _TILE_SIZE
    nearby = fy[chosen] + offsets[0], fx[chosen] + offsets[1]
    power = np.stack([(np.abs(blur.compute_response(*nearby)) ** 2).mean(0) for blur in blurs])
    return blurs, chosen, radius[chosen], (power / radius[chosen] ** _SPECTRAL_SLOPE).astype(np.float32)


def estimate_blur(gray: np.ndarray) -> BlurFit | None:
    """None for an image too small to tell."""
    if min(gray.shape) < _TILE_SIZE:
        return None
    blurs, chosen, radius, expected = _build_blur_candidates()
    tiles = np.lib.stride_tricks.sliding_window_view(gray, (_TILE_SIZE, _TILE_SIZE))[
        :: _TILE_SIZE // 2, :: _TILE_SIZE // 2
    ]
    tiles = tiles[:: len(tiles) // 10 + 1, :: tiles.shape[1] // 10 + 1].reshape(-1, _TILE_SIZE, _TILE_SIZE)
    window = cv2.createHanningWindow((_TILE_SIZE, _TILE_SIZE), cv2.CV_32F) ** 2
    spectra = fft.rfft2((tiles - tiles.mean((1, 2), keepdims=True)) * window)
    power = (np.abs(spectra) ** 2).mean(0) / (window**2).sum()
    noise = max(float(np.percentile(power, 20)), _MIN_NOISE_POWER)
    power = (power.ravel()[chosen] / noise + 1e-3).astype(np.float32)

    def fit_best_blur(artifacts: float) -> tuple[Blur, float, float, float]:
        """A blur, its signal power, its residual, and the residual of no blur."""
        floor = _compute_noise_power(radius, artifacts).astype(np.float32)
        observed, shapes = np.log(power / floor), expected / floor
        signal = np.full((len(blurs), 1), np.median(power * radius**_SPECTRAL_SLOPE), np.float32)
        signal, residual = _fit_signal(signal, shapes[:, :_COARSE_FREQUENCY_COUNT], observed[:_COARSE_FREQUENCY_COUNT])
        shortlist = [0, *residual.argsort()[:_SHORTLIST_SIZE]]
        signal, residual = _fit_signal(signal[shortlist], shapes[shortlist], observed)
        best = residual.argmin()
        return blurs[shortlist[best]], float(signal[best, 0]), float(residual[best]), float(residual[0])

    # Compression after a blur fills the emptied frequencies with artifacts.
    artifacts = max(float(np.median(((power - 1) * radius**2)[radius > 0.15])), 0.0)
    (blur, signal, residual, unblurred_residual), compressed = fit_best_blur(0), fit_best_blur(artifacts)
    if compressed[2] < 0.7 * residual:
        return BlurFit(*compressed[:2], artifacts, 1 - compressed[2] / (unblurred_residual + 1e-6))
    return BlurFit(blur, signal, 0, 1 - residual / (unblurred_residual + 1e-6))


def _compute_noise_power(radius: np.ndarray, artifacts: float) -> np.ndarray:
    """Relative to the white noise. Artifacts lie mostly at the scale of the compression's blocks."""
    return 1 + artifacts / np.maximum(radius, 1 / 24) ** 2


def _fit_signal(signal: np.ndarray, expected: np.ndarray, observed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Gauss-Newton on the logarithm of each candidate's signal power. Returns that power, and the residual."""
    for _ in range(4):
        modelled = 1 + signal * expected
        errors, slopes = observed - np.log(modelled), 1 - 1 / modelled
        signal = signal * np.exp(((errors * slopes).sum(1) / ((slopes**2).sum(1) + 1e-6)).clip(-4, 4))[:, None]
    return signal, (errors**2).mean(1)


def deconvolve_image(image: np.ndarray, fit: BlurFit) -> np.ndarray:
    """Wiener's filter for the fitted blur."""
    height, width = image.shape[:2]
    bottom, right = (fft.next_fast_len(side + 2 * _MARGIN, real=True) - side - _MARGIN for side in (height, width))
    padded = cv2.copyMakeBorder(image, _MARGIN, bottom, _MARGIN, right, cv2.BORDER_REFLECT_101)
    planes, shape = padded.transpose(2, 0, 1).astype(np.float32, order='C'), padded.shape[:2]
    inside = (..., slice(_MARGIN, -bottom), slice(_MARGIN, -right))
    fy, fx = fft.fftfreq(shape[0])[:, None].astype(np.float32), fft.rfftfreq(shape[1])[None].astype(np.float32)
    response = fit.blur.compute_response(fy, fx)

    # What lies beyond the edges is unknown, and would ring. Blurring them again makes them fit the model.
    rows, columns = (
        (np.minimum(np.arange(total) - _MARGIN, side + _MARGIN - np.arange(total)) / 24 + 0.3).clip(0, 1)
        for total, side in zip(shape, (height, width), strict=True)
    )
    taper = np.outer(*(np.sin(np.pi / 2 * ramp, dtype=np.float32) ** 2 for ramp in (rows, columns)))
    reblurred = fft.irfft2(fft.rfft2(planes) * np.abs(response), shape)
    spectrum = fft.rfft2(reblurred + taper * (planes - reblurred))

    radius = np.hypot(fy, fx)
    noise_to_signal = _compute_noise_power(radius, fit.artifacts) * radius**_SPECTRAL_SLOPE / fit.signal
    inverse = response.conj() / (np.abs(response) ** 2 + WIENER_NOISE_FACTOR * noise_to_signal)
    if fit.blur.shape == 'trail':  # The spectrum has no direction. The right one leaves less edge energy.
        inverse = min(
            inverse,
            inverse.conj(),
            key=lambda candidate: _compute_edge_energy(fft.irfft2(spectrum[1] * candidate, shape)[inside]),
        )
    sharp = fft.irfft2(spectrum * inverse, shape)[inside]
    return sharp.round().clip(0, 255).transpose(1, 2, 0).astype(np.uint8, order='C')


def _compute_edge_energy(plane: np.ndarray) -> float:
    return float(sum(np.sqrt(np.abs(np.diff(plane, axis=axis))).mean() for axis in (0, 1)))
