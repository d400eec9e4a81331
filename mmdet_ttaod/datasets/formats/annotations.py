"""The labels of one split as a reader returns them, before any image is opened."""

import math
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from ...utils.errors import InputError, format_suggestion, format_truncated_list, require
from ..labelled import Box
from ..vocabulary import normalize_class_name
from .splits import UNSPLIT


@dataclass
class ImageAnnotation:
    """The labels of one image.

    Attributes:
        name: The image's path, absolute or relative to `Annotations.directory`.
        source: The file that holds the labels.
        id: The image's id, in formats that have one.
        size: The stated (width, height), if any.
        has_suffix: Whether `name` includes the file's suffix.
        fallback_name: A file name to try if no file fits `name`.
        is_normalized: Whether the boxes are fractions of the image size, not pixels.
    """

    name: PurePosixPath
    source: Path
    id: int | str | None = None
    size: tuple[int, int] | None = None
    has_suffix: bool = True
    fallback_name: str | None = None
    is_normalized: bool = False
    boxes: list[Box] = field(default_factory=list)

    @cached_property
    def parts(self) -> tuple[str, ...]:
        """The parts of `name` that can be joined to a directory without leaving it."""
        return tuple(part for part in self.name.parts if part not in ('/', '//', '..') and not part.endswith(':'))

    def describe(self) -> str:
        return f'{self.name} in {self.source}' if self.id is None else f'image id {self.id} of {self.source}'

    def add_box(self, label: str, xywh: Sequence[Any], ignored: bool = False, rotation: float = 0) -> None:
        """Add a box. One that is rotated by `rotation` degrees about its center becomes its enclosing box."""
        if isinstance(xywh, str) or len(xywh) != 4:
            raise ValueError(f'a box is a list of four numbers; got {str(xywh)[:60]}')
        x, y, width, height = map(float, xywh)
        if not all(map(math.isfinite, (x, y, width, height, rotation))):
            raise ValueError(f'the box {list(xywh)} is not finite')
        box = (min(x, x + width), min(y, y + height), abs(width), abs(height))
        if rotation:
            cos, sin = abs(math.cos(math.radians(rotation))), abs(math.sin(math.radians(rotation)))
            outer_width, outer_height = box[2] * cos + box[3] * sin, box[2] * sin + box[3] * cos
            left, top = x + (width - outer_width) / 2, y + (height - outer_height) / 2
            box = (round(left, 2), round(top, 2), round(outer_width, 2), round(outer_height, 2))
        self.boxes.append(Box(label, box, ignored))


def parse_size(width: Any, height: Any) -> tuple[int, int] | None:
    """Return the stated image size, or None if a side is missing or zero."""
    size = (round(float(str(width or '').strip() or 0)), round(float(str(height or '').strip() or 0)))
    return size if all(size) else None


def get_polygon_box(coordinates: Sequence[float]) -> tuple[float, float, float, float]:
    """Return the (x, y, width, height) that encloses the points `x1, y1, x2, y2, ...`."""
    x, y = min(coordinates[::2]), min(coordinates[1::2])
    return x, y, max(coordinates[::2]) - x, max(coordinates[1::2]) - y


@dataclass
class Annotations:
    """The labels of one split, with the images in name order.

    Attributes:
        source: The annotation file or directory.
        directory: The directory that image names are relative to.
        categories: The data's own id for each class name, in label order.
        images: The labels of each image.
        split: The split's name.
        has_own_ids: If false, classes are numbered from 1 in the order in which they are selected.
    """

    source: Path
    directory: Path
    categories: dict[str, int]
    images: list[ImageAnnotation]
    split: str = UNSPLIT
    has_own_ids: bool = True

    def __post_init__(self) -> None:
        require(self.images, f'{self.source} has no images.')
        for image in self.images:
            require(image.parts, f'{image.source} has an image without a file name.')
        # The dot stands for a missing suffix, so that `a-1` precedes `a` as `a-1.jpg` precedes `a.jpg`.
        root = self.directory.absolute()
        self.images.sort(key=lambda image: (f'{root / image.name}' + '.' * (not image.has_suffix)).split(os.sep))

    def check_pixel_units(self) -> None:
        """Refuse a format with pixel coordinates whose boxes are all fractions of the image."""
        boxes = [box.xywh for image in self.images if not image.is_normalized for box in image.boxes]
        if any(width and height for _, _, width, height in boxes) and max(map(max, boxes)) <= 1.01:
            raise InputError(
                f'Every box of {self.source} lies within one pixel, such as {list(boxes[0])}. The coordinates look '
                'normalized (fractions of the image), but this format takes pixels. Multiply them by the image size.'
            )

    def find_unmatched_names(self, names: Iterable[str]) -> list[str]:
        known = set(map(normalize_class_name, self.categories))
        return [name for name in names if normalize_class_name(str(name)) not in known]

    def check_class_names(self, names: Sequence[str]) -> None:
        """Refuse a name that matches no class of the data, and two names for one class."""
        for name in self.find_unmatched_names(names):
            words = name.split()
            is_list = len(words) > 1 and not self.find_unmatched_names(words)
            phrases = [known for known in self.categories if name.lower() in normalize_class_name(known).split()]
            hint = format_suggestion(name, self.categories) or ''.join(f' Did you mean "{p}"?' for p in phrases[:1])
            raise InputError(
                f'The class {name!r} is not in {self.source}.'
                + (f' Did you mean --classes {name}, without quotes?' if is_list else hint)
                + f' Its classes are: {format_truncated_list(self.categories, 20)}.'
                ' To describe a class in other words, use --prompt NAME=TEXT.'
            )
        require(
            len({name.casefold() for name in names}) == len(names),
            f'Names that differ only in letter case are one class in labelled data; got {list(names)}.',
        )

    def is_covered_by(self, names: Iterable[str]) -> bool:
        return set(map(normalize_class_name, self.categories)) <= set(map(normalize_class_name, names))

    def merge_letter_case(self) -> 'Annotations':
        """Return the labels with one class, the first, for all spellings that differ only in letter case."""
        spellings: dict[str, str] = {}
        for name in self.categories:
            spellings.setdefault(name.casefold(), name)
        return self if len(spellings) == len(self.categories) else self.select_classes(list(spellings.values()))

    def select_classes(self, names: Sequence[str]) -> 'Annotations':
        """Return the labels for the classes `names`, matched by name. Boxes of other classes are left out."""
        by_case = {name.casefold(): name for name in names}
        by_key = {normalize_class_name(name): name for name in names}
        new_names, ids = {}, dict[str, int]()
        for old_name, category_id in self.categories.items():
            if new_name := by_case.get(old_name.casefold()) or by_key.get(normalize_class_name(old_name)):
                new_names[old_name] = new_name
                ids.setdefault(new_name, category_id)
        unused_ids = iter(range(max(self.categories.values(), default=0) + 1, 2**63))
        categories = {
            name: number if not self.has_own_ids else ids[name] if name in ids else next(unused_ids)
            for number, name in enumerate(names, 1)
        }
        images = [
            replace(image, boxes=[b._replace(label=new_names[b.label]) for b in image.boxes if b.label in new_names])
            for image in self.images
        ]
        return replace(self, categories=categories, images=images)


def index_categories(names: Iterable[tuple[int, str]]) -> dict[str, int]:
    """Return the lowest id of each name among the (id, name) pairs, in id order."""
    categories: dict[str, int] = {}
    for category_id, name in sorted(names):
        categories.setdefault(name, category_id)
    return categories


SplitReaders = dict[str, Callable[[], Annotations]]  # for each split of a data set, the function that reads it
