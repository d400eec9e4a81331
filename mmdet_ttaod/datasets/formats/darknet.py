"""YOLO data sets with a plain list of class names, as Darknet, labelImg, CVAT and Label Studio write them."""

import re
from functools import partial
from pathlib import Path

from ...utils.errors import InputError, require
from ..files import list_files
from .annotations import Annotations, SplitReaders
from .parsing import find_subdirectory, list_entries, read_lines, to_posix_path
from .splits import UNSPLIT, get_directory_kind, match_split
from .yolo_labels import YoloReader, is_label_file


def is_names_file(path: Path) -> bool:
    return path.suffix.lower() in ('.names', '.labels') or path.name.lower() == 'classes.txt'


def find_darknet_splits(root: Path, names_file: Path | None = None) -> SplitReaders:
    """Return a reader for each image list and split directory of `root`, else one for all its images.

    Args:
        root: The data set's directory.
        names_file: The class names. By default the one in `root`, in its `labels` directory or in its parent.
    """
    label_directory = find_subdirectory(root, 'labels')
    for directory in filter(None, (root, label_directory, root.absolute().parent)):
        if not names_file and (paths := list(filter(is_names_file, list_entries(directory)))):
            require(
                len({tuple(read_lines(path)) for path in paths}) == 1,
                f'These lists of class names differ: {", ".join(map(str, paths))}. Name one with --data.',
            )
            names_file = paths[0]
    if not names_file or not any(path != names_file and is_label_file(path) for path in list_files(root)):
        return {}
    if root.absolute().name.lower() == 'labels':
        root, label_directory = root.absolute().parent, root.absolute()
    image_directory = find_subdirectory(root, 'images') or find_subdirectory(root, 'jpegimages') or root / 'images'
    image_directory = image_directory if label_directory else root
    directories = _find_split_directories(root, image_directory, label_directory)
    lists = _find_lists(root, directories)
    splits = {
        name: path for name, path in directories.items() if not match_split(lists, get_directory_kind(name) or name)
    }
    splits |= lists
    if not directories:
        splits[UNSPLIT] = image_directory
    return {name: partial(_read_split, root, names_file, location) for name, location in splits.items()}


def _find_split_directories(root: Path, image_directory: Path, label_directory: Path | None) -> dict[str, Path]:
    """Return the image directory of each split: `obj_NAME_data`, `images/NAME`, `NAME/images` or `NAME`."""
    subdirectories = list(filter(Path.is_dir, list_entries(root)))
    if cvat := {match[1]: path for path in subdirectories if (match := re.fullmatch('obj_(.+)_data', path.name))}:
        return cvat
    if label_directory:
        names = [path.name for path in list_entries(label_directory) if path.is_dir()]
        return {name: image_directory / name for name in names} if any(map(get_directory_kind, names)) else {}
    if not any(get_directory_kind(path.name) for path in subdirectories):
        return {}
    return {path.name: path / 'images' if find_subdirectory(path, 'labels') else path for path in subdirectories}


def _find_lists(root: Path, directories: dict[str, Path]) -> dict[str, Path]:
    """Return the image list of each split: those of a `.data` file, and `NAME.txt`."""
    entries = list_entries(root)
    lists = {}
    for path in (path for path in entries if path.suffix.lower() == '.data' and path.is_file()):
        for key, _, value in (line.partition('=') for line in read_lines(path)):
            list_path = root / to_posix_path(value).name
            if get_directory_kind(key.strip()) and list_path.is_file():
                lists[key.strip()] = list_path
    for path in entries:
        is_list = path.suffix.lower() == '.txt' and (get_directory_kind(path.stem) or path.stem in directories)
        if is_list and path.stem not in lists and not is_label_file(path):
            lists[path.stem] = path
    return lists


def _read_split(root: Path, names_file: Path, location: Path) -> Annotations:
    names = read_lines(names_file, keep_blank=True)
    while names and not names[-1]:
        names.pop()
    if '' in names:
        raise InputError(
            f'Line {names.index("") + 1} of {names_file} is blank, so the ids of the classes after it are ambiguous. '
            'Delete the line, or name that class.'
        )
    return YoloReader(names_file.absolute(), root, dict(enumerate(names))).read([location])
