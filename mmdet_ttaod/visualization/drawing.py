"""Draws detections, and arranges pictures in a contact sheet."""

from collections import Counter
from collections.abc import Sequence
from colorsys import hsv_to_rgb
from functools import lru_cache
from pathlib import Path

import numpy as np
from matplotlib import get_data_path
from PIL import Image, ImageDraw, ImageFont

from ..structures.detections import Detections
from ..utils.storage import write_atomically

_GAP = 6
# With more boxes than this, captions would hide the objects, so a legend replaces them.
_MAX_CAPTIONED_BOXES = 25
_MAX_CAPTION_AREA = 0.05  # of the picture. Once captions cover this much, the lower-scoring boxes get none.
_MAX_NAME_LENGTH = 40
Rectangle = tuple[float, float, float, float]  # (x1, y1, x2, y2) in pixels


@lru_cache
def _load_font(size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(Path(get_data_path(), 'fonts', 'ttf', 'DejaVuSans.ttf'), size)


def draw_detections(
    image: np.ndarray, detections: Detections, class_names: Sequence[str], height: int | None = None
) -> Image.Image:
    """Draw boxes in their class's color, with captions that never overlap each other.

    If a box has no caption, a legend gives each class's color and box count.

    Args:
        image: An (H, W, 3) uint8 RGB array, which is not modified.
        detections: Normalized boxes. A score of 1, as in ground truth, is not shown.
        class_names: The name of each label.
        height: Resizes the picture to this height in pixels, and to a width of at most four times that.
    """
    picture = Image.fromarray(image)
    if height:
        picture = picture.resize((min(max(picture.width * height // picture.height, 1), 4 * height), height))
    detections = detections.to('cpu')
    detections = detections[detections.scores.argsort(descending=True, stable=True)]
    boxes, labels = detections.to_pixels(picture.height, picture.width).boxes.tolist(), detections.labels.tolist()
    canvas = _Canvas(picture)
    max_line_width = max(2, min(picture.size) // 250)
    for (x1, y1, x2, y2), label in zip(boxes[::-1], labels[::-1], strict=True):
        line_width = min(max_line_width, max(int(min(x2 - x1, y2 - y1)) // 12, 1))
        x2, y2 = max(x1, x2), max(y1, y2)
        canvas.draw.rectangle((x1 - 1, y1 - 1, x2 + 1, y2 + 1), outline='black')  # for contrast on a bright background
        canvas.draw.rectangle((x1, y1, x2, y2), outline=_get_color(label), width=line_width)
    if len(boxes) <= _MAX_CAPTIONED_BOXES:
        for (x1, y1, _, y2), label, score in zip(boxes, labels, detections.scores.tolist(), strict=True):
            text = _format_name(class_names[label]) + (f' {score:.2f}' if score < 1 else '')
            for y in (y1 - canvas.line_height, y1, y2):  # above, inside or below the box
                if canvas.get_occupied_fraction() > _MAX_CAPTION_AREA or canvas.add_caption(text, label, x1, y):
                    break
    if len(canvas.occupied) < len(boxes):
        canvas.add_legend(
            [(label, f'{count} × {_format_name(class_names[label])}') for label, count in Counter(labels).most_common()]
        )
    return picture


def _get_color(label: int) -> tuple[int, ...]:
    """A bright RGB color. Hues step by the golden angle, so that close labels differ clearly."""
    return tuple(int(255 * channel) for channel in hsv_to_rgb((0.15 + 0.382 * label) % 1, 0.8, 1))


def _format_name(name: str) -> str:
    name = ' '.join(name.split())
    return name if len(name) <= _MAX_NAME_LENGTH else name[: _MAX_NAME_LENGTH - 1] + '…'


class _Canvas:
    """Places captions on a picture, and tracks the area that they occupy."""

    def __init__(self, picture: Image.Image) -> None:
        self.draw, (self.width, self.height) = ImageDraw.Draw(picture), picture.size
        self.font = _load_font(max(12, min(picture.size) // 45))
        self.line_height = sum(self.font.getmetrics())
        self.occupied: list[Rectangle] = []

    def _get_text_width(self, text: str) -> float:
        return self.font.getlength(text) + 4

    def get_occupied_fraction(self) -> float:
        return sum((x2 - x1) * (y2 - y1) for x1, y1, x2, y2 in self.occupied) / (self.width * self.height)

    def add_caption(self, text: str, label: int, x: float, y: float) -> bool:
        """Draw `text` with its top left corner near (x, y). Returns False if it would overlap another caption."""
        width = self._get_text_width(text)
        x, y = max(min(x, self.width - width), 0), max(min(y, self.height - self.line_height), 0)
        if any(x < x2 and x1 < x + width and y < y2 and y1 < y + self.line_height for x1, y1, x2, y2 in self.occupied):
            return False
        self.occupied.append((x, y, x + width, y + self.line_height))
        color = _get_color(label)
        self.draw.rectangle(self.occupied[-1], fill=color)
        luminance = np.dot(color, (0.299, 0.587, 0.114))
        self.draw.text((x + 2, y), text, 'black' if luminance > 140 else 'white', self.font)
        return True

    def add_legend(self, entries: Sequence[tuple[int, str]]) -> None:
        """Draw (label, text) entries along the bottom edge, in at most a fifth of the picture's height."""
        x, y = 0.0, self.height - self.line_height
        for label, text in entries:
            if x and x + self._get_text_width(text) > self.width:
                x, y = 0.0, y - self.line_height
                if y < 0.8 * self.height:
                    break
            self.occupied.clear()  # The legend is drawn over any caption.
            self.add_caption(text, label, x, y)
            x += self._get_text_width(text)


def make_contact_sheet(rows: Sequence[tuple[str, Sequence[Image.Image]]]) -> Image.Image:
    """Arrange (caption, pictures) rows on one white page."""
    caption_height, font = 26, _load_font(16)
    rows = [(' '.join(caption.split()), pictures) for caption, pictures in rows]
    width = max(
        max(sum(picture.width + _GAP for picture in pictures), int(font.getlength(caption)) + _GAP)
        for caption, pictures in rows
    )
    heights = [caption_height + max(picture.height for picture in pictures) + _GAP for _, pictures in rows]
    page = Image.new('RGB', (width + _GAP, sum(heights)), 'white')
    top = 0
    for (caption, pictures), height in zip(rows, heights, strict=True):
        ImageDraw.Draw(page).text((_GAP, top + 4), caption, 'black', font)
        left = _GAP
        for picture in pictures:
            page.paste(picture, (left, top + caption_height))
            left += picture.width + _GAP
        top += height
    return page


def save_image(picture: Image.Image, path: Path) -> None:
    with write_atomically(path) as scratch:
        picture.save(scratch, quality=88)
