"""Writes images and their boxes as a COCO or YOLO data set, one image at a time."""

import json
import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from PIL import Image

from ..utils.errors import require, require_choice
from ..utils.storage import write_atomically, write_text
from .images import get_orientation, has_16_bit_color, open_image

_JPEG_QUALITY = 95
_PORTABLE_SUFFIXES = {'JPEG': ('.jpg', '.jpeg'), 'PNG': ('.png',)}
_IMAGE_SUFFIXES = [suffix for suffixes in _PORTABLE_SUFFIXES.values() for suffix in suffixes]


class DatasetExporter(ABC):
    """Writes each image to `images/`, and logs it so that a resumed run can discard what follows its snapshot.

    Args:
        directory: The data set's directory.
        class_names: The name of each label.
        state: An earlier exporter's `state_dict()`. The images up to it are kept, and later ones deleted.
    """

    def __init__(self, directory: Path, class_names: Sequence[str], state: dict[str, Any] | None = None) -> None:
        self.directory, self.class_names = Path(directory), list(class_names)
        (self.directory / 'images').mkdir(parents=True, exist_ok=True)
        self._log_path = self.directory / '.records.jsonl'
        self._log_size = state['log_size'] if state else 0
        self._log_path.touch()
        require(self._log_path.stat().st_size >= self._log_size, f'{self._log_path} is truncated. Start a new run.')
        with self._log_path.open('rb+') as log:
            log.seek(self._log_size)
            for line in log.readlines():
                if line.endswith(b'\n'):
                    self._delete_files(json.loads(line)['file_name'])
            log.truncate(self._log_size)
        self._write_index()

    def write(
        self, image_id: int, stem: str, image: np.ndarray, boxes: Any, labels: Any, source_path: Path | None = None
    ) -> None:
        """Add one image.

        Args:
            image_id: The image's id in a COCO file.
            stem: A relative path without a suffix, unique in the data set.
            image: (H, W, 3) uint8 RGB.
            boxes: (N, 4) as (x1, y1, x2, y2) in pixels. They are clipped to the image, and empty ones left out.
            labels: (N,) indices of `class_names`.
            source_path: The image's file. It is copied if every library decodes it to the same pixels.
        """
        height, width = image.shape[:2]
        boxes = np.asarray(boxes, float).reshape(-1, 4).clip(0, [width, height] * 2).round(2)
        boxes[:, 2:] = (boxes[:, 2:] - boxes[:, :2]).round(2)
        is_copied = source_path is not None and _is_portable(source_path)
        suffix = source_path.suffix.lower() if source_path and is_copied else '.jpg'
        rows = [[int(label), *box] for label, box in zip(labels, boxes.tolist(), strict=True) if min(box[2:]) > 0]
        # supervision reads no subdirectories, so the image id keeps flattened names unique.
        name = f'{stem.replace("/", "_")}_{image_id}' if '/' in stem else stem
        while any((self.directory / 'images' / (name + other)).exists() for other in _IMAGE_SUFFIXES):
            name += f'_{image_id}'
        record = dict(id=image_id, file_name=name + suffix, width=width, height=height, boxes=rows)
        line = json.dumps(record).encode() + b'\n'
        with self._log_path.open('rb+') as log:
            log.seek(self._log_size)
            log.write(line)
        self._write_labels(record)
        with write_atomically(self.directory / 'images' / (name + suffix)) as scratch:
            if source_path and is_copied:
                shutil.copyfile(source_path, scratch)
            else:
                Image.fromarray(image).save(scratch, 'JPEG', quality=_JPEG_QUALITY, subsampling=0)
        self._log_size += len(line)

    def state_dict(self) -> dict[str, Any]:
        """Return JSON values for resuming after the images written so far."""
        with self._log_path.open('rb+') as log:
            os.fsync(log.fileno())
        return dict(log_size=self._log_size)

    def close(self) -> None:
        """Complete the data set with the images written so far."""
        self._write_index()

    def _read_records(self) -> Iterator[dict[str, Any]]:
        with self._log_path.open('rb') as log:
            while log.tell() < self._log_size:
                yield json.loads(log.readline())

    def _delete_files(self, file_name: str) -> None:
        (self.directory / 'images' / Path(file_name).name).unlink(missing_ok=True)

    def _write_labels(self, record: dict[str, Any]) -> None:  # noqa: B027
        """Write the label file of one image, in formats that have one."""

    @abstractmethod
    def _write_index(self) -> None:
        """Write the file that describes the whole data set."""


class CocoExporter(DatasetExporter):
    """`annotations.json` and `images/`. Category and annotation ids count from 1."""

    def _write_index(self) -> None:
        categories = [dict(id=number, name=name) for number, name in enumerate(self.class_names, 1)]
        images = ({key: value for key, value in record.items() if key != 'boxes'} for record in self._read_records())
        rows = ((record['id'], label, box) for record in self._read_records() for label, *box in record['boxes'])
        annotations = (
            dict(
                id=number, image_id=image_id, category_id=label + 1, bbox=box, area=round(box[2] * box[3], 2), iscrowd=0
            )
            for number, (image_id, label, box) in enumerate(rows, 1)
        )
        with write_atomically(self.directory / 'annotations.json') as scratch, scratch.open('w') as file:
            file.write('{"info": {"description": "model-labelled"}, "licenses": []')
            for key, entries in dict(categories=categories, images=images, annotations=annotations).items():
                file.write(f',\n"{key}": [')
                file.writelines((',\n' if index else '\n') + json.dumps(entry) for index, entry in enumerate(entries))
                file.write('\n]')
            file.write('}\n')


class YoloExporter(DatasetExporter):
    """`data.yaml`, `images/` and `labels/`. Ultralytics requires both `train` and `val`, so both name all images."""

    def _write_index(self) -> None:
        content = dict(train='images', val='images', nc=len(self.class_names), names=self.class_names)
        (self.directory / 'labels').mkdir(exist_ok=True)
        write_text(self.directory / 'data.yaml', yaml.safe_dump(content, allow_unicode=True, sort_keys=False))

    def _write_labels(self, record: dict[str, Any]) -> None:
        lines = []
        for label, x, y, width, height in record['boxes']:
            fractions = np.array([x + width / 2, y + height / 2, width, height]) / (
                [record['width'], record['height']] * 2
            )
            lines.append(' '.join([str(label), *(f'{value:.8f}' for value in fractions)]) + '\n')
        write_text(self._get_label_path(record['file_name']), ''.join(lines))

    def _delete_files(self, file_name: str) -> None:
        super()._delete_files(file_name)
        self._get_label_path(file_name).unlink(missing_ok=True)

    def _get_label_path(self, file_name: str) -> Path:
        return self.directory / 'labels' / f'{Path(file_name).stem}.txt'


_EXPORTERS = dict(coco=CocoExporter, yolo=YoloExporter)
EXPORT_FORMATS = tuple(_EXPORTERS)


def build_exporter(
    format_name: str, directory: Path, class_names: Sequence[str], state: dict[str, Any] | None = None
) -> DatasetExporter:
    """Return the exporter for `format_name`, one of `EXPORT_FORMATS`. See `DatasetExporter` for the arguments."""
    require_choice('export format', format_name, EXPORT_FORMATS)
    return _EXPORTERS[format_name](directory, class_names, state)


def _is_portable(path: Path) -> bool:
    """Return whether the file is an 8-bit, opaque, unrotated and complete JPEG or PNG with the matching suffix."""
    with open_image(path) as image, path.open('rb') as file:
        file.seek(-2, os.SEEK_END)
        return (
            path.suffix.lower() in _PORTABLE_SUFFIXES.get(image.format or '', ())
            and image.mode in ('RGB', 'L')
            and not (image.has_transparency_data or has_16_bit_color(image))
            and get_orientation(image) == 1
            and (image.format == 'PNG' or file.read() == b'\xff\xd9')
        )
