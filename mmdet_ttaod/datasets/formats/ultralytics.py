"""YOLO data sets that a `data.yaml` describes, as Ultralytics, Roboflow and CVAT write it."""

import math
import os
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from ...utils.errors import InputError, require
from .annotations import Annotations, SplitReaders
from .parsing import list_entries, report_parse_errors, to_posix_path
from .splits import get_directory_kind, get_split_kind, match_split
from .yolo_labels import YoloReader, get_path_ends, is_split_present

YAML_SUFFIXES = ('.yaml', '.yml')
_NON_SPLIT_KEYS = ('path', 'names', 'nc', 'download', 'kpt_shape', 'flip_idx', 'channels')
_YAML_NULLS = ('', '~', 'null', 'None')


def find_description(files: list[Path]) -> Path | None:
    """Return `data.yaml` or `dataset.yaml` among `files`, else the only YAML file that has class names."""
    candidates = [path for path in files if path.suffix.lower() in YAML_SUFFIXES]
    paths = [path for path in candidates if path.stem.lower() in ('data', 'dataset')]
    paths = paths or [path for path in candidates if b'\nnames:' in b'\n' + path.read_bytes()]
    require(len(paths) <= 1, f'Name one of these YAML files with --data: {", ".join(map(str, paths))}.')
    return paths[0] if paths else None


def find_ultralytics_splits(path: Path) -> SplitReaders:
    """Return a reader for each split that the file lists, and for each split directory that it omits."""
    with report_parse_errors(path):
        content = yaml.load(path.read_bytes(), yaml.BaseLoader) or {}  # keeps a class named "no" or "1.10" as text
        require(isinstance(content, dict), f'{path} must be a YAML mapping with the keys names and val.')
        names = _read_names(path, content)
        keypoint_value_count = math.prod(map(int, content.get('kpt_shape') or [0]))
        root = path.parent / to_posix_path(content.get('path') or '.')
        root = root if os.path.isdir(root) else path.parent
        splits = {}
        for key, value in content.items():
            values = value if isinstance(value, list) else [value]
            locations = [item for item in values if isinstance(item, str) and item not in _YAML_NULLS]
            is_split = get_split_kind(key) or any(os.path.exists(root / to_posix_path(item)) for item in locations)
            if locations and is_split and key not in _NON_SPLIT_KEYS:
                splits[key] = locations
    for parent in filter(Path.is_dir, (root, root / 'images')):
        for directory in filter(Path.is_dir, list_entries(parent)):
            kind, has_images = get_directory_kind(directory.name), (directory / 'images').is_dir()
            if (kind or has_images) and not match_split(splits, kind or directory.name):
                splits[directory.name] = [(directory / ('images' * has_images)).relative_to(root).as_posix()]
    require(splits, f'{path} names no train, val or test images.')
    reader = YoloReader(path, root, names, keypoint_value_count, ignore_orphans=True)
    return {name: partial(_read_split, reader, splits, name) for name in splits}


def _read_names(path: Path, content: dict[str, Any]) -> dict[int, str]:
    listed = content['names']
    if isinstance(listed, str):
        require(',' not in listed, f'names in {path} is one text, {listed!r}. Did you mean names: [{listed}]?')
        listed = [listed]
    pairs = list(listed.items() if isinstance(listed, dict) else enumerate(listed))
    for key, name in pairs:
        require(isinstance(name, str) and name.strip(), f'The name of class {key} in {path} is empty or not a text.')
    class_count = int(content.get('nc') or len(pairs))
    require(class_count == len(pairs), f'{path} has nc: {class_count}, but {len(pairs)} names.')
    return {int(key): name.strip() for key, name in pairs}


def _read_split(reader: YoloReader, splits: dict[str, list[str]], split: str) -> Annotations:
    locations = []
    all_written = {item for items in splits.values() for item in items}
    for written in splits[split]:
        location, is_as_written = _resolve_location(reader, written)
        if location is None or (
            not is_as_written
            and any(_resolve_location(reader, other)[0] == location for other in all_written - {written})
        ):
            raise InputError(
                f'{reader.source} names {written} for the split {split!r}, which does not exist. '
                'Correct the path, or choose another split with --split.'
            )
        locations.append(location)
    return reader.read(locations)


def _resolve_location(reader: YoloReader, written: str) -> tuple[Path | None, bool]:
    """Return the directory or list file, and whether it exists as written.

    A path from another computer is matched by its longest end that exists in the data set. The end must keep the
    split's directory: `images` does not stand for `/data/val/images`.
    """
    path = to_posix_path(written)
    if is_split_present(location := Path(os.path.abspath(reader.root / path))):
        return location, True
    required_parts = {part for part in path.parts[-2:] if get_directory_kind(part)}
    for end in get_path_ends(path):
        candidates = {Path(os.path.abspath(base / end)) for base in (reader.root, reader.source.parent)}
        if required_parts <= set(end.parts) and (existing := sorted(filter(is_split_present, candidates))):
            require(len(existing) == 1, f'{written} in {reader.source} could be {existing[0]} or {existing[-1]}.')
            return existing[0], False
    return None, False
