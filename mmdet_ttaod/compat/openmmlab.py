"""Patches for mmengine 0.10, mmdet 3.3 and mmpretrain 1.2."""

import codecs
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from wrapt import ObjectProxy, register_post_import_hook

from .bert import is_transformers_5

_has_rank_local_losses = ContextVar('has_rank_local_losses', default=False)


def get_package_directory(package: str) -> str:
    spec = find_spec(package)
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(f'{package} is not installed')
    return str(Path(spec.origin).parent)


def patch_find_loader(module: ModuleType) -> None:
    """Replaces the module's only use of `pkgutil`, `find_loader`, which Python 3.14 removed."""
    vars(module).update(pkgutil=SimpleNamespace(find_loader=lambda name: getattr(find_spec(name), 'loader', None)))


def patch_package_lookup(config_package: Any) -> None:
    """`mmdet::` bases need `pkg_resources`, which setuptools 82 removed. Also enables `mmdet_ttaod::` bases."""
    config_package.utils.MODULE2PACKAGE['mmdet_ttaod'] = 'mmdet_ttaod'
    config_package.config.is_installed = lambda package: find_spec(package) is not None
    config_package.config.get_installed_path = get_package_directory
    get_config_path = config_package.Config._get_cfg_path

    def locate_base(base: str, filename: str) -> tuple[str, str | None]:
        path, scope = get_config_path(base, filename)
        return path, None if scope == 'mmdet_ttaod' else scope  # Our classes are in mmdet's registries.

    config_package.Config._get_cfg_path = staticmethod(locate_base)


def patch_adapter_backbone_lookup(config_package: Any) -> None:
    """Makes `model.backbone` of an `Adapter` config refer to its detector's, because `init_detector` reads it.

    `init_detector` itself cannot be patched: it is already running when `custom_imports` imports this package.
    """
    handle_missing_key = config_package.ConfigDict.__missing__

    def get_backbone_or_raise(self: Any, key: str) -> Any:
        if key == 'backbone' and str(self.get('type')).endswith('Adapter') and 'detector' in self:
            return self['detector'].get('backbone', {})
        return handle_missing_key(self, key)

    config_package.ConfigDict.__missing__ = get_backbone_or_raise


def patch_checkpoint_loader(module: Any) -> None:
    """While MMEngine loads a checkpoint, allows the training history in it, which torch 2.6 and later refuse."""
    import numpy as np
    import torch
    from mmengine.logging import HistoryBuffer

    if tuple(map(int, torch.__version__.split('.')[:2])) < (2, 6):
        return

    def get_statistic(owner: Any, name: str) -> Any:
        """Replaces `getattr`, with which the history's methods are pickled."""
        if owner is not HistoryBuffer or name not in ('min', 'max', 'mean', 'current'):
            raise ValueError(f'The checkpoint refers to the attribute {name!r} of {owner!r}, which is not allowed.')
        return getattr(owner, name)

    array_builders = dict(_reconstruct=np.empty(0).__reduce__()[0], scalar=np.float64(0).__reduce__()[0])
    allowed: list[Any] = [
        HistoryBuffer,
        codecs.encode,
        np.ndarray,
        np.dtype,
        *(type(np.dtype(name)) for name in ('float32', 'float64', 'int32', 'int64')),
        (get_statistic, 'builtins.getattr'),
        *((f, f'numpy.{core}.multiarray.{name}') for name, f in array_builders.items() for core in ('core', '_core')),
    ]
    load_checkpoint = module.CheckpointLoader.load_checkpoint.__func__

    def load_with_history(*args: Any, **kwargs: Any) -> Any:
        already_allowed = torch.serialization.get_safe_globals()
        with torch.serialization.safe_globals([item for item in allowed if item not in already_allowed]):
            return load_checkpoint(*args, **kwargs)

    module.CheckpointLoader.load_checkpoint = classmethod(load_with_history)


def add_plugin_to_registries(registries: ModuleType) -> None:
    """Makes mmdet's registries import our classes on their next lookup, as they import mmdet's own."""
    for name in ('MODELS', 'TRANSFORMS', 'DATASETS', 'METRICS', 'HOOKS', 'LOOPS', 'RUNNERS'):
        registry = getattr(registries, name)
        registry._locations = [*registry._locations, 'mmdet_ttaod.engine.registration']
        registry._imported = False


def skip_mmpretrain_multimodal(mmdet: ModuleType) -> None:
    """With transformers 5, importing mmpretrain's BLIP raises, and so does `import mmdet.models`."""

    def disable_multimodal(dependency: ModuleType) -> None:
        if is_transformers_5():
            vars(dependency).update(WITH_MULTIMODAL=False)

    register_post_import_hook(disable_multimodal, 'mmpretrain.utils.dependency')


def patch_loss_reduction(dist_utils: Any) -> None:
    """Makes mmdet's `reduce_mean` skip its all-reduce within `use_rank_local_losses`."""

    class DistributedProxy(ObjectProxy):
        def is_available(self) -> bool:
            return not _has_rank_local_losses.get() and self.__wrapped__.is_available()

    dist_utils.dist = DistributedProxy(dist_utils.dist)


@contextmanager
def use_rank_local_losses() -> Iterator[None]:
    """mmdet's losses all-reduce their normalizers, so a rank that takes no step would block the others."""
    token = _has_rank_local_losses.set(True)
    try:
        yield
    finally:
        _has_rank_local_losses.reset(token)
