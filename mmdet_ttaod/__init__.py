"""Test-time adaptation and model editing for object detectors.

Importing the package is cheap. It arranges for upstream packages to be patched, and for our classes to
appear in mmdet's registries, when those are first used.
"""

from importlib.util import find_spec
from typing import Any

from . import compat
from .utils.paths import config_path
from .version import __version__

__all__ = ['AdaptiveDetector', '__version__', 'config_path']

if find_spec('mmdet') is None:
    raise ModuleNotFoundError('mmdet_ttaod needs mmdet. In a clone, run: pip install ".[lite]"', name='mmdet')
compat.install_patches()


def __getattr__(name: str) -> Any:
    if name == 'AdaptiveDetector':
        from .apis.adaptive_detector import AdaptiveDetector

        return AdaptiveDetector
    raise AttributeError(f'module {__name__!r} has no attribute {name!r}')
