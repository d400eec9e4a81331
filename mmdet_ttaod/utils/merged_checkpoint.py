"""A merged checkpoint: the full state dict, with its detector's name and its tasks' class prompts."""

import json
import pickletools
import zipfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .storage import (
    CHECKPOINT_KIND,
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

_META_KEY = 'mmdet_ttaod'


def write_merged_checkpoint(
    path: Path, state_dict: Mapping[str, 'Tensor'], tasks: Sequence[Mapping[str, Any]], **metadata: str
) -> None:
    """Write a `.pth` file for stock mmdet if `path` has that suffix, and otherwise a safetensors file.

    Args:
        path: The output file.
        state_dict: All weights, under the upstream keys, on the CPU.
        tasks: Each task's `name`, `id` and `classes`, which maps a class name to its prompt.
        metadata: `detector`, `base` (the base model's fingerprint) and `solver`.
    """
    import torch

    header: dict[str, Any] = dict(
        metadata, tasks=json.dumps([{key: task[key] for key in ('name', 'id', 'classes')} for task in tasks])
    )
    if path.suffix != '.pth':
        write_tensors(path, state_dict, CHECKPOINT_KIND, **header)
        return
    with write_atomically(path) as scratch, scratch.open('wb') as file:
        try:
            torch.save(dict(state_dict=state_dict, meta={_META_KEY: json.dumps(header)}), file)
        except RuntimeError as error:  # torch masks the file's OSError as it closes the archive.
            raise (error.__context__ or error) from None


def read_merged_metadata(checkpoint: PathLike | None) -> dict[str, Any] | None:
    """The metadata of a merged checkpoint, without reading weights or importing torch.

    Returns:
        `detector`, `base`, `solver` and `tasks`, where the file has them. None if `checkpoint` is not a local file
        written by `merge`.
    """
    if not checkpoint or not (path := Path(checkpoint).expanduser()).is_file():
        return None
    if read_kind(path) == CHECKPOINT_KIND:
        with open_tensors(path, 'numpy') as file:
            header: dict[str, str] | None = read_header(file, path, CHECKPOINT_KIND)
    else:
        header = _read_pth_header(path)
    return None if header is None else {**header, 'tasks': parse_json(header.get('tasks', '[]'), path)}


def _read_pth_header(path: Path) -> dict[str, str] | None:
    """Scan the pickle's opcodes for the header string. Nothing is unpickled."""
    with suppress(zipfile.BadZipFile, ValueError, StopIteration), zipfile.ZipFile(path) as archive:
        pickled = archive.read(next(name for name in archive.namelist() if name.endswith('/data.pkl')))
        strings = [str(value) for opcode, value, _ in pickletools.genops(pickled) if 'UNICODE' in opcode.name]
        if _META_KEY in strings[:-1]:
            return parse_json(strings[strings.index(_META_KEY) + 1], path)
        if strings[:1] + strings[-1:] == ['state_dict', 'meta']:  # Version 0.1 wrote an empty `meta`.
            return {}
    return None
