"""Reads checkpoints without running code from them, and loads them strictly."""

import pickle
import re
import tarfile
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...utils.errors import InputError, format_truncated_list, require
from ...utils.storage import STATE_KIND, TASK_KIND, TOTAL_KIND, open_tensors
from .downloads import download_file, get_model_directory

WEIGHTS_FILE = 'model.safetensors'
# Keys that official checkpoints have or lack depending on how they were saved. None affects a result.
_OPTIONAL_KEYS = re.compile(
    r'(^|\.)(position_ids|relative_position_index|num_batches_tracked|pooler\..*|head\.cls_logits\..*)$'
    r'|^(data_preprocessor\.|ema_)'
)
_TENSOR_BUILDERS = re.compile(
    r'collections\.OrderedDict|torch\._utils\._rebuild_(tensor_v2|parameter)|torch\.\w+Storage'
)
# The advice for each kind of our stored files that holds no complete set of weights.
_MERGE_ADVICE = 'Merge it first: ttaod abme merge {path} --out merged.safetensors'
_ADVICE_BY_KIND = {
    TASK_KIND: _MERGE_ADVICE,
    TOTAL_KIND: _MERGE_ADVICE,
    STATE_KIND: 'Give it with --state.',
}


class Checkpoint(NamedTuple):
    path: Path
    weights: dict[str, Tensor]
    class_names: tuple[str, ...] | None = None  # from MMEngine's `meta.dataset_meta`


class _Placeholder(dict):
    """Replaces every other object in a pickle, such as MMEngine's training history."""

    def __init__(self, *args: Any, **kwargs: Any) -> None: ...

    def __call__(self, *args: Any) -> '_Placeholder':
        return self

    __setstate__ = append = extend = __call__


class _TensorUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(module, name) if _TENSOR_BUILDERS.fullmatch(f'{module}.{name}') else _Placeholder


_TENSOR_PICKLE = SimpleNamespace(
    __name__='pickle', Unpickler=_TensorUnpickler, load=lambda file, **options: _TensorUnpickler(file, **options).load()
)


def locate_checkpoint(checkpoint: str) -> Path:
    """Returns the weights file of `checkpoint`: a file, a directory, a URL or a Hugging Face repository."""
    if checkpoint.startswith(('http://', 'https://')):
        return download_file(checkpoint)
    path = Path(checkpoint).expanduser()
    if path.is_file():
        return path
    is_repository = re.fullmatch(r'[\w.-]+/[\w.-]+', checkpoint) and path.suffix not in ('.pth', '.pt', '.safetensors')
    require(path.is_dir() or is_repository, f'The checkpoint {checkpoint} does not exist.')
    return get_model_directory(str(path) if path.is_dir() else checkpoint, [WEIGHTS_FILE]) / WEIGHTS_FILE


def read_checkpoint(checkpoint: str | Path) -> Checkpoint:
    """Reads a safetensors or PyTorch checkpoint from any source that `locate_checkpoint` takes."""
    path = locate_checkpoint(str(checkpoint))
    with path.open('rb') as stream:
        is_safetensors = path.suffix == '.safetensors' or stream.read(10)[8:] == b'{"'  # A task may have any suffix.
    if is_safetensors:
        with open_tensors(path) as file:
            if (kind := (file.metadata() or {}).get('kind')) in _ADVICE_BY_KIND:
                raise InputError(f'{path} holds {kind}, not a checkpoint. {_ADVICE_BY_KIND[kind].format(path=path)}')
            return Checkpoint(path, {name: file.get_tensor(name) for name in file.keys()})  # noqa: SIM118
    try:
        # torch.load would pass these two kinds of archive to loaders that do run code.
        is_torchscript = zipfile.is_zipfile(path) and any(
            name.endswith('constants.pkl') for name in zipfile.ZipFile(path).namelist()
        )
        require(not is_torchscript and not tarfile.is_tarfile(path), 'it is a TorchScript or tar archive')
        saved = torch.load(path, 'cpu', _TENSOR_PICKLE, weights_only=False)
        entries = saved.get('state_dict', saved).items()
        weights = {name.removeprefix('module.'): value for name, value in entries if isinstance(value, Tensor)}
        metainfo = (saved.get('meta') or {}).get('dataset_meta') or {}
        class_names = metainfo.get('classes') or metainfo.get('CLASSES')
        return Checkpoint(path, weights, tuple(class_names) if isinstance(class_names, list | tuple) else None)
    except Exception as error:  # A corrupt pickle can raise nearly anything.
        raise InputError(f'{path} is truncated or is not a checkpoint ({error}). Download or save it again.') from error


def read_weights(path: Path) -> dict[str, Tensor]:
    return read_checkpoint(path).weights


class _SkipRandomInit(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, '__name__', '') in ('uniform_', 'normal_', 'kaiming_uniform_', 'erfinv_'):
            return args[0] if args else kwargs['tensor']
        return func(*args, **(kwargs or {}))


def build_uninitialized(build: Callable[[], nn.Module]) -> Any:
    """Returns `build()` without the cost of random initialization. Its weights must then be loaded."""
    with _SkipRandomInit():
        return build()


def load_weights_strictly(
    model: nn.Module, weights: Mapping[str, Tensor], source: object, name: str, assign: bool = False
) -> None:
    """Loads `weights`, which must be finite and match the model's keys and shapes.

    Args:
        source, name: The names of the checkpoint and of the model, for error messages.
        assign: Whether the model takes the tensors themselves instead of copies.
    """
    state_dict = model.state_dict()
    mismatches = {
        'missing keys': [key for key in state_dict if key not in weights and not _OPTIONAL_KEYS.search(key)],
        'unexpected keys': [key for key in weights if key not in state_dict and not _OPTIONAL_KEYS.search(key)],
        'wrong shapes for': [
            key for key in state_dict if key in weights and weights[key].shape != state_dict[key].shape
        ],
    }
    details = '; '.join(f'{kind} {format_truncated_list(keys, 2)}' for kind, keys in mismatches.items() if keys)
    require(
        not details,
        f'{source} is not a checkpoint of {name}: {details}. Name the detector it belongs to (--detector).',
    )
    for key, value in state_dict.items():
        if key in weights:
            state_dict[key] = weights[key].to(value.dtype)
        elif value.is_floating_point():
            state_dict[key] = torch.zeros_like(value)
    non_finite_keys = [key for key, value in state_dict.items() if not value.sum().isfinite()]
    require(not non_finite_keys, f'{source} has NaN or infinite weights in {format_truncated_list(non_finite_keys)}.')
    model.load_state_dict(state_dict, assign=assign)


def build_with_weights(build: Callable[[], nn.Module], weights: Mapping[str, Tensor], source: Path, name: str) -> Any:
    """Returns `build()` with `weights` loaded by `load_weights_strictly`."""
    model = build_uninitialized(build)
    load_weights_strictly(model, weights, source, name, assign=True)
    return model
