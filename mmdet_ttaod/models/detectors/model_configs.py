"""Reads the `model` field of mmdet's configs."""

from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

from mmengine import Config, ConfigDict

from ...compat.openmmlab import get_package_directory
from ...utils.errors import require

# Reentrant and fairscale checkpointing break forward hooks and `use_weights`. Neither changes a result.
_CHECKPOINTING_OFF = dict(with_cp=False, num_cp=0, use_checkpoint=False)


def read_stock_config(architecture: str, overrides: dict[str, Any] | None = None) -> ConfigDict:
    """Returns the model of `architecture`, a path within mmdet's `configs/`, with `overrides` merged in."""
    config = Config.fromfile(Path(get_package_directory('mmdet'), '.mim', 'configs', architecture), lazy_import=False)
    return read_model_config(config.model, None, overrides)


def read_model_config(
    model: Mapping[str, Any] | None, architecture: str | None, overrides: dict[str, Any] | None
) -> ConfigDict:
    """Returns a copy of an mmdet model config, with gradient checkpointing turned off.

    Args:
        model: The `model` field of an mmdet config.
        architecture: Instead of `model`, a config that mmdet ships, relative to its `configs/`.
        overrides: Fields to merge into the model.
    """
    if model is None:
        require(architecture, 'A detector config needs either model or architecture; got neither.')
        return read_stock_config(str(architecture), overrides)
    config = Config(dict(model=deepcopy(dict(model))))
    config.merge_from_dict(dict(model=overrides or {}))
    _disable_checkpointing(config.model)
    return config.model


def _disable_checkpointing(config: dict[str, Any]) -> None:
    for key, value in config.items():
        if key in _CHECKPOINTING_OFF:
            config[key] = _CHECKPOINTING_OFF[key]
        elif isinstance(value, dict):
            _disable_checkpointing(value)
