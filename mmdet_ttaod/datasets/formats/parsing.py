"""Reads the text of annotation files, with errors that name the file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from xml.etree import ElementTree

from yaml import YAMLError

from ...utils.errors import InputError


@contextmanager
def report_parse_errors(location: object) -> Iterator[None]:
    """Turn the errors that malformed content causes in the block into an `InputError` that names `location`."""
    try:
        yield
    except InputError:
        raise
    except RecursionError as error:
        raise InputError(f'Cannot read {location}: it is nested too deeply.') from error
    except UnicodeDecodeError as error:
        raise InputError(f'Cannot read {location}: it is not UTF-8 text. Save it as UTF-8.') from error
    except (
        AttributeError,
        LookupError,
        TypeError,
        ValueError,
        OverflowError,
        ElementTree.ParseError,
        YAMLError,
    ) as error:
        cause = f'it lacks {error}' if isinstance(error, KeyError) else error
        raise InputError(f'Cannot read {location}: {cause}') from error


def read_lines(path: Path, keep_blank: bool = False) -> list[str]:
    """Return the stripped lines of a UTF-8 file."""
    with report_parse_errors(path):
        lines = [line.strip() for line in path.read_text(encoding='utf-8-sig').split('\n')]
    return lines if keep_blank else [line for line in lines if line]


def read_xml_root_tag(path: Path) -> str | None:
    """Return the root element's tag, or None if the file does not start as XML."""
    try:
        with path.open('rb') as file:
            return next(ElementTree.iterparse(file, ['start']))[1].tag
    except (ElementTree.ParseError, ValueError, LookupError):
        return None


def to_posix_path(written: str) -> PurePosixPath:
    """Convert a path from an annotation file, which may have been written on Windows."""
    return PurePosixPath(written.strip().replace('\\', '/'))


def list_entries(directory: Path) -> list[Path]:
    """Return the files and subdirectories of `directory` that are not hidden, in name order."""
    return sorted(entry for entry in directory.iterdir() if not entry.name.startswith('.'))


def find_subdirectory(directory: Path, name: str) -> Path | None:
    """Return the subdirectory with this lower-case name, in any letter case."""
    entries = list_entries(directory) if directory.is_dir() else []
    return next((entry for entry in entries if entry.name.lower() == name and entry.is_dir()), None)
