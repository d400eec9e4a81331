"""The format of the log that `ttaod run --baseline` writes. Reading it does not import torch."""

import heapq
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ..utils.errors import require
from ..utils.storage import parse_json

LOG_PATH = Path('baseline', 'comparison.jsonl')
LOG_VERSION = 1
MATCH_IOU = 0.5
MOST_CHANGED_COUNT = 12
SIDES = ('frozen', 'adapted')
ImageRecord = dict[str, Any]  # `id`, `name`, and [label, count] pairs in `kept`, `gained` and `lost`


def get_picture_path(work_dir: Path, image_id: int, side: str) -> Path:
    return work_dir / LOG_PATH.with_name(f'{image_id:06d}-{side}.jpg')


def count_boxes(record: ImageRecord, *keys: str) -> int:
    return sum(count for key in keys for _, count in record[key])


def select_most_changed(records: Iterable[ImageRecord]) -> list[ImageRecord]:
    """The images with the most boxes gained plus lost, in descending order. Earlier images win ties."""
    changed = (record for record in records if record['gained'] or record['lost'])
    return heapq.nlargest(MOST_CHANGED_COUNT, changed, key=lambda record: count_boxes(record, 'gained', 'lost'))


def read_comparison_log(work_dir: Path) -> tuple[list[str], Iterator[dict[str, Any]]]:
    """The class names, and an iterator over the batches. The partial last line of a killed run is ignored."""
    path = work_dir / LOG_PATH

    def read_lines() -> Iterator[Any]:
        with path.open('rb') as file:
            yield from (parse_json(line, path) for line in file if line.endswith(b'\n'))

    lines = read_lines()
    header: Any = next(lines, {})
    require(
        isinstance(header, dict) and header.get('format_version') == LOG_VERSION,
        f'{path} is not a comparison log of format version {LOG_VERSION}.',
    )
    return header['classes'], lines
