"""CVAT's own XML format for images: one file for a task or a project."""

import math
import re
from collections import defaultdict
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

from ...utils.errors import require
from .annotations import Annotations, ImageAnnotation, SplitReaders, get_polygon_box, parse_size
from .parsing import report_parse_errors, to_posix_path
from .splits import UNSPLIT

CVAT_ROOT_TAG = 'annotations'
_SHAPE_TAGS = ('box', 'polygon', 'ellipse', 'mask')


def find_cvat_splits(path: Path) -> SplitReaders:
    """Return a reader for each subset of the file."""
    with report_parse_errors(path):
        root = ElementTree.parse(path).getroot()
    require(root.find('track') is None, f'{path} holds video tracks. Export the task as "CVAT for images".')
    elements_by_subset = defaultdict(list)
    for element in root.iterfind('image'):
        elements_by_subset[element.get('subset') or root.findtext('meta/*/subset') or UNSPLIT].append(element)
    require(elements_by_subset, f'{path} has no images.')
    return {subset: partial(_read_subset, path, root, elements) for subset, elements in elements_by_subset.items()}


def _read_subset(path: Path, root: ElementTree.Element, elements: list[ElementTree.Element]) -> Annotations:
    images = []
    for element in elements:
        with report_parse_errors(f'the image {element.get("name")} of {path}'):
            size = parse_size(element.get('width'), element.get('height'))
            image = ImageAnnotation(to_posix_path(element.attrib['name']), path, size=size)
            for shape in element:
                if shape.tag in _SHAPE_TAGS:
                    _add_shape(image, shape)
        images.append(image)
    declared = [(name.text or '').strip() for name in root.iterfind('meta/*/labels/label/name')]
    used = sorted({shape.get('label', '').strip() for shape in root.iterfind('image/*') if shape.tag in _SHAPE_TAGS})
    categories = {name: number for number, name in enumerate(dict.fromkeys(filter(None, declared + used)), 1)}
    return Annotations(path, path.parent, categories, images, has_own_ids=False)


def _add_shape(image: ImageAnnotation, shape: ElementTree.Element) -> None:
    def get_numbers(*names: str) -> list[float]:
        return [float(shape.attrib[name]) for name in names]

    label, rotation = shape.attrib['label'].strip(), float(shape.get('rotation') or 0)
    if shape.tag == 'box':
        image.add_box(label, get_polygon_box(get_numbers('xtl', 'ytl', 'xbr', 'ybr')), rotation=rotation)
    elif shape.tag == 'polygon':
        image.add_box(label, get_polygon_box([float(value) for value in re.split('[,;]', shape.attrib['points'])]))
    elif shape.tag == 'mask':
        image.add_box(label, get_numbers('left', 'top', 'width', 'height'))
    else:
        x, y, radius_x, radius_y = get_numbers('cx', 'cy', 'rx', 'ry')
        cos, sin = math.cos(math.radians(rotation)), math.sin(math.radians(rotation))
        half_width, half_height = math.hypot(radius_x * cos, radius_y * sin), math.hypot(radius_x * sin, radius_y * cos)
        image.add_box(label, [round(v, 2) for v in (x - half_width, y - half_height, 2 * half_width, 2 * half_height)])
