"""Image decoding, corruptions and views."""

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmdet.datasets.transforms import FixScaleResize
from PIL import Image, ImageOps
from skimage import data

from mmdet_ttaod.datasets.images import read_image, read_image_size
from mmdet_ttaod.datasets.transforms import corruptions
from mmdet_ttaod.datasets.transforms.views import ResizeView, View
from mmdet_ttaod.engine.config import read_config
from mmdet_ttaod.structures.detections import Detections
from mmdet_ttaod.utils.errors import InputError
from mmdet_ttaod.utils.randomness import seed_random_state

PHOTO = data.astronaut()[::8, :384:8].copy()
GRAY = PHOTO[..., 1]


def make_exif(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def compute_mean_error(actual, expected):
    return np.abs(actual.astype(float) - expected).mean()


@pytest.mark.parametrize(
    ('name', 'image', 'expected'),
    [
        ('gray.PNG', Image.fromarray(GRAY), GRAY[..., None]),
        ('alpha.png', Image.fromarray(PHOTO).convert('RGBA'), PHOTO),
        ('transparent.png', Image.new('LA', (48, 64)), 255),
        ('cmyk.tif', Image.fromarray(PHOTO).convert('CMYK'), PHOTO),
        ('sixteen.png', Image.fromarray(GRAY.astype(np.uint16) * 257), GRAY[..., None]),
        ('twelve.tiff', Image.fromarray((GRAY / 255 * 4095).round().astype(np.uint16)), GRAY[..., None]),
        ('写真 ü.bmp', Image.fromarray(PHOTO), PHOTO),
    ],
)
def test_image_modes_become_rgb(tmp_path, name, image, expected):
    image.save(tmp_path / name)
    pixels = read_image(tmp_path / name)
    assert pixels.shape == PHOTO.shape and pixels.dtype == np.uint8 and (pixels == expected).all()


@pytest.mark.parametrize('suffix', ['.png', '.tif', '.ppm'])
@pytest.mark.parametrize('bit_count', [10, 12, 14, 16])
def test_color_in_16_bit_files(tmp_path, suffix, bit_count):
    expected = (PHOTO * 0.8).astype(np.uint8)
    cv2.imwrite(
        str(tmp_path / f'a{suffix}'), (expected[..., ::-1] / 255 * (2**bit_count - 1)).round().astype(np.uint16)
    )
    assert np.array_equal(read_image(tmp_path / f'a{suffix}'), expected)


@pytest.mark.parametrize('pixels', [GRAY.astype(np.uint16) * 3 + 29000, GRAY.astype(np.float32) / 20 + 18])
def test_thermal_values_are_stretched(tmp_path, pixels):
    Image.fromarray(pixels).save(tmp_path / 'a.tif')
    assert compute_mean_error(read_image(tmp_path / 'a.tif')[..., 0], GRAY) < 2


@pytest.mark.parametrize(('low', 'high'), [(3000, 3500), (0, 4090), (0, 1020), (0, 250), (1020, 4090)])
def test_similar_16_bit_frames_do_not_flicker(low, high):
    frame = np.random.default_rng(0).integers(low, high + 1, (40, 50)).astype(np.uint16)
    with_hot_pixel = frame.copy()
    with_hot_pixel[0, 0] = 65535
    assert compute_mean_error(read_image(with_hot_pixel), read_image(frame)) < 1
    assert compute_mean_error(read_image(frame + 10), read_image(frame)) < 9


@pytest.mark.parametrize('pixels', [PHOTO / 255 * 1.002 - 0.001, PHOTO.astype(np.float32), PHOTO.astype(np.int64)])
def test_array_ranges(pixels):
    assert np.array_equal(read_image(pixels), PHOTO)


@pytest.mark.parametrize('pixels', [PHOTO / 64 - 2, PHOTO * np.nan, PHOTO.transpose(2, 0, 1)])
def test_invalid_array_raises(pixels):
    with pytest.raises(InputError, match='array'):
        read_image(pixels)


@pytest.mark.parametrize('orientation', range(1, 9))
@pytest.mark.parametrize(('suffix', 'stored'), [('.png', PHOTO), ('.tif', PHOTO), ('.tif', GRAY)])
def test_exif_orientation(tmp_path, orientation, suffix, stored):
    path, reference = tmp_path / f'a{suffix}', Image.fromarray(stored).convert('RGB')
    Image.fromarray(stored).save(path, exif=make_exif(orientation))
    reference.info['exif'] = make_exif(orientation).tobytes()
    for upright, expected in ((True, ImageOps.exif_transpose(reference)), (False, reference)):
        assert np.array_equal(read_image(path, upright), expected) and read_image_size(path, upright) == expected.size


def test_orientation_of_16_bit_color_tiff(tmp_path):
    import tifffile

    stored = np.rot90(PHOTO).astype(np.uint16) * 257
    tifffile.imwrite(tmp_path / 'a.tif', stored, photometric='rgb', extratags=[(274, 'H', 1, 6, True)])
    assert np.array_equal(read_image(tmp_path / 'a.tif'), PHOTO)


@pytest.mark.parametrize(
    ('exif', 'expected_shape'),
    [
        # Orientation 6, and a resolution that is stored as text.
        (
            b'MM\0*\0\0\0\x08\0\x02\x01\x12\0\x03\0\0\0\x01\0\x06\0\0\x01\x1a\0\x02\0\0\0\x02x\0\0\0\0\0\0\0',
            (48, 64, 3),
        ),
        (b'not a TIFF header', (64, 48, 3)),
    ],
)
def test_malformed_exif(tmp_path, exif, expected_shape):
    Image.fromarray(PHOTO).save(tmp_path / 'a.jpg', exif=b'Exif\0\0' + exif)
    assert read_image(tmp_path / 'a.jpg').shape == expected_shape


@pytest.mark.parametrize('progressive', [False, True])
def test_jpeg_without_end_marker_is_read_unless_truncated(tmp_path, progressive):
    path = tmp_path / 'a.jpg'
    Image.fromarray(PHOTO).save(path, progressive=progressive)
    expected, content = read_image(path), path.read_bytes()
    path.write_bytes(content[:-2])
    assert np.array_equal(read_image(path), expected)
    path.write_bytes(content[:-100])
    with pytest.raises(InputError, match='a.jpg: image file is truncated'):
        read_image(path)


def test_oversized_image_is_refused_from_header(tmp_path):
    (tmp_path / 'huge.ppm').write_bytes(b'P6 12000 12000 255 ')
    with pytest.raises(InputError, match='huge.ppm is 12000 x 12000'), pytest.warns(Image.DecompressionBombWarning):
        read_image(tmp_path / 'huge.ppm')


def test_jpeg_quality_is_applied_after_corruption(tmp_path):
    Image.fromarray(corruptions.corrupt(PHOTO, 'gaussian_noise', 5, 0, 'a')).save(tmp_path / 'a.jpg', quality=95)
    assert np.array_equal(corruptions.corrupt(PHOTO, 'gaussian_noise', 5, 0, 'a', 95), read_image(tmp_path / 'a.jpg'))
    assert corruptions.corrupt(PHOTO, corruptions.CLEAN, 5, 0, 'a', 95) is PHOTO


@pytest.mark.parametrize('name', [*corruptions.BENCHMARK, *corruptions.VALIDATION])
def test_corruptions_are_deterministic_and_accept_tiny_images(name):
    first, second = (corruptions.corrupt(PHOTO, name, 5, 0, 'photo') for _ in range(2))
    assert np.array_equal(first, second) and first.shape == PHOTO.shape and not np.array_equal(first, PHOTO)
    assert corruptions.corrupt(PHOTO[:5, :40], name, 1, 0, 'photo').shape == (5, 40, 3)
    if name.endswith('noise') or name == 'glass_blur':
        assert not np.array_equal(first, corruptions.corrupt(PHOTO, name, 5, 0, 'another'))


def test_corruptions_use_rgb_order():
    channel_sums = corruptions.corrupt(np.zeros((200, 200, 3), np.uint8), 'spatter', 5, 0, 'black').sum((0, 1))
    assert channel_sums[0] > channel_sums[1] > channel_sums[2]


@given(st.integers(40, 300), st.integers(40, 300))
def test_resize_view_equals_mmdet(height, width):
    image = np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8)
    expected = FixScaleResize(scale=(250, 400), keep_ratio=True, backend='pillow')(dict(img=image))['img']
    assert np.array_equal(View([ResizeView(250, 400)])(image).permute(1, 2, 0), expected)


@given(st.integers(0, 999), st.integers(8, 200), st.integers(8, 200))
def test_view_transforms_boxes_with_pixels(seed, height, width):
    image, (x, y) = np.zeros((height, width, 3), np.uint8), (width // 4, height // 2)
    image[:y, x : 2 * x, 0] = 255
    labels = Detections.from_ground_truth(torch.tensor([[x / width, 0, 2 * x / width, y / height]]), torch.tensor([1]))
    with seed_random_state(seed):
        view, transformed = View([dict(type='RandomFlip', prob=0.5), ResizeView((60, 90), 120)]).apply_with_labels(
            image, labels
        )
    rows, columns = (view[0] > 127).nonzero().T
    expected = torch.stack([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]).tolist()
    assert transformed.to_pixels(*view.shape[1:]).boxes[0].tolist() == pytest.approx(expected, abs=1)


def test_strong_view_supports_every_color_operation():
    view = View(read_config('_base_/methods/ttaod.py').model.objective.strong_view)
    labels = Detections.from_ground_truth(torch.tensor([[0.1, 0.1, 0.9, 0.9]]), torch.tensor([0]))
    with seed_random_state(0):
        for _ in range(40):
            pixels, transformed = view.apply_with_labels(PHOTO, labels)
            assert 400 <= min(pixels.shape[1:]) <= max(pixels.shape[1:]) <= 1333 and pixels.dtype == torch.uint8
            torch.testing.assert_close(transformed.boxes, labels.boxes)
