"""Chooses the classes to detect where there are no labels to take them from."""

from collections.abc import Mapping, Sequence
from typing import Any

from mmdet.registry import MODELS
from mmengine import Config

from ..datasets.class_prompts import resolve_class_prompts
from ..datasets.vocabulary import Vocabulary
from ..models.detectors import BaseDetectorWrapper, StockDetector
from ..utils.errors import require

_NO_CLASSES = 'This detector has an open vocabulary, so name the classes to detect with --classes.'


def check_classes(
    cfg: Config, class_names: Sequence[str] | None, prompts: Mapping[str, str] | None, detector: Mapping[str, Any]
) -> None:
    """Raises, before any weights are loaded, what `resolve_vocabulary` would for the wrapper config `detector`."""
    if class_names is None:
        require(issubclass(MODELS.get(detector['type']), StockDetector), _NO_CLASSES)
    else:
        _build_vocabulary(cfg, class_names, prompts)


def resolve_vocabulary(
    cfg: Config, class_names: Sequence[str] | None, prompts: Mapping[str, str] | None, detector: BaseDetectorWrapper
) -> Vocabulary:
    """`class_names`, or a closed-set detector's own. A merged checkpoint supplies the prompts that `prompts` lacks."""
    if class_names is not None:
        return _build_vocabulary(cfg, class_names, prompts)
    require(detector.class_names, _NO_CLASSES)
    return Vocabulary.from_names(detector.class_names or (), prompts, allow_commas=True)


def _build_vocabulary(cfg: Config, class_names: Sequence[str], prompts: Mapping[str, str] | None) -> Vocabulary:
    return Vocabulary.from_names(class_names, resolve_class_prompts(cfg.load_from, class_names, prompts))
