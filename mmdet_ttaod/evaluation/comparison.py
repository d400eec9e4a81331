"""Records how the detections of an adapted model differ from the frozen model's, without ground truth."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment
from torchvision.ops import box_iou

from ..structures.detections import Detections
from ..utils.errors import require
from ..utils.storage import write_text
from ..visualization.drawing import draw_detections, save_image
from .comparison_log import LOG_PATH, LOG_VERSION, MATCH_IOU, SIDES, get_picture_path, select_most_changed

_PICTURE_HEIGHT = 480


class ComparedImage(NamedTuple):
    id: int
    name: str
    image: np.ndarray  # (H, W, 3) uint8 RGB
    frozen: Detections  # normalized, and filtered to the boxes that a picture shows
    adapted: Detections


def count_box_changes(frozen: Detections, adapted: Detections) -> dict[str, list[list[int]]]:
    """Match boxes of equal class one to one, at an IoU of at least `MATCH_IOU`.

    Returns:
        [label, count] pairs of the matched (`kept`), only adapted (`gained`) and only frozen (`lost`) boxes.
    """
    frozen, adapted = frozen.to('cpu'), adapted.to('cpu')
    # A box without area has an IoU of NaN with itself.
    overlaps = (box_iou(frozen.boxes, adapted.boxes) >= MATCH_IOU) | (frozen.boxes[:, None] == adapted.boxes).all(2)
    is_match = (overlaps & (frozen.labels[:, None] == adapted.labels)).numpy()
    rows, columns = linear_sum_assignment(is_match, maximize=True)
    rows, columns = rows[is_match[rows, columns]], columns[is_match[rows, columns]]
    labels = dict(
        kept=frozen.labels.numpy()[rows],
        gained=np.delete(adapted.labels.numpy(), columns),
        lost=np.delete(frozen.labels.numpy(), rows),
    )
    return {key: np.column_stack(np.unique(value, return_counts=True)).tolist() for key, value in labels.items()}


class ComparisonWriter:
    """Writes the comparison log of `ttaod run --baseline`, and pictures of the images that changed most.

    Args:
        work_dir: The run's work directory.
        class_names: The name of each label.
        save_pictures: If False, no pixels are written.
        state: A `state_dict()` to resume from. Whatever was written after it is discarded.
    """

    def __init__(
        self,
        work_dir: Path,
        class_names: Sequence[str],
        save_pictures: bool = True,
        state: Mapping[str, Any] | None = None,
    ) -> None:
        self.work_dir, self.class_names, self.save_pictures = work_dir, class_names, save_pictures
        self.path = work_dir / LOG_PATH
        self.most_changed: list[dict[str, Any]] = list(state['most_changed']) if state else []
        if state:
            require(self.path.stat().st_size >= state['size'], f'{self.path} is cut short, so the run cannot resume.')
            os.truncate(self.path, state['size'])
        else:
            write_text(self.path, json.dumps(dict(format_version=LOG_VERSION, classes=list(class_names))) + '\n')
        self._remove_unused_pictures()

    def write_batch(
        self, images: Sequence[ComparedImage], counts: Mapping[str, float], seconds: float, frozen_seconds: float
    ) -> None:
        """Append one batch.

        Args:
            images: The batch's images and their detections.
            counts: What `Adapter.adapt_step` returned for the batch.
            seconds: The time that the method took to predict and adapt.
            frozen_seconds: The time that the frozen detector took to predict.
        """
        records = [dict(id=item.id, name=item.name, **count_box_changes(item.frozen, item.adapted)) for item in images]
        counts = {name: count for name, count in counts.items() if count and name != 'loss'}
        with self.path.open('a', encoding='utf-8', newline='') as file:
            file.write(
                json.dumps(dict(images=records, counts=counts, seconds=seconds, frozen_seconds=frozen_seconds)) + '\n'
            )
        if not self.save_pictures:
            return
        self.most_changed = select_most_changed([*self.most_changed, *records])
        selected = [item for item, record in zip(images, records, strict=True) if record in self.most_changed]
        for item in selected:
            height = min(max(len(item.image), _PICTURE_HEIGHT // 2), _PICTURE_HEIGHT)
            for side in SIDES:
                picture = draw_detections(item.image, getattr(item, side), self.class_names, height)
                save_image(picture, get_picture_path(self.work_dir, item.id, side))
        if selected:
            self._remove_unused_pictures()

    def state_dict(self) -> dict[str, Any]:
        """Flush the log to disk, and return the JSON values that resume it from here."""
        with self.path.open('ab') as file:
            os.fsync(file.fileno())
            return dict(size=file.tell(), most_changed=self.most_changed)

    def _remove_unused_pictures(self) -> None:
        for side in SIDES:
            used = {get_picture_path(self.work_dir, record['id'], side) for record in self.most_changed}
            for path in set(self.path.parent.glob(f'[0-9]*-{side}.jpg')) - used:
                path.unlink()
