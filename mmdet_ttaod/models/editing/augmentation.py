"""Random zooms and mosaics of labelled images, which precede the transforms of a training view."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from torchvision.ops import box_area

from ...structures.detections import Detections

_PADDING_COLOR = (124, 116, 104)
_MIN_VISIBLE_FRACTION = 0.3  # of a box's area; with less the box is dropped
_MAX_CANVAS_SIDE = 1333
_MOSAIC_CENTER_RANGE = (0.375, 0.625)
# In a mosaic, an image is reduced until its median object has this fraction of the canvas's side, and fits a cell.
_MAX_MOSAIC_OBJECT_SIDE, _MIN_MOSAIC_ZOOM = 0.45, 0.5
LabelledPixels = tuple[np.ndarray, Detections]  # an (H, W, 3) uint8 image and its normalized boxes


def _compute_canvas_size(image: np.ndarray) -> np.ndarray:
    """(width, height). A small image is enlarged, so that a zoom below 1 keeps its detail."""
    size = np.array(image.shape[1::-1])
    return np.maximum(size * min(2, _MAX_CANVAS_SIDE / size.max()), 8).round().astype(int)


def _draw_zoom(zoom_range: Sequence[float]) -> float:
    return float(np.exp(np.random.uniform(*np.log(zoom_range))))


def _draw_origin(targets: Detections, image_size: np.ndarray, window_size: np.ndarray) -> np.ndarray:
    """The (x, y) of a window around a random object, with equal odds for each class, or around the whole image."""
    low, high = np.sort([np.zeros(2), image_size - window_size], 0)
    if len(targets):
        odds = 1 / np.bincount(labels := targets.labels.numpy())[labels]
        start, end = targets.boxes[np.random.choice(len(odds), p=odds / odds.sum())].view(2, 2).numpy() * image_size
        low, high = np.sort([end - window_size, start], 0).clip(low, high)
    return np.random.uniform(low, high).round().astype(int)


def _paste_window(canvas: Image.Image, cell: np.ndarray, source: LabelledPixels, zoom: float) -> Detections:
    """Fills the (2, 2) corners `cell` from `source`, stretched to `zoom` times the canvas.

    Returns:
        The boxes, normalized by the canvas. Each score is multiplied by the visible fraction of its box.
    """
    (image, targets), size = source, np.maximum(np.array(canvas.size) * zoom, 1).round().astype(int)
    origin = _draw_origin(targets, size, cell[1] - cell[0])
    start, end = np.maximum(origin, 0), np.minimum(origin + cell[1] - cell[0], size)
    region = (np.array([start, end]) / size * image.shape[1::-1]).ravel().tolist()
    window = Image.fromarray(image).resize((end - start).tolist(), Image.Resampling.BICUBIC, region)
    canvas.paste(window, (cell[0] + start - origin).tolist())
    boxes = targets.boxes * torch.tensor(size).repeat(2) + torch.tensor(cell[0] - origin).repeat(2)
    clipped = boxes.clamp(*torch.tensor(cell).float().repeat(1, 2))
    visible_fraction = box_area(clipped) / box_area(boxes)
    pasted = Detections(clipped / torch.tensor(canvas.size * 2), targets.labels, targets.scores * visible_fraction)
    return pasted[visible_fraction > _MIN_VISIBLE_FRACTION]


def zoom_image(source: LabelledPixels, zoom_range: Sequence[float]) -> LabelledPixels:
    """A random window at a log-uniform magnification within `zoom_range`. Below 1, the image is padded."""
    size = _compute_canvas_size(source[0])
    canvas = Image.new('RGB', size.tolist(), _PADDING_COLOR)
    targets = _paste_window(canvas, np.array([(0, 0), size]), source, _draw_zoom(zoom_range))
    return np.array(canvas), targets


def build_mosaic(sources: Sequence[LabelledPixels], zoom_range: Sequence[float]) -> LabelledPixels:
    """A 2 x 2 grid of windows from four `sources`. Unlike in mmdet's `Mosaic`, objects keep about their size."""
    size = _compute_canvas_size(sources[0][0])
    canvas, parts = Image.new('RGB', size.tolist(), _PADDING_COLOR), []
    edges = np.array([(0, 0), size * np.random.uniform(*_MOSAIC_CENTER_RANGE, 2), size]).astype(int)
    for (row, column), source in zip(np.ndindex(2, 2), sources, strict=True):
        boxes, zoom = source[1].boxes, _draw_zoom(zoom_range)
        if len(boxes):
            object_side = (boxes[:, 2:] - boxes[:, :2]).amax(1).median().item()
            zoom = min(zoom, max(_MAX_MOSAIC_OBJECT_SIDE / object_side, _MIN_MOSAIC_ZOOM))
        cell = np.column_stack([edges[column : column + 2, 0], edges[row : row + 2, 1]])
        parts.append(_paste_window(canvas, cell, source, zoom))
    fields = (torch.cat([getattr(part, name) for part in parts]) for name in ('boxes', 'labels', 'scores'))
    return np.array(canvas), Detections(*fields)
