"""Finds the file of each annotated image, and checks it against its annotation."""

import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

from ...utils.errors import InputError, require
from ..files import get_common_depth, list_files
from ..images import has_image_suffix, read_image_size
from ..labelled import Box, ImageFile, LabelledImage, LabelledSet
from .annotations import Annotations, ImageAnnotation
from .parsing import to_posix_path
from .splits import get_directory_kind, get_split_kind

SPLIT_MARKER = '.split'  # In a directory of corrupted images: the name of the split that they were made from.
_IMAGE_DIRECTORY_NAMES = ('images', 'jpegimages', 'data')
_MAX_ANCESTOR_COUNT = 3


def locate_images(
    annotations: Annotations, image_directory: str | Path | None = None, limit: int | None = None
) -> LabelledSet:
    """Pair the first `limit` annotations with their image files.

    Args:
        annotations: The labels.
        image_directory: If given, every image is taken from this directory, wherever the labels say that it is.
        limit: The number of images, or None for all. The files of later images need not exist.
    """
    images = [_check_image(image, path) for path, image in _pair_with_files(annotations, image_directory, limit)]
    return LabelledSet(annotations.source, annotations.categories, images)


def map_image_paths(paths: Sequence[str | Path], directory: str | Path) -> list[Path]:
    """Return the file in `directory` that stands for each of `paths`, by the rules of `locate_images`."""
    source = Path('The data set')
    images = {str(path): ImageAnnotation(to_posix_path(str(path)), source) for path in paths}
    annotations = Annotations(source, Path(), {}, list(images.values()))
    path_by_name = {annotation.name: path for path, annotation in _pair_with_files(annotations, directory)}
    return [path_by_name[images[str(path)].name] for path in paths]


def _pair_with_files(
    annotations: Annotations, image_directory: str | Path | None, limit: int | None = None
) -> Iterator[tuple[Path, ImageAnnotation]]:
    locator = _ImageLocator(annotations, Path(image_directory).expanduser() if image_directory else None)
    annotation_by_path: dict[Path, ImageAnnotation] = {}
    for annotation in annotations.images[:limit]:
        path = locator.locate(annotation)
        other = annotation_by_path.setdefault(Path(os.path.abspath(path)), annotation)
        require(
            other is annotation,
            f'Two entries share the file {path}: {other.describe()} and {annotation.describe()}. '
            'Merge them, or give each its own file.',
        )
        yield path, annotation


def _check_image(annotation: ImageAnnotation, path: Path) -> LabelledImage:
    stated_size, size = annotation.size, read_image_size(path)
    upright = stated_size in (None, size)
    if stated_size and not upright:
        require(
            stated_size == read_image_size(path, upright=False),
            f'{path} is {size[0]} x {size[1]}, but {annotation.source} says {stated_size[0]} x {stated_size[1]}.',
        )
        size = stated_size
    boxes = annotation.boxes
    if annotation.is_normalized:
        # Rounding undoes the error of six-digit fractions, which could move a box across an IoU threshold.
        boxes = [
            Box(box.label, tuple(round(value * side, 2) for value, side in zip(box.xywh, size * 2, strict=True)))
            for box in boxes
        ]
    return LabelledImage(annotation.id, ImageFile(path, upright), *size, list(boxes))


class _ImageLocator:
    """A path that exists as written wins. Any other file is used only if it is the only one that fits.

    A file fits if its path below a search directory is the end of the annotated path, up to letter case and
    suffix, and that end identifies one image of the data set.
    """

    def __init__(self, annotations: Annotations, image_directory: Path | None) -> None:
        self.annotations, self.image_directory = annotations, image_directory
        self.split_kind = get_split_kind(annotations.split)
        self._listings: dict[Path, dict[str, list[Path]] | None] = {}
        if image_directory:
            require(image_directory.is_dir(), f'The image directory {image_directory} does not exist.')
            if (marker := image_directory / SPLIT_MARKER).is_file():
                split = marker.read_text(encoding='utf-8')
                require(
                    len({get_split_kind(split), self.split_kind} - {None}) < 2,
                    f'{image_directory} holds the images of the split {split!r}, not of {annotations.split!r}.',
                )

    def locate(self, image: ImageAnnotation) -> Path:
        if self.image_directory:
            path = self._find_in(image, [self.image_directory]) or self._find_in_subdirectories(image)
            if path is None:
                raise InputError(
                    f'{image.source} names the image {image.name}, which is not in {self.image_directory}.'
                )
            return path
        written = self.annotations.directory / image.name
        if image.has_suffix and written.is_file():
            return written
        if path := self._find_in(image, self._default_directories):
            return path
        raise InputError(
            f'{image.source} names the image {written}, which does not exist. Say where it is with --images.'
        )

    @cached_property
    def _default_directories(self) -> list[Path]:
        """The conventional image directories of the nearest ancestor that has any image of the data set."""
        directory = Path(os.path.abspath(self.annotations.directory))
        for depth, base in enumerate((directory, *directory.parents[:_MAX_ANCESTOR_COUNT])):
            children = _list_subdirectories(base)
            image_directories = [child for child in children if child.name.lower() in _IMAGE_DIRECTORY_NAMES]
            nested = [child for parent in image_directories for child in _list_subdirectories(parent)]
            split_directories = [child for child in children + nested if self._is_own_split(child.name)]
            directories = [base] * (depth < 2) + image_directories + split_directories
            directories += [parent / 'images' for parent in split_directories]
            if any(self._find_in(image, directories) for image in self.annotations.images):
                return directories
        return []

    def _is_own_split(self, directory_name: str) -> bool:
        kind = get_directory_kind(directory_name)
        return directory_name == self.annotations.split or (kind is not None and kind == self.split_kind)

    def _find_in(self, image: ImageAnnotation, directories: Sequence[Path]) -> Path | None:
        for parts in (image.parts, *([(*image.parts[:-1], image.fallback_name)] if image.fallback_name else [])):
            for start in range(len(parts)):
                parents = [directory.joinpath(*parts[start:-1]) for directory in directories]
                listings = [listing for parent in parents if (listing := self._get_listing(parent)) is not None]
                if path := self._select_file(image, parts[start:], listings):
                    return path
                if listings:  # The annotated directory exists, so a file outside it is another image.
                    break
        return None

    def _find_in_subdirectories(self, image: ImageAnnotation) -> Path | None:
        """Find a file below `image_directory` whose path ends with the whole annotated path."""
        assert self.image_directory
        kinds = {None, *map(get_directory_kind, image.parts[:-1]), self.split_kind}
        listing = defaultdict(list)
        for key in _get_lookup_keys(image.parts[-1], image.has_suffix):
            for path in self._recursive_listing.get(key, ()):
                directories = path.relative_to(self.image_directory).parts[:-1]
                is_other_split = self.split_kind and not kinds.issuperset(map(get_directory_kind, directories))
                if not is_other_split and (*directories, image.parts[-1])[-len(image.parts) :] == image.parts:
                    listing[key].append(path)
        return self._select_file(image, image.parts, [listing])

    def _select_file(
        self, image: ImageAnnotation, parts: tuple[str, ...], listings: Sequence[dict[str, list[Path]]]
    ) -> Path | None:
        """Return the file of `listings` that best fits `parts`, the end of an annotated path."""
        has_suffix = image.has_suffix or parts[-1] != image.parts[-1]
        for key in _get_lookup_keys(parts[-1], has_suffix):
            paths = [path for listing in listings for path in listing.get(key, ())]
            paths = [path for path in paths if path.name == parts[-1]] or paths
            if not paths:
                continue
            # An end that has all but the shared directories competes only with the files of its own directory.
            is_complete = len(image.parts) - len(parts) <= self._common_depth
            is_exact = is_complete and parts[-1] in (paths[0].name, paths[0].stem)
            directories = ('/', *image.parts[:-1]) if is_complete else parts[:-1]
            if self._path_end_counts[(*directories, key)] > 1 and not is_exact:
                return None
            for other in paths[1:]:
                require(
                    other.samefile(paths[0]),
                    f'{image.name} of {image.source} could be {paths[0]} or {other}. '
                    'Remove one, or choose a directory with --images.',
                )
            return paths[0]
        return None

    @cached_property
    def _common_depth(self) -> int:
        return get_common_depth([image.parts for image in self.annotations.images])

    @cached_property
    def _path_end_counts(self) -> Counter[tuple[str, ...]]:
        """The number of images whose path ends with (*directories, lookup key). `/` marks the start of a path."""
        return Counter(
            (*('/', *image.parts)[start:-1], key)
            for image in self.annotations.images
            for start in range(len(image.parts) + 1)
            for key in _get_lookup_keys(image.parts[-1], image.has_suffix)
        )

    def _get_listing(self, directory: Path) -> dict[str, list[Path]] | None:
        if directory not in self._listings:
            is_readable = os.path.isdir(directory) and os.access(directory, os.R_OK)
            self._listings[directory] = _index_files(sorted(directory.iterdir())) if is_readable else None
        return self._listings[directory]

    @cached_property
    def _recursive_listing(self) -> dict[str, list[Path]]:
        assert self.image_directory
        return _index_files(list_files(self.image_directory))


def _fold_name(name: str) -> str:
    """Return a key that ignores letter case, and the decomposed accents of macOS file names."""
    return unicodedata.normalize('NFC', name).casefold()


def _get_lookup_keys(name: str, has_suffix: bool) -> Iterator[str]:
    """Yield the keys of `_index_files` from the best fit to the worst: `a.jpg`, `a.jpg.*`, `a.*`."""
    name = _fold_name(name)
    if has_suffix:
        yield name
    yield f'{name}/*'
    if has_suffix and '.' in name:
        yield f'{name.rpartition(".")[0]}/*'


def _index_files(paths: Sequence[Path]) -> dict[str, list[Path]]:
    index = defaultdict(list)
    for path in paths:
        if path.suffix:
            index[_fold_name(path.name)].append(path)
        if has_image_suffix(path):
            index[f'{_fold_name(path.stem)}/*'].append(path)
    return dict(index)


def _list_subdirectories(directory: Path) -> list[Path]:
    if not os.access(directory, os.R_OK):
        return []
    return sorted(directory / entry.name for entry in os.scandir(directory) if os.path.isdir(entry))
