"""A labelled data set whose images have been located, the same for every annotation format."""

import hashlib
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from ..utils.errors import require


class Box(NamedTuple):
    label: str
    xywh: tuple[float, ...]  # in pixels
    ignored: bool = False  # a crowd, or marked difficult: a match is neither a true nor a false positive


class ImageFile(NamedTuple):
    """An image without its labels."""

    path: Path
    upright: bool  # whether the labels refer to the image after its EXIF orientation is applied


@dataclass
class LabelledImage:
    id: int | str | None
    file: ImageFile
    width: int
    height: int
    boxes: list[Box] = field(default_factory=list)


@dataclass
class LabelledSet:
    """Labelled images in stream order.

    Attributes:
        source: The annotation file or directory.
        categories: The data's own id for each class name, in label order.
        images: The images. One without an id gets its position, from 1.
    """

    source: Path
    categories: dict[str, int]
    images: list[LabelledImage]

    def __post_init__(self) -> None:
        require(self.images, f'{self.source} has no images.')
        for number, image in enumerate(self.images, 1):
            image.id = number if image.id is None else image.id

    @cached_property
    def digest(self) -> str:
        """A hash of the classes, the images' ids and stems, and the boxes."""
        content = (self.categories, [(image.id, image.file.path.stem, image.boxes) for image in self.images])
        return hashlib.sha256(repr(content).encode()).hexdigest()[:16]
