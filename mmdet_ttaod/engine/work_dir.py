"""The rules of a work directory: no file in it is overwritten, and a run resumes only with the settings it had."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ..utils.errors import InputError, format_truncated_list, require
from ..utils.storage import SCRATCH_PREFIX, read_json, remove_stale_scratch, write_json

SETTINGS = 'settings.json'


def get_default_work_dir(name: str, resume: bool) -> Path:
    """`work_dirs/NAME`, then `NAME-2` and so on: the first unused one or, to resume, the last used one."""
    directories = (Path('work_dirs', name if number == 1 else f'{name}-{number}') for number in count(1))
    previous = None
    while ((directory := next(directories)) / SETTINGS).exists():
        previous = directory
    return previous if resume and previous else directory


def read_settings(directory: Path) -> dict[str, Any]:
    """The content of a work directory's `settings.json`, or {} if that is missing or not a JSON object."""
    with suppress(FileNotFoundError, NotADirectoryError, InputError):
        if isinstance(settings := read_json(directory / SETTINGS), dict):
            return settings
    return {}


@contextmanager
def acquire_lock(lock_path: Path, locked_path: Path) -> Iterator[None]:
    """Raises `InputError` if another process holds the lock. A killed process holds none."""
    try:
        lock = FileLock(lock_path, timeout=0).acquire()
    except Timeout:
        raise InputError(f'Another run is writing to {locked_path}.') from None
    with lock:
        yield


@dataclass
class WorkDirectory:
    """Checked on construction, and again by `lock`.

    Args:
        resume: Whether a run that has started there may be continued.
        settings_key: A key that only this command's `settings.json` has.
        result_name: The file that a finished run writes last.
        progress_patterns: Globs of the files that only a run with progress has.
        output_names: The other paths that the run writes, relative to `path`.
    """

    path: Path
    resume: bool
    settings_key: str
    result_name: str
    progress_patterns: Sequence[str]
    output_names: Sequence[str]

    def __post_init__(self) -> None:
        self._read_resumed_settings()

    @property
    def is_finished(self) -> bool:
        return (self.path / self.result_name).exists()

    def _read_resumed_settings(self) -> dict[str, Any] | None:
        """The settings of the run to continue, or None for a new run."""
        stored = read_settings(self.path)
        if self.settings_key not in stored:
            names = (SETTINGS, self.result_name, *self.output_names)
            existing = [name for name in names if (self.path / name).is_symlink() or (self.path / name).exists()]
            require(
                not existing,
                f'{self.path} already has {format_truncated_list(existing)}, which this command did not write. '
                'Choose another --work-dir.',
            )
            return None
        has_progress = self.is_finished or any(any(self.path.glob(pattern)) for pattern in self.progress_patterns)
        if has_progress and not self.resume:
            if self.is_finished:
                raise InputError(f'{self.path} holds a finished run. Choose another --work-dir, or delete that one.')
            raise InputError(
                f'{self.path} holds an unfinished run. Continue it with --resume, or choose another --work-dir.'
            )
        return stored if has_progress else None

    @contextmanager
    def lock(self, settings: dict[str, Any]) -> Iterator[None]:
        """Keeps other runs out, and records `settings` or compares them with those of the resumed run."""
        self.path.mkdir(parents=True, exist_ok=True)
        with acquire_lock(self.path / '.lock', self.path):
            if stored := self._read_resumed_settings():
                # Version 0.1 recorded no fingerprint, and resolved the same config to fewer fields.
                current = json.loads(json.dumps(settings, default=str))
                changes = _list_differences(stored, current, shared_keys_only='fingerprint' not in stored)
                require(
                    not changes, f'Cannot resume {self.path} with other settings: {format_truncated_list(changes)}.'
                )
                for directory in {path.parent for path in self.path.rglob(f'{SCRATCH_PREFIX}*')}:
                    remove_stale_scratch(directory)
            else:
                write_json(self.path / SETTINGS, settings)
            yield


def _list_differences(before: Any, after: Any, shared_keys_only: bool, name: str = '') -> list[str]:
    if isinstance(before, dict) and isinstance(after, dict):
        keys = [key for key in before if key in after] if shared_keys_only else dict.fromkeys([*before, *after])
        return [
            change
            for key in keys
            for change in _list_differences(before.get(key), after.get(key), shared_keys_only, f'{name}.{key}')
        ]
    if before == after:
        return []
    if name == '.fingerprint':
        return ["the detector's weights were replaced"]
    return [f'{name[1:]} was {str(before)[:80]} and is now {str(after)[:80]}']
