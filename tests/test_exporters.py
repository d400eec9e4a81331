"""Exported data sets, read back by supervision and by our own readers."""

import numpy as np
import pytest
import supervision as sv
from PIL import Image

from mmdet_ttaod.datasets.exporters import EXPORT_FORMATS, build_exporter
from mmdet_ttaod.datasets.formats import read_labelled
from mmdet_ttaod.datasets.images import read_image

CLASS_NAMES = ['no', 'ü: "1"', 'cat']
IMAGE = np.full((41, 63, 3), 99, np.uint8)
each_format = pytest.mark.parametrize('format_name', EXPORT_FORMATS)


def read_with_supervision(directory, format_name):
    images = str(directory / 'images')
    if format_name == 'coco':
        dataset = sv.DetectionDataset.from_coco(images, str(directory / 'annotations.json'))
    else:
        dataset = sv.DetectionDataset.from_yolo(images, str(directory / 'labels'), str(directory / 'data.yaml'))
    assert dataset.classes == CLASS_NAMES
    items = sorted(dataset, key=lambda item: item[0])
    return [(image.shape, np.c_[boxes.class_id, boxes.xyxy].round(2).tolist()) for _, image, boxes in items]


def read_with_own_reader(directory):
    data = read_labelled(directory)
    assert list(data.categories) == CLASS_NAMES
    return [
        (
            read_image(*image.file).shape,
            [
                [CLASS_NAMES.index(label), x, y, round(x + w, 2), round(y + h, 2)]
                for label, (x, y, w, h), _ in image.boxes
            ],
        )
        for image in data.images
    ]


@each_format
def test_export_round_trip(tmp_path, format_name):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(IMAGE)).save(tmp_path / 'rotated.jpg', exif=exif)
    Image.fromarray(IMAGE).save(tmp_path / 'plain.PNG')
    exporter = build_exporter(format_name, tmp_path / 'out', CLASS_NAMES)
    exporter.write(1, 'a', IMAGE, [[1.25, 2.5, 30.33, 40], [70, 0, 80, 9]], [2, 0], tmp_path / 'plain.PNG')
    exporter.write(2, 'b/a', IMAGE, [[-5, 3, 99, 20]], [1], tmp_path / 'rotated.jpg')
    exporter.write(7, 'b_a_2', IMAGE, np.zeros((0, 4)), [])
    exporter.close()
    expected = [(IMAGE.shape, rows) for rows in ([[2, 1.25, 2.5, 30.33, 40]], [[1, 0, 3, 63, 20]], [])]
    assert read_with_own_reader(tmp_path / 'out') == read_with_supervision(tmp_path / 'out', format_name) == expected
    assert (tmp_path / 'out/images/a.png').read_bytes() == (tmp_path / 'plain.PNG').read_bytes()


@each_format
def test_resumed_export_equals_uninterrupted(tmp_path, format_name):
    def write_images(exporter, *image_ids):
        for image_id in image_ids:
            exporter.write(image_id, f'frame_{image_id}', IMAGE, [[image_id, 0, 20, 20]], [0])
        return exporter

    def read_files(directory):
        return {path.relative_to(directory): path.read_bytes() for path in directory.rglob('*') if path.is_file()}

    write_images(build_exporter(format_name, tmp_path / 'whole', CLASS_NAMES), 1, 2, 3).close()
    killed = write_images(build_exporter(format_name, tmp_path / 'resumed', CLASS_NAMES), 1, 2)
    state = killed.state_dict()
    write_images(killed, 3, 4)
    write_images(build_exporter(format_name, tmp_path / 'resumed', CLASS_NAMES, state), 3).close()
    assert read_files(tmp_path / 'resumed') == read_files(tmp_path / 'whole')
    assert len(read_labelled(tmp_path / 'resumed').images) == 3
