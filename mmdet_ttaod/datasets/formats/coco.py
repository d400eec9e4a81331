"""COCO JSON, as COCO, LVIS, Roboflow, CVAT and Label Studio write it."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from ...utils.errors import InputError, require
from ..vocabulary import normalize_class_name
from .annotations import Annotations, ImageAnnotation, SplitReaders, get_polygon_box, index_categories, parse_size
from .parsing import report_parse_errors, to_posix_path
from .splits import UNSPLIT, get_split_kind

_PLACEHOLDER_CATEGORY = 'DUMMY_CLS'  # of CD-FSOD


def find_coco_splits(files: Iterable[Path]) -> SplitReaders:
    """Return a reader for each COCO file among `files`. Files named `instances*.json` exclude all others."""
    candidates = [path for path in files if path.suffix.lower() == '.json']
    paths = [path for path in candidates if path.name.startswith('instances')] or list(
        filter(_is_coco_file, candidates)
    )
    names = [get_coco_split(path) if len(paths) == 1 else path.stem.removeprefix('instances_') for path in paths]
    require(len(set(names)) == len(names), f'Name one of these COCO files with --data: {", ".join(map(str, paths))}.')
    return {name: partial(read_coco, path) for name, path in zip(names, paths, strict=True)}


def get_coco_split(path: Path) -> str:
    """Return the split that the file's name states."""
    is_named = path.name.startswith('instances_') or get_split_kind(path.stem)
    return path.stem.removeprefix('instances_') if is_named else UNSPLIT


def _is_coco_file(path: Path) -> bool:
    """Return whether the file has COCO's keys. It need not be valid, so that the reader reports a damaged file."""
    if path.name == 'images.json' and path.with_name('predictions.json').exists():
        return False  # The image list of `ttaod run`, which has no boxes.
    content = path.read_bytes().replace(b'\0', b'')
    return b'"images"' in content and (b'"annotations"' in content or b'"categories"' in content)


def read_coco(path: Path) -> Annotations:
    # A CD-FSOD shot file is drawn from the training split, and lists an image once for each of its boxes.
    is_shot_file = bool(re.fullmatch(r'\d+_shot', path.stem))
    with report_parse_errors(path):
        try:
            content = json.loads(path.read_bytes())
        except json.JSONDecodeError as error:
            raise InputError(f'{path} is not valid JSON: {error}') from error
        require(
            isinstance(content, dict), f'{path} is a list, like COCO results. Annotations have images and categories.'
        )
        entries = list(_remove_repeats(content.get('annotations') or []))
        names = _read_categories(path, content['categories'], {int(entry['category_id']) for entry in entries})
        image_by_id, images = dict[str, ImageAnnotation](), dict[object, ImageAnnotation]()
        for entry in _remove_repeats(content['images']):
            require(str(entry['id']) not in image_by_id, f'{path} gives two images the id {entry["id"]}.')
            size = parse_size(entry.get('width'), entry.get('height'))
            image = ImageAnnotation(_get_image_name(entry), path, entry['id'], size)
            image_by_id[str(image.id)] = images.setdefault(image.name if is_shot_file else image.id, image)
    for number, entry in enumerate(entries, 1):
        with report_parse_errors(f'annotation {number} of {path}'):
            image_id, category_id = str(entry['image_id']), int(entry['category_id'])
            require(
                image_id in image_by_id, f'Annotation {number} of {path} is for image {image_id}, which is not listed.'
            )
            require(
                category_id in names, f'Annotation {number} of {path} has category {category_id}, which is not listed.'
            )
            attributes = entry.get('attributes')
            rotation = float(attributes.get('rotation') or 0) if isinstance(attributes, dict) else 0
            is_crowd = bool(int(entry.get('iscrowd') or 0))
            image_by_id[image_id].add_box(names[category_id], _get_box(entry), is_crowd, rotation)
    split = 'train' if is_shot_file else get_coco_split(path)
    return Annotations(path, path.parent, index_categories(names.items()), list(images.values()), split)


def _remove_repeats(entries: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Yield the entries, except those that repeat an earlier one with the same id in every field."""
    first_by_id: dict[Any, dict[str, Any]] = {}
    for entry in entries:
        first = first_by_id.setdefault(entry['id'], entry) if 'id' in entry else entry
        if first is entry or first != entry:
            yield entry


def _read_categories(path: Path, entries: list[dict[str, Any]], used_ids: set[int]) -> dict[int, str]:
    """Return the name of each category id, without unused placeholder categories."""
    entries = list(_remove_repeats(entries))
    names = {int(entry['id']): '' if entry['name'] is None else str(entry['name']).strip() for entry in entries}
    require(all(names.values()), f'{path} has a category without a name.')
    require(len(names) == len(entries), f'{path} gives two categories the same id.')
    parents = [normalize_class_name(str(entry.get('supercategory'))) for entry in entries]
    child_counts = Counter(parents)
    for (category_id, name), parent in zip(list(names.items()), parents, strict=True):
        # Roboflow lists the common supercategory of the classes as a category. It may share a class's name.
        key = normalize_class_name(name)
        is_root = parent != key and child_counts[key] == len(entries) - 1
        if len(entries) > 1 and category_id not in used_ids and (is_root or name == _PLACEHOLDER_CATEGORY):
            del names[category_id]
    return names


def _get_image_name(entry: dict[str, Any]) -> PurePosixPath:
    if 'file_name' not in entry and 'coco_url' in entry:  # LVIS: http://images.cocodataset.org/val2017/a.jpg
        return PurePosixPath(*entry['coco_url'].split('/')[-2:])
    return to_posix_path(entry['file_name'])


def _get_box(entry: dict[str, Any]) -> Any:
    """Return `bbox`, or the box that encloses `segmentation` where `bbox` is absent or all zero."""
    segmentation = entry.get('segmentation')
    if any(entry.get('bbox') or ()) or not segmentation:
        return entry['bbox']
    if isinstance(segmentation, dict):
        from pycocotools import mask

        is_compressed = isinstance(segmentation['counts'], str)
        return mask.toBbox(segmentation if is_compressed else mask.frPyObjects(segmentation, *segmentation['size']))
    polygons = segmentation if isinstance(segmentation[0], list) else [segmentation]
    coordinates = [float(value) for polygon in polygons for value in polygon]
    return get_polygon_box(coordinates) if coordinates else entry['bbox']
