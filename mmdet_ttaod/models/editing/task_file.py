"""Task files and totals on disk. Reading their metadata does not import torch."""

import json
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ...utils.errors import InputError, require
from ...utils.storage import (
    TASK_KIND,
    TOTAL_KIND,
    PathLike,
    open_tensors,
    parse_json,
    read_header,
    read_kind,
    write_atomically,
    write_tensors,
)

if TYPE_CHECKING:
    from torch import Tensor

# Beside a task file: its earlier versions, which a total that contains one needs in order to subtract it.
ARCHIVE_DIRECTORY = '.replaced-tasks'
TaskMetadata = dict[str, Any]


class BaseModelIdentity(NamedTuple):
    """The model that an edit applies to."""

    detector: str
    fingerprint: str
    checkpoint: str | None  # None for the detector's default weights


class TensorFile:
    """A task file or a total, which must be one of `kinds`. Tensors are named `group/weight` and read on demand."""

    def __init__(self, path: PathLike, *kinds: str) -> None:
        self.path = Path(path)
        with open_tensors(path, 'numpy') as file:
            header = read_header(file, path, *kinds)
            self.names = set(file.keys())
        self.kind = header['kind']
        try:
            self.description = parse_json(header['about'], path)
            self.base = BaseModelIdentity(*parse_json(header['base'], path))
            self.tasks: list[TaskMetadata] = (
                self.description['tasks'] if self.kind == TOTAL_KIND else [self.description]
            )
            for task in self.tasks:
                if missing := {'id', 'name', 'images', 'classes'} - task.keys():
                    raise KeyError(*missing)
        except (KeyError, TypeError, AttributeError) as error:
            raise InputError(f'{path} has invalid metadata ({error!r}).') from error

    def get_weight_names(self) -> set[str]:
        return {name.partition('/')[2] for name in self.names}

    def get(self, group: str, weight_name: str) -> 'Tensor | None':
        if f'{group}/{weight_name}' not in self.names:
            return None
        with open_tensors(self.path) as file:
            return file.get_tensor(f'{group}/{weight_name}')

    def check_base_model(self, expected: BaseModelIdentity, source: object) -> None:
        """Raise `InputError` unless this file applies to the same weights as `source`, whose base is `expected`."""
        require(
            self.base.fingerprint == expected.fingerprint,
            f'{self.path} belongs to another base model ({self.base.detector}, weights {self.base.fingerprint}) '
            f'than {source} ({expected.detector}, weights {expected.fingerprint}).',
        )


def list_tasks(path: PathLike) -> list[TaskMetadata]:
    """The description of each task in a total, or of the task in a task file."""
    return TensorFile(path, TASK_KIND, TOTAL_KIND).tasks


def write_edit_file(
    path: PathLike, kind: str, base: BaseModelIdentity, metadata: Any, tensors: Mapping[str, 'Tensor']
) -> None:
    write_tensors(path, tensors, kind, base=json.dumps(base), about=json.dumps(metadata))


def write_task(
    path: PathLike,
    base: BaseModelIdentity,
    changes: Mapping[str, 'Tensor'],
    keys: Mapping[str, 'Tensor'],
    **metadata: Any,
) -> TaskMetadata:
    """Write a task file. A task that is already at `path` is archived, and becomes an earlier version of this one.

    Args:
        path: The output file.
        base: The model that was tuned.
        changes: W - W₀ for each weight name.
        keys: The output of `gather_statistics`.
        metadata: At least `name`, `classes` (name to prompt) and `images` (their count).

    Returns:
        `metadata`, with `id` (a hash of the tensors) and `replaces` (the ids of earlier versions, newest first).
    """
    from ..detectors.base import compute_fingerprint

    tensors = {f'change/{name}': value for name, value in changes.items()}
    tensors |= {f'keys/{name}': value for name, value in keys.items()}
    metadata.update(id=compute_fingerprint(tensors), replaces=[])
    if read_kind(path) == TASK_KIND:
        previous = TensorFile(path, TASK_KIND).description
        earlier_ids = [previous['id'], *previous.get('replaces', ())]
        metadata['replaces'] = [task_id for task_id in earlier_ids if task_id != metadata['id']]
        if previous['id'] != metadata['id']:
            with write_atomically(get_archive_path(path, previous['id'])) as scratch:
                shutil.copyfile(path, scratch)
    write_edit_file(path, TASK_KIND, base, metadata, tensors)
    return metadata


def get_archive_path(path: PathLike, task_id: str) -> Path:
    """Where the earlier version `task_id` of the task file `path` is kept."""
    require(re.fullmatch(r'\w+', str(task_id)), f'{path} has the invalid task id {task_id!r}.')
    return Path(path).resolve().parent / ARCHIVE_DIRECTORY / f'{task_id}.task'
