"""Pascal VOC: the devkit's layout, or a directory of XML files."""

import re
from functools import partial
from pathlib import Path, PurePosixPath
from xml.etree import ElementTree

from ...utils.errors import require
from ..files import list_files
from ..images import has_image_suffix
from .annotations import Annotations, ImageAnnotation, SplitReaders, parse_size
from .cvat import CVAT_ROOT_TAG
from .parsing import find_subdirectory, list_entries, read_lines, read_xml_root_tag, report_parse_errors, to_posix_path
from .splits import UNSPLIT, get_directory_kind

_ROOT_TAG = 'annotation'


def find_voc_splits(root: Path, offset: int = 0, recursive: bool = False) -> SplitReaders:
    """Return a reader for each list in `ImageSets/Main`, else for each split subdirectory, else for all files.

    Args:
        root: The data set's directory, or its `Annotations` directory.
        offset: Subtracted from every coordinate.
        recursive: Whether to accept a directory that has XML files only in its subdirectories.
    """
    directory = root
    if not any(map(_is_voc_file, list_entries(root))):
        directory = find_subdirectory(root, 'annotations') or root
        if directory == root and not recursive:
            return {}
    elif root.absolute().name.lower() == 'annotations':
        root = root.absolute().parent
    paths = [path for path in list_files(directory) if path.suffix.lower() == '.xml']
    if not any(map(_is_voc_file, paths)):
        return {}
    files = {path.relative_to(directory).as_posix()[: -len('.xml')]: path for path in paths}
    read = partial(_read_split, root, directory, files, offset)
    if lists := _find_lists(root):
        return {name: partial(read, path) for name, path in lists.items()}
    subdirectories = {stem.split('/')[0] for stem in files if '/' in stem}
    if any(map(get_directory_kind, subdirectories)):
        return {name: partial(read, f'{name}/') for name in sorted(subdirectories)}
    return {UNSPLIT: partial(read, '')}


def _is_voc_file(path: Path) -> bool:
    """A malformed XML file counts, so that the reader reports it."""
    return path.suffix.lower() == '.xml' and read_xml_root_tag(path) in (_ROOT_TAG, None)


def _find_lists(root: Path) -> dict[str, Path]:
    """Return the lists of `ImageSets/Main`, without those of single classes, such as `cat_val` beside `val`."""
    image_sets = find_subdirectory(root, 'imagesets')
    directory = image_sets and (find_subdirectory(image_sets, 'main') or image_sets)
    lists = {
        path.stem: path for path in (list_entries(directory) if directory else ()) if path.suffix.lower() == '.txt'
    }
    return {name: path for name, path in lists.items() if '_' not in name or not _is_class_list(path)}


def _is_class_list(path: Path) -> bool:
    with path.open('rb') as file:
        return bool(re.search(rb'\s-?[01]\s*$', file.readline()))


def _read_split(root: Path, directory: Path, files: dict[str, Path], offset: int, selector: Path | str) -> Annotations:
    """Read the files that `selector` selects: a list file, or a prefix of their paths below `directory`."""
    if isinstance(selector, Path):
        stems = {_match_list_entry(line, selector, directory, files) for line in read_lines(selector)}
    else:
        stems = {stem for stem in files if stem.startswith(selector)}
    names, images = set(_read_label_map(root)), []
    for stem, path in files.items():  # A class counts even if this split has no box of it.
        with report_parse_errors(path):
            element = ElementTree.parse(path).getroot()
            require(element.tag != CVAT_ROOT_TAG, f'{root} has both VOC files and the CVAT file {path}. Move one away.')
            if element.tag == _ROOT_TAG:
                names.update(_get_text(item, 'name') for item in element.iterfind('object'))
                if stem in stems:
                    images.append(_read_image(element, stem, files, offset))
    categories = {name: number for number, name in enumerate(sorted(names), 1)}
    return Annotations(root, directory, categories, images, has_own_ids=False)


def _match_list_entry(line: str, list_path: Path, directory: Path, files: dict[str, Path]) -> str:
    entry = to_posix_path(line)
    stem = str(entry.with_suffix('') if str(entry) not in files and has_image_suffix(entry) else entry)
    require(stem in files, f'{list_path} names {line}, but {directory} has no {stem}.xml.')
    return stem


def _read_label_map(root: Path) -> list[str]:
    """Return the classes that a CVAT export declares, one `name:color:parts:actions` on each line."""
    path = root / 'labelmap.txt'
    names = [line.rsplit(':', 3)[0] for line in read_lines(path) if line.count(':') >= 3] if path.is_file() else []
    return [name for name in names if name != 'background' and not name.startswith('#')]


def _read_image(element: ElementTree.Element, stem: str, files: dict[str, Path], offset: int) -> ImageAnnotation:
    size = parse_size(element.findtext('size/width'), element.findtext('size/height'))
    image = ImageAnnotation(PurePosixPath(stem), files[stem], size=size, has_suffix=False)
    # The XML file's own name identifies the image, since <filename> is stale after renaming.
    stated = to_posix_path(element.findtext('filename') or '')
    if stated.stem == image.name.name and has_image_suffix(stated):
        image.name, image.has_suffix = image.name.with_name(stated.name), True
    elif stated.name and str(image.name.parent / stated.stem) not in files:
        image.fallback_name = stated.name
    for item in element.iterfind('object'):
        x1, y1, x2, y2 = (_get_number(item, f'bndbox/{edge}') for edge in ('xmin', 'ymin', 'xmax', 'ymax'))
        is_difficult = item.findtext('difficult', '').strip().lower() in ('1', 'true')
        rotation = float(item.findtext("attributes/attribute[name='rotation']/value") or 0)  # from CVAT
        image.add_box(_get_text(item, 'name'), (x1 - offset, y1 - offset, x2 - x1, y2 - y1), is_difficult, rotation)
    return image


def _get_number(element: ElementTree.Element, tag: str) -> float:
    return float(_get_text(element, tag))


def _get_text(element: ElementTree.Element, tag: str) -> str:
    if not (text := element.findtext(tag, '').strip()):
        raise KeyError(tag)
    return text
