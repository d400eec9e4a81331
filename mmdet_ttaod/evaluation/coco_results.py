"""Box tables, as `scores` defines them, and COCO's results format."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ..utils.storage import write_atomically
from .scores import SCORE, XYWH

if TYPE_CHECKING:
    from torch import Tensor

_CHUNK_ROW_COUNT = 50_000


def to_box_table(image_index: int, boxes: 'Tensor', scores: 'Tensor', labels: 'Tensor') -> np.ndarray:
    """The (N, 7) rows of one image, from (N, 4) boxes as (x1, y1, x2, y2) in its pixels."""
    corners = boxes.cpu().numpy()
    sizes = corners[:, 2:] - corners[:, :2]
    return np.column_stack([np.full(len(corners), image_index), corners[:, :2], sizes, scores.cpu(), labels.cpu()])


def round_detections(table: np.ndarray) -> np.ndarray:
    """The values that a results file holds, so that scoring the file reproduces our scores."""
    table = table.astype(float)
    table[:, XYWH], table[:, SCORE] = table[:, XYWH].round(2), table[:, SCORE].round(7)
    return table


def format_result_lines(
    table: np.ndarray, image_ids: Sequence[int | str], category_ids: Sequence[int]
) -> Iterator[str]:
    """One JSON object for each row of a box table, whose indices select from `image_ids` and `category_ids`."""
    encoded_ids = [json.dumps(image_id) for image_id in image_ids]
    for start in range(0, len(table), _CHUNK_ROW_COUNT):
        rows = round_detections(table[start : start + _CHUNK_ROW_COUNT]).tolist()
        for image, x, y, width, height, score, label in rows:
            yield (
                f'{{"image_id":{encoded_ids[int(image)]},"category_id":{category_ids[int(label)]},'
                f'"bbox":[{x:.2f},{y:.2f},{width:.2f},{height:.2f}],"score":{score:.7f}}}'
            )


def write_results(path: Path, table: np.ndarray, image_ids: Sequence[int | str], category_ids: Sequence[int]) -> None:
    with write_atomically(path) as scratch, scratch.open('w', encoding='utf-8') as file:
        lines = format_result_lines(table, image_ids, category_ids)
        file.write('[')
        file.writelines((',\n' if index else '') + line for index, line in enumerate(lines))
        file.write(']\n')
