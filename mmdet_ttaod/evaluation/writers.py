"""Writes the detections of unlabelled images as they are predicted."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torchvision.ops import box_convert

from ..structures.detections import Detections
from ..utils.errors import require
from ..utils.storage import write_text
from .coco_results import format_result_lines, to_box_table


class JsonListWriter:
    """Appends to a list at the end of a JSON file, which is valid again after every call.

    Args:
        head, tail: The text before and after the list's entries.
        end: What `flush` returned in an interrupted run. Later entries are cut off.
    """

    def __init__(self, path: Path, head: str = '[', tail: str = ']', end: int | None = None) -> None:
        self.path, self.tail, self.start = path, f'\n{tail}\n'.encode(), len(head.encode())
        if end is None:
            path.write_bytes(head.encode())
        self.end = end or self.start
        require(path.stat().st_size >= self.end, f'{path} is truncated, so the run cannot be resumed.')
        self._append(b'')

    def extend(self, entries: Sequence[str]) -> None:
        if entries:
            self._append((('\n' if self.end == self.start else ',\n') + ',\n'.join(entries)).encode())

    def _append(self, content: bytes) -> None:
        with self.path.open('rb+', buffering=0) as file:
            file.seek(self.end)
            try:
                if file.write(content + self.tail) < len(content + self.tail):
                    raise OSError('No space left on device')
            except OSError as error:
                file.seek(self.end)
                file.truncate(self.end + file.write(self.tail))
                raise OSError(f'Cannot write {self.path}: {error.strerror or error}.') from error
            file.truncate()
        self.end += len(content)

    def flush(self) -> int:
        """Writes the file through to disk, and returns the offset after its last entry."""
        with self.path.open('rb+') as file:
            os.fsync(file.fileno())
        return self.end


class PredictionWriter:
    """A file in COCO's results format, whose category ids count from 1."""

    def __init__(self, path: Path, class_count: int, end: int | None = None) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self.entries, self.category_ids = JsonListWriter(path, end=end), range(1, class_count + 1)

    def write(self, image_id: int, detections: Detections) -> None:
        """`detections` are in the image's pixels."""
        table = to_box_table(0, detections.boxes, detections.scores, detections.labels)
        self.entries.extend(list(format_result_lines(table, [image_id], self.category_ids)))


class ImageListWriter:
    """A COCO file without annotations, which the ids of a `PredictionWriter` refer to."""

    def __init__(self, path: Path, class_names: Sequence[str], end: int | None = None) -> None:
        categories = json.dumps([dict(id=number, name=name) for number, name in enumerate(class_names, 1)])
        head = f'{{"info":{{}},"categories":{categories},"annotations":[],"images":['
        self.entries = JsonListWriter(path, head, ']}', end)

    def write(self, **fields: Any) -> None:
        self.entries.extend([json.dumps({name: value for name, value in fields.items() if value is not None})])


class YoloLabelWriter:
    """`classes.txt`, and one file in `labels/` for each image."""

    def __init__(self, directory: Path, class_names: Sequence[str]) -> None:
        self.directory = directory / 'labels'
        write_text(directory / 'classes.txt', ''.join(' '.join(name.splitlines()) + '\n' for name in class_names))

    def write(self, stem: str, labels: Detections) -> None:
        """`labels` have normalized boxes."""
        rows = zip(labels.labels.tolist(), box_convert(labels.boxes, 'xyxy', 'cxcywh').tolist(), strict=True)
        lines = [' '.join([str(label), *(f'{value:.6f}' for value in box)]) + '\n' for label, box in rows]
        write_text(self.directory / f'{stem}.txt', ''.join(lines))
