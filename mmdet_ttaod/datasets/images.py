"""Decodes images into upright (H, W, 3) uint8 RGB arrays."""

import io
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path, PurePath

import numpy as np
from PIL import ExifTags, Image

from ..utils.errors import InputError, require
from .bit_depth import convert_to_uint8

MAX_PIXELS = 120_000_000
ImageLike = str | os.PathLike[str] | Image.Image | np.ndarray

# Pillow identifies these formats but has no decoder of its own for them. EPS would run Ghostscript on the file.
_UNDECODABLE_FORMATS = frozenset({'BUFR', 'EPS', 'GRIB', 'HDF5', 'MPEG', 'WMF'})
# Pillow's plugins report damaged data with all of these.
_DECODING_ERRORS = (
    *(OSError, SyntaxError, ValueError, EOFError, LookupError, TypeError, RuntimeError),
    *(struct.error, Image.DecompressionBombError),
)
_JPEG_END_MARKER = b'\xff\xd9'


@cache
def _get_image_formats() -> tuple[str, ...]:
    Image.init()
    return tuple(name for name in Image.ID if name not in _UNDECODABLE_FORMATS)


@cache
def _get_image_suffixes() -> frozenset[str]:
    formats = (*_get_image_formats(), 'MPO')  # The JPEG plugin opens MPO files.
    return frozenset(suffix for suffix, name in Image.registered_extensions().items() if name in formats)


def has_image_suffix(path: PurePath) -> bool:
    """Return whether Pillow registers the suffix of `path` for a format that it decodes."""
    return path.suffix.lower() in _get_image_suffixes()


def is_image_file(path: Path) -> bool:
    """Return whether `path` has an image suffix, even if it is damaged, or content that Pillow identifies."""
    if has_image_suffix(path):
        return True
    try:
        with open_image(path):
            return True
    except InputError:
        return False


@contextmanager
def open_image(path: str | os.PathLike[str]) -> Iterator[Image.Image]:
    """Open an image lazily. A decoding error, here or in the block, becomes an `InputError` that names `path`."""
    try:
        with open(path, 'rb') as file, Image.open(file, formats=_get_image_formats()) as image:
            check_image_size(path, *image.size)
            yield image
    except InputError:
        raise
    except Image.UnidentifiedImageError as error:
        raise InputError(f'Cannot read the image {path}: its content is in no format that Pillow decodes.') from error
    except _DECODING_ERRORS as error:
        raise InputError(f'Cannot read the image {path}: {getattr(error, "strerror", None) or error}') from error


def check_image_size(name: object, width: int, height: int) -> None:
    require(0 < width * height <= MAX_PIXELS, f'{name} is {width} x {height}. The limit is 1 to {MAX_PIXELS:,} pixels.')


def get_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation in the header, 1 to 8. It is 1 if the tag is absent or malformed."""
    try:
        # The PNG plugin's override would decode the whole image to look for EXIF data after the pixels.
        exif = Image.Image.getexif(image) if image.format == 'PNG' else image.getexif()
        orientation = exif.get(ExifTags.Base.Orientation)
    except _DECODING_ERRORS:
        return 1
    return orientation if isinstance(orientation, int) and 1 <= orientation <= 8 else 1


def read_image_size(path: Path, upright: bool = True) -> tuple[int, int]:
    """Return (width, height) from the file's header: after its EXIF orientation if `upright`, else as stored."""
    with open_image(path) as image:
        size_is_upright = image.format == 'TIFF'  # Pillow applies a TIFF's orientation itself.
        return image.size[::-1] if get_orientation(image) >= 5 and upright != size_is_upright else image.size


def read_image(source: ImageLike, upright: bool = True) -> np.ndarray:
    """Return the (H, W, 3) uint8 RGB pixels of an image.

    Args:
        source: A path, a PIL image, or a gray, RGB or RGBA array of shape (H, W) or (H, W, C).
        upright: Whether to apply the EXIF orientation.
    """
    if isinstance(source, np.ndarray):
        return _convert_array(source)
    if isinstance(source, Image.Image):
        return _decode_image(source, upright)
    require(
        isinstance(source, str | os.PathLike), f'Expected a path, a PIL image or an array, not {type(source).__name__}.'
    )
    with open_image(source) as image:
        return _decode_image(image, upright, Path(source))


def _decode_image(image: Image.Image, upright: bool, path: Path | None = None) -> np.ndarray:
    orientation = get_orientation(image)
    if path and has_16_bit_color(image):
        pixels = _decode_16_bit_color(path)
    else:
        try:
            pixels = _get_pixels(image)
        except OSError:
            completed = _decode_unterminated_jpeg(path) if path and image.format in ('JPEG', 'MPO') else None
            if completed is None:
                raise
            pixels = completed
    if image.format == 'TIFF':  # Both decoders have applied the orientation, so apply its inverse if required.
        orientation = 1 if upright else {6: 8, 8: 6}.get(orientation, orientation)
    elif not upright:
        orientation = 1
    return _convert_to_rgb(_apply_orientation(pixels, orientation), is_measurement=image.mode == 'F')


def _get_pixels(image: Image.Image) -> np.ndarray:
    if not image.mode.startswith(('I', 'F')):
        image = image.convert('RGBA' if image.has_transparency_data else 'RGB')
    return np.array(image)


def _apply_orientation(pixels: np.ndarray, orientation: int) -> np.ndarray:
    if orientation >= 5:
        pixels = pixels.swapaxes(0, 1)
    return pixels[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def has_16_bit_color(image: Image.Image) -> bool:
    """Return whether Pillow would keep only the high byte of each sample."""
    if image.mode not in ('RGB', 'RGBA') or image.format not in ('PNG', 'TIFF', 'PPM'):
        return False
    if image.format == 'TIFF':
        return 16 in np.atleast_1d(image.getexif().get(ExifTags.Base.BitsPerSample, 8))
    decoder_arguments = image.tile[0].args  # type: ignore[attr-defined]
    return decoder_arguments[-1] == 65535 if image.format == 'PPM' else ';16' in decoder_arguments


def _decode_16_bit_color(path: Path) -> np.ndarray:
    import cv2

    pixels = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None:
        raise ValueError('its 16-bit pixel data is damaged')
    return pixels[..., [2, 1, 0, 3][: pixels.shape[2]]]


def _decode_unterminated_jpeg(path: Path) -> np.ndarray | None:
    """Decode a JPEG that lacks only its end marker. Return None if pixel data is missing too.

    The decoder reads past the end of the file only if the scan is incomplete, so the pixels of a complete
    scan do not depend on the padding.
    """
    content = path.read_bytes()
    first, second = (
        _get_pixels(Image.open(io.BytesIO(content + padding + _JPEG_END_MARKER), formats=['JPEG']))
        for padding in (b'', bytes(range(1, 255)))
    )
    return first if np.array_equal(first, second) else None


def _convert_array(pixels: np.ndarray) -> np.ndarray:
    require(
        pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] in (1, 3, 4)),
        f'An image array has shape (height, width) or (height, width, 1, 3 or 4); got {pixels.shape}.',
    )
    require(pixels.dtype.kind in 'buif', f'An image array holds integers or floats; got dtype {pixels.dtype}.')
    check_image_size('The image', pixels.shape[1], pixels.shape[0])
    if pixels.dtype.kind == 'f':
        low, high = pixels.min(), pixels.max()
        require(
            np.isfinite(high) and low >= -0.25 * max(high, 1),
            f'Pixel values run from {low} to {high}. A float array must be in [0, 1] or [0, 255], not normalized.',
        )
    return _convert_to_rgb(pixels)


def _convert_to_rgb(pixels: np.ndarray, is_measurement: bool = False) -> np.ndarray:
    pixels = pixels[..., None] if pixels.ndim == 2 else pixels
    color = convert_to_uint8(pixels[..., :3], is_measurement)
    if pixels.shape[2] == 4:
        foreground = Image.fromarray(np.dstack([color, convert_to_uint8(pixels[..., 3])]))
        return np.array(Image.alpha_composite(Image.new('RGBA', foreground.size, 'white'), foreground).convert('RGB'))
    return color.repeat(3, 2) if color.shape[2] == 1 else np.ascontiguousarray(color)
