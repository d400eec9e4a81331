"""One reader for each annotation format, and `read_annotations`, which selects the format and the split."""

import os
from functools import partial
from pathlib import Path

from ...utils.errors import InputError, format_truncated_list, require
from ..labelled import LabelledSet
from .annotations import Annotations, SplitReaders
from .coco import find_coco_splits, get_coco_split, read_coco
from .cvat import CVAT_ROOT_TAG, find_cvat_splits
from .darknet import find_darknet_splits, is_names_file
from .image_locator import locate_images
from .parsing import find_subdirectory, list_entries, read_xml_root_tag
from .splits import UNSPLIT, Purpose, get_directory_kind, match_split, select_split
from .ultralytics import YAML_SUFFIXES, find_description, find_ultralytics_splits
from .voc import find_voc_splits

_VOC = 'VOC'


def read_labelled(path: str | Path, images: str | Path | None = None, split: str | None = None) -> LabelledSet:
    """Read the split `split` of the data at `path`, with all its classes, and its images from `images` if given."""
    return locate_images(read_annotations(path, split), images)


def read_annotations(
    path: str | Path, split: str | None = None, purpose: Purpose = 'scoring', voc_offset: int = 0
) -> Annotations:
    """Read the labels of one split, without opening an image.

    Args:
        path: An annotation file, or a directory in COCO, CVAT, VOC or YOLO layout.
        split: The split, which must exist. See `select_split` for the default.
        purpose: What the labels are for.
        voc_offset: Subtracted from the coordinates of VOC XML files.
    """
    path, split = Path(path).expanduser(), str(split) if split else None
    require(path.exists(), f'There is no data at {path}. Point --data at it; docs/benchmarks.md says where to get it.')
    annotations = _read_path(path, split, purpose, voc_offset).merge_letter_case()
    annotations.check_pixel_units()
    return annotations


def _read_path(path: Path, split: str | None, purpose: Purpose, voc_offset: int) -> Annotations:
    format_name, readers = _detect_file(path, voc_offset) if path.is_file() else _detect_directory(path, voc_offset)
    if not readers:
        return _read_subdirectory(path, split, purpose, voc_offset)
    directory_name = Path(os.path.abspath(path.parent if path.is_file() else path)).name
    if list(readers) == [UNSPLIT] and (get_directory_kind(directory_name) or directory_name == split):
        readers, purpose = {directory_name: readers[UNSPLIT]}, 'scoring'  # The path names the split.
    elif path.suffix.lower() == '.json':
        purpose = 'scoring'  # Likewise.
    return _read_split(path, readers, split, purpose, prefer_test=format_name == _VOC)


def _read_split(
    path: Path, readers: SplitReaders, split: str | None, purpose: Purpose, prefer_test: bool
) -> Annotations:
    name = select_split(path, readers, split, purpose, prefer_test)
    annotations = readers[name]()
    annotations.split = name or annotations.split
    return annotations


def _detect_file(path: Path, voc_offset: int) -> tuple[str, SplitReaders]:
    suffix = path.suffix.lower()
    if suffix == '.json':
        return 'COCO', {get_coco_split(path): partial(read_coco, path)}
    if suffix in YAML_SUFFIXES:
        return 'YOLO', find_ultralytics_splits(path)
    if suffix == '.xml' and read_xml_root_tag(path) in (CVAT_ROOT_TAG, None):
        return 'CVAT', find_cvat_splits(path)
    if is_names_file(path) and (readers := find_darknet_splits(path.parent, path)):
        return 'YOLO', readers
    raise InputError(
        f'{path} does not describe a data set. --data takes a COCO .json, a CVAT .xml, a YOLO .yaml, '
        'the class names beside YOLO labels, or a directory.'
    )


def _detect_directory(root: Path, voc_offset: int) -> tuple[str, SplitReaders]:
    """Return the format and the splits of the labels in `root`. There are no splits if it has no labels."""
    files = list(filter(Path.is_file, list_entries(root)))
    if description := find_description(files):
        return 'YOLO', find_ultralytics_splits(description)
    if annotation_directory := find_subdirectory(root, 'annotations'):
        files += filter(Path.is_file, list_entries(annotation_directory))
    xml_files = [path for path in files if path.suffix.lower() == '.xml']
    formats = {
        _VOC: find_voc_splits(root, voc_offset),
        'COCO': find_coco_splits(files),
        'YOLO': find_darknet_splits(root),
    }
    if not formats[_VOC] and (paths := [path for path in xml_files if read_xml_root_tag(path) == CVAT_ROOT_TAG]):
        require(len(paths) == 1, f'Name one of these CVAT files with --data: {format_truncated_list(paths)}.')
        formats['CVAT'] = find_cvat_splits(paths[0])
    detected = [(name, readers) for name, readers in formats.items() if readers]
    require(
        len(detected) <= 1,
        f'{root} has labels in several formats: {", ".join(name for name, _ in detected)}. '
        'Point --data at the COCO file, the YOLO class names, or a directory that has only the VOC files.',
    )
    return detected[0] if detected else ('', {})


def _read_subdirectory(root: Path, split: str | None, purpose: Purpose, voc_offset: int) -> Annotations:
    """Read a directory whose labels are in subdirectories: one for each split, or one that an archive unpacked to."""
    entries = list_entries(root)
    subdirectories = {entry.name: entry for entry in entries if entry.is_dir()}
    for name in ('VOCdevkit', 'VOC2007'):
        if name in subdirectories:
            return _read_path(subdirectories[name], split, purpose, voc_offset)
    if any(map(get_directory_kind, subdirectories)) or (split and match_split(subdirectories, split)):
        readers: SplitReaders = {
            name: partial(_read_path, path, None, 'scoring', voc_offset) for name, path in subdirectories.items()
        }
        return _read_split(root, readers, split, purpose, prefer_test=False)
    if len(entries) == len(subdirectories) == 1 and not entries[0].is_symlink():
        return _read_path(entries[0], split, purpose, voc_offset)
    if readers := find_voc_splits(root, voc_offset, recursive=True):
        return _read_split(root, readers, split, purpose, prefer_test=True)
    raise InputError(
        f'{root} has no COCO, CVAT, VOC or YOLO labels (it has '
        f'{format_truncated_list(entry.name for entry in entries) or "nothing"}). '
        'For unlabelled images, use `ttaod run`.'
    )
