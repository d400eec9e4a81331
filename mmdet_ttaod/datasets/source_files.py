"""Expands the directories, globs and lists that a user names into files."""

import glob
import os
from collections.abc import Collection, Sequence
from functools import cache
from pathlib import Path

from ..utils.errors import require
from .files import ExcludedFile, get_natural_sort_key, is_generated_output, list_files
from .formats.parsing import read_lines, to_posix_path


def expand_source(
    source: str | os.PathLike[str], excluded: list[ExcludedFile], exclude: Collection[Path]
) -> list[Path]:
    """Return the absolute paths of the files that a directory, glob, `.txt` list or file name stands for.

    Args:
        source: What the user named.
        excluded: Receives each file or directory that is left out, with the reason.
        exclude: Resolved paths of output directories to leave out.
    """
    path = Path(source).expanduser()
    if path.is_dir():
        files = list_files(path, excluded, exclude)
    elif path.suffix.lower() == '.txt' and path.is_file():
        files = [_resolve_list_entry(line, path) for line in read_lines(path)]
    elif path.exists():
        files = [path]
    else:
        matches = sorted(map(Path, glob.glob(str(path), recursive=True)), key=get_natural_sort_key)
        files = [match for match in matches if not match.is_dir()]
        require(files, f'There are no images at {source}: no such file or directory exists.')
        if '**' not in str(path):
            excluded += [
                ExcludedFile(match, 'a directory that the glob matches') for match in matches if match.is_dir()
            ]
    return [Path(os.path.abspath(file)) for file in files]


def _resolve_list_entry(line: str, list_path: Path) -> Path:
    """A relative path starts at the list's directory, or at the working directory if the file is only there."""
    written = Path(to_posix_path(line.strip('"')))
    beside_list = list_path.parent / written
    return written if os.path.exists(written) and not os.path.exists(beside_list) else beside_list


def find_generated_files(files: Sequence[Path]) -> set[Path]:
    """Return the outputs of earlier runs that a glob matched among `files`. If all are outputs, none is returned."""
    is_output = cache(is_generated_output)

    @cache
    def is_inside_output(directory: Path) -> bool:
        return is_output(directory) or (directory != directory.parent and is_inside_output(directory.parent))

    generated = {file for file in files if is_inside_output(file.parent) or is_generated_output(file)}
    return generated if len(generated) < len(set(files)) else set()
