"""Layer runners, which either keep its activations, or recompute them in the backward pass."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

Runner = Callable[..., Any]


def run_directly(layer: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return layer(*args, **kwargs)


def run_checkpointed(layer: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return layer(*args, **kwargs)
    return checkpoint(layer, *args, use_reentrant=False, **kwargs)
