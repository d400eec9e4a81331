"""Atomic writes, and the stored format: tensors and JSON metadata in one safetensors file.

Importing this module does not import torch, so commands that only read metadata start quickly.
"""

import json
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from tempfile import mkdtemp
from typing import TYPE_CHECKING, Any

from filelock import FileLock
from safetensors import SafetensorError, safe_open

from .errors import InputError, require

if TYPE_CHECKING:
    from torch import Tensor

PathLike = str | os.PathLike[str]
STATE_KIND = 'an adaptation state'
TASK_KIND = 'a task'
TOTAL_KIND = 'a total of tasks'
CHECKPOINT_KIND = 'a merged checkpoint'
SOURCE_STATISTICS_KIND = 'source statistics'
# The newest version of each kind of safetensors file. Every older version is readable.
FORMAT_VERSIONS = {STATE_KIND: 2, TASK_KIND: 1, TOTAL_KIND: 1, CHECKPOINT_KIND: 1, SOURCE_STATISTICS_KIND: 1}
FORMAT_VERSION = 1  # of results.json
SCRATCH_PREFIX = '.ttaod-scratch-'
_LOCK_NAME = '.lock'
_TENSOR_KEY = '__tensor__'


@contextmanager
def write_atomically(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path, which replaces `path` once it is complete and flushed to disk.

    If `path` is a symbolic link, its target is replaced. An existing file keeps its permissions.
    """
    target = Path(os.path.realpath(path))
    require(target.is_file() or not target.exists(), f'Cannot write {path}: it exists and is not a regular file.')
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        with _create_scratch_directory(target.parent) as directory:
            scratch = directory / f'partial{Path(path).suffix}'
            scratch.touch()
            mode = (target if target.exists() else scratch).stat().st_mode
            yield scratch
            with scratch.open('rb+') as file:
                os.fsync(file.fileno())
            scratch.chmod(mode)  # safetensors creates private files, regardless of the umask.
            scratch.replace(target)
    except OSError as error:
        if not error.errno or (error.filename and SCRATCH_PREFIX not in str(error.filename)):
            raise  # The error concerns another file, or already has its message.
        write_error = type(error)(f'Cannot write {path}: {error.strerror}.')
        write_error.errno = error.errno
        raise write_error from error


@contextmanager
def _create_scratch_directory(parent: Path) -> Iterator[Path]:
    """Yield a directory that is locked while in use. It also holds the temporary files that libraries create."""
    _remove_stale_scratch_once(parent)
    directory = Path(mkdtemp(prefix=SCRATCH_PREFIX, dir=parent))
    try:
        with FileLock(directory / _LOCK_NAME):
            yield directory
    finally:
        shutil.rmtree(directory, ignore_errors=True)


def remove_stale_scratch(parent: Path) -> None:
    """Delete the scratch directories in `parent` whose writer was killed, which is when their lock is free."""
    for directory in parent.glob(f'{SCRATCH_PREFIX}*'):
        with suppress(OSError):  # Includes the lock's timeout, and a directory of another user.
            # A writer acquires the lock before it creates a file, so an empty directory may still be in use.
            if set(os.listdir(directory)) - {_LOCK_NAME}:
                with FileLock(directory / _LOCK_NAME, timeout=0):
                    shutil.rmtree(directory)


# Listing the directory on every write would make a run over n images take O(n²) time.
_remove_stale_scratch_once = lru_cache(maxsize=1024)(remove_stale_scratch)


def check_overwritable(path: PathLike, is_own_output: Callable[[Path], Any], option: str = '--out') -> None:
    """Raise `InputError` if writing `path` would destroy a file that this command did not write.

    Args:
        path: The output file. It may be missing or empty.
        is_own_output: Recognizes an earlier output by its content. Raising `ValueError` counts as False.
        option: The flag that selects another path, for the message.
    """
    file = Path(path)
    require(not file.is_dir(), f'{path} is a directory. Pass a file name to {option}.')
    with suppress(ValueError):
        if not file.exists() or (file.is_file() and (not file.stat().st_size or is_own_output(file))):
            return
    raise InputError(f'{path} exists and was not written by this command. Move it, or choose another {option}.')


def write_text(path: PathLike, text: str) -> None:
    with write_atomically(path) as scratch:
        scratch.write_text(text, encoding='utf-8', newline='')


def write_json(path: PathLike, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1, default=str))


def parse_json(text: str | bytes, source: object, **options: Any) -> Any:
    """`json.loads`, with errors that name `source`."""
    try:
        return json.loads(text, **options)
    except RecursionError:
        raise InputError(f'{source} is not valid JSON: it is nested too deeply.') from None
    except ValueError as error:
        raise InputError(f'{source} is not valid JSON: {error}') from error


def read_json(path: PathLike) -> Any:
    return parse_json(Path(path).read_bytes(), path)


def write_tensors(
    path: PathLike, tensors: Mapping[str, 'Tensor'], kind: str, version: int = 1, **metadata: str
) -> None:
    """Write a safetensors file whose metadata has `kind`, `format_version` and `metadata`."""
    from safetensors.torch import save_file

    header = dict(kind=kind, format_version=str(version), **metadata)
    with write_atomically(path) as scratch:
        try:
            save_file({name: value.detach().cpu().contiguous() for name, value in tensors.items()}, scratch, header)
        except SafetensorError as error:
            raise OSError(f'Cannot write {path}: {error}') from error


@contextmanager
def open_tensors(path: PathLike, framework: str = 'pt') -> Iterator[Any]:
    """Open a safetensors file. With `framework='numpy'`, torch is not imported."""
    require(Path(path).is_file(), f'{path} does not exist.')
    try:
        with safe_open(path, framework=framework) as file:
            yield file
    except SafetensorError as error:
        raise InputError(f'{path} is cut short or is not a safetensors file ({error}).') from error


def read_kind(path: PathLike) -> str | None:
    """The kind of a file that this package stored, or None for any other file."""
    with suppress(InputError), open_tensors(path, 'numpy') as file:
        return (file.metadata() or {}).get('kind')
    return None


def read_header(file: Any, path: PathLike, *kinds: str) -> dict[str, str]:
    """The metadata of an open safetensors file, which must be one of `kinds` in a supported format version."""
    header = file.metadata() or {}
    kind, version = header.get('kind', 'weights from another program'), header.get('format_version', '')
    require(kind in kinds, f'{path} holds {kind}, not {" or ".join(kinds)}.')
    require(
        version in map(str, range(1, FORMAT_VERSIONS[kind] + 1)),
        f'{path} has format version {version or "none"}, and the newest supported one is {FORMAT_VERSIONS[kind]}. '
        'Upgrade mmdet_ttaod to read it.',
    )
    return header


def save_tree(path: PathLike, kind: str, tree: Any, version: int = 1) -> None:
    """Store nested dicts and lists. Tensors become entries of the file, and the rest is JSON in its metadata."""
    from torch import Tensor

    tensors: dict[str, Tensor] = {}

    def extract_tensors(node: Any, name: str) -> Any:
        if isinstance(node, Tensor):
            tensors[name] = node
            return {_TENSOR_KEY: name}
        if isinstance(node, dict):
            return {key: extract_tensors(child, f'{name}/{key}') for key, child in node.items()}
        if isinstance(node, list | tuple):
            return [extract_tensors(child, f'{name}/{index}') for index, child in enumerate(node)]
        return node

    structure = json.dumps(extract_tensors(tree, ''))
    write_tensors(path, tensors, kind, version, tree=structure)


def load_versioned_tree(path: PathLike, kind: str) -> tuple[Any, int]:
    """The tree that `save_tree` stored, and its format version."""
    with open_tensors(path) as file:

        def insert_tensor(node: dict[str, Any]) -> Any:
            return file.get_tensor(node[_TENSOR_KEY]).clone() if _TENSOR_KEY in node else node

        header = read_header(file, path, kind)
        tree = parse_json(header.get('tree', ''), f'The metadata of {path}', object_hook=insert_tensor)
        return tree, int(header['format_version'])
