"""The common corruptions, on RGB images and seeded for each image."""

import io

import numpy as np
from PIL import Image

from ...utils.errors import require, require_choice

BENCHMARK = (
    *('gaussian_noise', 'shot_noise', 'impulse_noise'),
    *('defocus_blur', 'glass_blur', 'motion_blur', 'zoom_blur'),
    *('snow', 'frost', 'fog', 'brightness'),
    *('contrast', 'elastic_transform', 'pixelate', 'jpeg_compression'),
)
VALIDATION = ('speckle_noise', 'gaussian_blur', 'spatter', 'saturate')
CLEAN = 'clean'
_GROUPS = {'all': BENCHMARK, 'validation': VALIDATION, 'none': (CLEAN,), CLEAN: (CLEAN,)}
_MIN_SIDE = 32  # that imagecorruptions accepts


def expand_corruptions(names: str | list[str] | None) -> list[str]:
    """Return the corruption names, with the groups `all`, `validation` and `none` replaced by their members."""
    names = [names] if isinstance(names, str) else [name or 'none' for name in names or ['none']]
    for name in names:
        require_choice('corruption', name, (*BENCHMARK, *VALIDATION, *_GROUPS))
    return list(dict.fromkeys(member for name in names for member in _GROUPS.get(name, (name,))))


def check_severity(severity: int) -> None:
    require(severity in range(1, 6), f'severity must be 1 to 5; got {severity!r}.')


def check_jpeg_quality(quality: int | None) -> None:
    is_valid = quality is None or (type(quality) is int and 1 <= quality <= 100)
    require(is_valid, f'corruption_jpeg_quality must be None or an integer from 1 to 100; got {quality!r}.')


def corrupt(
    image: np.ndarray, name: str, severity: int, seed: int, image_name: str, jpeg_quality: int | None = None
) -> np.ndarray:
    """Return a corrupted image. It depends only on the arguments, not on the order of images or on the process.

    Args:
        image: (H, W, 3) uint8 RGB.
        name: The corruption. `CLEAN` returns `image` itself.
        severity: 1 to 5.
        seed: The run's seed.
        image_name: Seeds the corruption together with `seed`, `name` and `severity`.
        jpeg_quality: If given, the result is encoded as JPEG at this quality and decoded again.
    """
    if name == CLEAN:
        return image
    # Both are slow to import.
    import imagecorruptions

    from ...utils.randomness import seed_random_state

    height, width = image.shape[:2]
    padding = ((0, max(_MIN_SIDE - height, 0)), (0, max(_MIN_SIDE - width, 0)), (0, 0))
    with seed_random_state(seed, name, severity, image_name) as image_seed:
        seed_argument = dict(seed=image_seed) if name in ('impulse_noise', 'glass_blur') else {}  # They ignore NumPy's.
        corrupted = imagecorruptions.corrupt(np.pad(image, padding, 'edge'), severity, name, **seed_argument)
    corrupted = np.ascontiguousarray(corrupted[:height, :width])
    if jpeg_quality is None:
        return corrupted
    buffer = io.BytesIO()
    Image.fromarray(corrupted).save(buffer, 'JPEG', quality=jpeg_quality)
    return np.array(Image.open(buffer))
