"""Lists the files below a directory, and names output files after input files."""

import os
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from natsort import natsort_keygen

CORRUPTION_RECORD = 'origin.json'  # marks the output directory of `ttaod corrupt`
# Label and metadata files accompany most image directories, and are not probed for image or video content.
METADATA_SUFFIXES = (
    '.txt',
    '.json',
    '.xml',
    '.yaml',
    '.yml',
    '.csv',
    '.md',
    '.names',
    '.labels',
    '.data',
    '.cache',
    '.npy',
)
_RUN_OUTPUT_NAMES = frozenset({'annotated', 'annotated.mp4', 'export', 'baseline', 'report'})
_get_natural_key = natsort_keygen()


class ExcludedFile(NamedTuple):
    path: Path
    reason: str

    def __str__(self) -> str:
        return f'{self.path}: {self.reason}'


def get_natural_sort_key(path: Path) -> list[tuple[object, str]]:
    """Return a key that sorts `frame_2` before `frame_10`."""
    return [(_get_natural_key(part), part) for part in path.parts]


def is_generated_output(path: Path) -> bool:
    """Return whether `path` holds images or video that an earlier `ttaod` command wrote."""
    directory = path.parent
    if path.name in _RUN_OUTPUT_NAMES and all(
        (directory / name).exists() for name in ('images.json', 'predictions.json')
    ):
        return True
    if not os.path.isdir(path):
        return False
    if os.path.isfile(path / CORRUPTION_RECORD):
        return b'"images of ' in (path / CORRUPTION_RECORD).read_bytes()
    return all(os.path.isfile(path / name) for name in ('settings.json', 'results.json'))


def list_files(
    directory: Path, excluded: list[ExcludedFile] | None = None, exclude: Collection[Path] = ()
) -> list[Path]:
    """Return the files below `directory` in natural order, following symbolic links.

    Args:
        directory: The root of the search.
        excluded: Receives each file or directory that is left out, with the reason.
        exclude: Resolved paths of output directories to leave out.
    """
    excluded = [] if excluded is None else excluded
    root = directory.resolve()
    visited = {root}

    def visit(parent: Path) -> Iterator[Path]:
        for entry in sorted(os.scandir(parent), key=lambda entry: (entry.is_symlink(), entry.name)):
            path = parent / entry.name
            if entry.name.startswith('.'):
                excluded.append(ExcludedFile(path, 'hidden'))
            elif (entry.name in _RUN_OUTPUT_NAMES or os.path.isdir(path)) and is_generated_output(path):
                excluded.append(ExcludedFile(path, 'output of an earlier run'))
            elif os.path.isfile(path):
                yield path
            elif not os.path.isdir(path):
                excluded.append(ExcludedFile(path, 'a broken link or a special file'))
            elif (target := path.resolve()) in exclude:
                excluded.append(ExcludedFile(path, 'the output directory'))
            elif target in visited or target in root.parents:
                excluded.append(ExcludedFile(path, f'a link to {target}, which is already searched'))
            elif not os.access(path, os.R_OK | os.X_OK):
                excluded.append(ExcludedFile(path, 'permission denied'))
            else:
                visited.add(target)
                yield from visit(path)

    return sorted(visit(directory), key=get_natural_sort_key)


def get_common_depth(paths: Sequence[Sequence[str]]) -> int:
    """Return the number of leading directories that all paths, given as their parts, share."""
    return len(os.path.commonprefix([tuple(parts[:-1]) for parts in paths]))


def remove_common_directory(paths: Sequence[Sequence[str]]) -> list[str]:
    """Return each path, given as its parts, as a POSIX path below the directory that all of them share."""
    depth = get_common_depth(paths)
    return ['/'.join(parts[depth:]) for parts in paths]


def get_unique_stems(names: Sequence[str]) -> list[str]:
    """Return each relative path without its suffix, extended where two would collide on any file system."""
    stems = [name.removesuffix(PurePosixPath(name).suffix) for name in names]
    counts = Counter(stem.casefold() for stem in stems)
    used = {stem for stem, count in counts.items() if count == 1}
    for index, name in enumerate(names):
        if counts[stems[index].casefold()] > 1:
            stem, number = name, 1
            while stem.casefold() in used:
                number += 1
                stem = f'{name}_{number}'
            used.add(stem.casefold())
            stems[index] = stem
    return stems
