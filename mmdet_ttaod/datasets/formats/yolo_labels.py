"""YOLO label files and image lists, which the Ultralytics and Darknet layouts share."""

import logging
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath

from ...utils.errors import format_truncated_list, require
from ..files import METADATA_SUFFIXES, ExcludedFile, list_files
from ..images import has_image_suffix, is_image_file
from .annotations import Annotations, ImageAnnotation, get_polygon_box, index_categories
from .parsing import list_entries, read_lines, report_parse_errors, to_posix_path

_IMAGE_DIRECTORY_NAMES = ('images', 'Images', 'JPEGImages')
_MAX_BOX_FRACTION = 2  # A box may extend past the image.
_MAX_POINT_FRACTION = 1.5  # Below 2, the visibility flag of a keypoint.


def get_label_directory(image_directory: Path) -> Path:
    """Return the directory with `labels` for the last `images` in the path if it exists, else the argument."""
    parts = image_directory.parts
    for index in reversed(range(len(parts))):
        if parts[index] in _IMAGE_DIRECTORY_NAMES:
            candidates = (Path(*parts[:index], name, *parts[index + 1 :]) for name in ('labels', 'Labels'))
            return next((path for path in candidates if path.is_dir()), image_directory)
    return image_directory


def is_split_present(path: Path) -> bool:
    """Return whether an image directory or list exists, or at least the directory's labels."""
    return os.path.exists(path) or os.path.exists(get_label_directory(path))


def is_label_file(path: Path) -> bool:
    """Return whether `path` is a `.txt` file of numbers, unlike a README or a list of names or images."""
    return path.suffix.lower() == '.txt' and not re.search(rb'[A-Za-z]{2}', path.read_bytes())


def get_path_ends(written: PurePosixPath) -> list[Path]:
    """Return the relative paths that `written` ends with, from the longest to the shortest."""
    parts = [part for part in written.parts if part not in ('/', '//', '..')]
    return [Path(*parts[start:]) for start in range(len(parts))]


class YoloReader:
    """Reads the labels of image directories and image lists.

    Args:
        source: The file that names the classes.
        root: The data set's directory.
        names: The class name of each id.
        keypoint_value_count: The number of values that follow the box on each line of a pose data set.
        ignore_orphans: Whether a label file without an image is left out with a warning, rather than an error.
    """

    def __init__(
        self,
        source: Path,
        root: Path,
        names: Mapping[int, str],
        keypoint_value_count: int = 0,
        ignore_orphans: bool = False,
    ) -> None:
        self.source, self.root, self.names = source, Path(os.path.abspath(root)), names
        self.keypoint_value_count, self.ignore_orphans = keypoint_value_count, ignore_orphans
        self._label_files: dict[Path, dict[str, Path]] = {}

    def read(self, locations: Sequence[Path]) -> Annotations:
        """Read the images of `locations`, each an image directory or a list file."""
        entries: dict[Path, bool] = {}
        for location in (Path(os.path.abspath(path)) for path in locations):
            entries.update(self._list_file_entries(location) if location.is_file() else self._list_directory(location))
        images, image_by_label_file = [], dict[Path, Path]()
        for path, has_suffix in entries.items():
            label_file = self._find_label_file(path.parent, path.stem if has_suffix else path.name)
            name = PurePosixPath(Path(os.path.relpath(path, self.root)).as_posix())
            image = ImageAnnotation(name, label_file or self.source, has_suffix=has_suffix, is_normalized=True)
            if label_file:
                other = image_by_label_file.setdefault(label_file, path)
                require(other == path, f'{label_file} could be the labels of {other} or of {path}. Rename one image.')
                for line in read_lines(label_file):
                    with report_parse_errors(f'the line {line[:60]!r} of {label_file}'):
                        self._add_line(image, line)
            images.append(image)
        require(
            image_by_label_file or not images,
            f'No image of {format_truncated_list(locations)} has a label file. '
            'Labels belong in labels/, beside images/.',
        )
        # Names with '..' are relative to the root's lexical parent, which differs from its real one through a link.
        for image, path in zip(images, entries, strict=True):
            image.name = PurePosixPath(path.as_posix()) if image.name.parts[0] == '..' else image.name
        return Annotations(self.source, self.root, index_categories(self.names.items()), images)

    def _list_file_entries(self, list_path: Path) -> Iterator[tuple[Path, bool]]:
        """Yield (image path, whether it has a suffix) for each line of a list file."""
        directories: dict[PurePosixPath, Path] = {}
        for line in read_lines(list_path):
            written = to_posix_path(line.strip('"'))
            if written.parent not in directories:
                directories[written.parent] = self._resolve_list_directory(written.parent, list_path)
            path = directories[written.parent] / written.name
            yield path, has_image_suffix(path) or path.is_file()

    def _resolve_list_directory(self, written: PurePosixPath, list_path: Path) -> Path:
        """Return the directory as written if it exists, else the longest end of its path that does."""
        for end in (written, *get_path_ends(written)):
            candidates = {Path(os.path.abspath(base / end)) for base in (list_path.parent, self.root)}
            if existing := sorted(filter(is_split_present, candidates)):
                require(
                    len(existing) == 1 or end == written,
                    f'{written} in {list_path} could be {existing[0]} or {existing[-1]}. Correct the list.',
                )
                beside_list = Path(os.path.abspath(list_path.parent / end))
                return beside_list if beside_list in existing else existing[0]
        return list_path.parent

    def _list_directory(self, directory: Path) -> list[tuple[Path, bool]]:
        """Return (image path, whether it has a suffix) for each image, and for each label file without one."""
        excluded: list[ExcludedFile] = []
        files = list_files(directory, excluded) if directory.is_dir() else []
        files += [file.path for file in excluded if not file.path.exists() and has_image_suffix(file.path)]
        candidates = [path for path in files if path.suffix.lower() not in METADATA_SUFFIXES]
        images = list(filter(is_image_file, candidates))
        stems = {str(path.with_suffix('')).casefold() for path in images}
        other_files = {str(path.with_suffix('')).casefold(): path for path in set(candidates) - set(images)}
        label_directory = get_label_directory(directory)
        orphans = []
        for label_file in files if label_directory == directory else list_files(label_directory):
            stem = directory / label_file.relative_to(label_directory).with_suffix('')
            if str(stem).casefold() not in stems and label_file != self.source and is_label_file(label_file):
                if undecodable := other_files.pop(str(stem).casefold(), None):
                    images.append(undecodable)  # It has labels, so opening it must fail the run.
                else:
                    orphans.append((stem, label_file))
        left_out = sorted(f'{path} (not an image)' for path in other_files.values())
        if self.ignore_orphans and images:
            left_out += [f'{label_file} (no image)' for _, label_file in orphans]
            orphans = []
        if left_out:
            logging.getLogger(__name__).warning(
                'Files left out (%d): %s', len(left_out), format_truncated_list(left_out, 10)
            )
        return [(path, True) for path in images] + [(stem, False) for stem, _ in orphans]

    def _find_label_file(self, image_directory: Path, stem: str) -> Path | None:
        if image_directory not in self._label_files:
            directories = filter(Path.is_dir, (image_directory, get_label_directory(image_directory)))
            paths = [path for parent in directories for path in list_entries(parent) if path.suffix.lower() == '.txt']
            paths = [path for path in paths if path != self.source]
            exact = {path.stem: path for path in paths}
            self._label_files[image_directory] = {path.stem.casefold(): path for path in paths} | exact
        label_files = self._label_files[image_directory]
        return label_files.get(stem) or label_files.get(stem.casefold())

    def _add_line(self, image: ImageAnnotation, line: str) -> None:
        fields = line.split()
        if len(fields) < 5:
            raise ValueError('expected a class and four numbers, separated by spaces')
        class_id, *values = (float(field.rstrip(',').replace(',', '.')) for field in fields)  # some locales write 0,5
        if class_id not in self.names:
            raise ValueError(f'class {class_id:g} is not among the {len(self.names)} names of {self.source}')
        # One value after the box and its keypoints is a confidence or a track id.
        if len(values) - 4 in (0, 1, self.keypoint_value_count, self.keypoint_value_count + 1):
            x, y, width, height = values[:4]
            if max(values[:4]) > _MAX_BOX_FRACTION:
                raise ValueError('coordinates must be fractions of the image, not pixels')
            box = (x - width / 2, y - height / 2, width, height)
        elif self.keypoint_value_count:
            raise ValueError(f'kpt_shape requires {4 + self.keypoint_value_count} numbers; got {len(values)}')
        elif len(values) % 2 or max(values) > _MAX_POINT_FRACTION:
            raise ValueError(
                f'{len(values)} numbers are neither a box nor a polygon in fractions of the image. '
                'For keypoints, set kpt_shape in data.yaml'
            )
        else:
            box = get_polygon_box(values)
        image.add_box(self.names[int(class_id)], box)
