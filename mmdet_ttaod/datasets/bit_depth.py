"""Maps 16-bit and floating-point samples to 8 bits."""

import numpy as np

_OUTLIER_FRACTION = 0.001  # at each end: hot and dead pixels
_MAX_SAMPLE_COUNT = 1_000_000  # for the quantiles
_MAX_UNIT_FLOAT = 2  # Floats up to this value are in [0, 1], with the overshoot of resampling or noise.
# (brightest value, white level): constant in the upper half of each even bit depth, and linear in between.
_WHITE_LEVELS = np.array([(high, 2**bits - 1) for bits in range(8, 34, 2) for high in (2 ** (bits - 1), 2**bits - 1)])


def convert_to_uint8(pixels: np.ndarray, is_measurement: bool = False) -> np.ndarray:
    """Return `pixels`, of any shape and real dtype, as uint8. Values outside the window are clipped.

    Args:
        pixels: The samples.
        is_measurement: Whether values outside [0, 1] have an arbitrary unit, such as degrees, and are always stretched.
    """
    if pixels.dtype == np.uint8:
        return pixels
    black, white = _compute_window(pixels, is_measurement)
    scaled = (pixels.astype(np.float32) - np.float32(black)) * np.float32(255 / (white - black))
    return np.nan_to_num(scaled).clip(0, 255).round().astype(np.uint8)


def _compute_window(pixels: np.ndarray, is_measurement: bool) -> tuple[float, float]:
    """Return the values that map to black and white.

    A file does not state how many of its 16 bits the sensor uses. A photo, whose darkest values are near 0, is
    scaled from its bit depth. A narrow band far from 0, as a thermal camera records, is stretched. The window is a
    continuous function of two quantiles, so neither single pixels nor small changes make a sequence flicker.
    """
    values = pixels.ravel()[:: pixels.size // _MAX_SAMPLE_COUNT + 1].astype(np.float64)
    values = values[np.isfinite(values)]
    if not values.size or pixels.dtype.kind == 'b':
        return 0, 1
    low, high = sorted(
        float(np.quantile(values, quantile, method=method))  # type: ignore[call-overload]
        for quantile, method in ((_OUTLIER_FRACTION, 'higher'), (1 - _OUTLIER_FRACTION, 'lower'))
    )
    if pixels.dtype.kind == 'f' and low > -1 and high <= _MAX_UNIT_FLOAT and values.max() < 255 / 2:
        return 0, 1
    if is_measurement and high > low:
        return low, high
    magnitude = max(high, -low, 1)
    stretch_weight = (
        np.interp(abs(low) / magnitude, (0.25, 0.5), (0, 1))
        * np.interp(max(high, -8 * low), (255, 511), (0, 1))  # 8-bit values in a wider dtype stay as they are.
        * np.interp(high - low, (0, 16), (0, 1))  # A constant image has nothing to stretch.
    )
    white_level = np.interp(high, *_WHITE_LEVELS.T)
    return float(stretch_weight * low), float(stretch_weight * high + (1 - stretch_weight) * white_level)
