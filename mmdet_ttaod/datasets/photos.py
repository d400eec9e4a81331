"""The sample photos that scikit-image ships, which need no download."""

from itertools import accumulate

import numpy as np

from .transforms.views import View


def load_bundled_photos() -> list[np.ndarray]:
    """Return five (H, W, 3) uint8 RGB photos."""
    from skimage import data

    return [
        data.camera()[..., None].repeat(3, 2),
        data.stereo_motorcycle()[0],
        data.astronaut(),
        data.coffee(),
        data.chelsea(),
    ]


def load_bundled_photos_within(max_pixel_count: int, view: View) -> list[np.ndarray]:
    """Return the first photos whose views have at most `max_pixel_count` pixels in total, and at least one."""
    photos = load_bundled_photos()
    totals = accumulate(view(photo)[0].numel() for photo in photos)
    return photos[: max(sum(total <= max_pixel_count for total in totals), 1)]
