"""Caches for tensors that are computed once and read by many passes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache, wraps
from typing import TypeVar

import torch

_Value = TypeVar('_Value')
_collected: ContextVar[list[object] | None] = ContextVar('collected', default=None)


def constant(function: Callable[..., _Value]) -> Callable[..., _Value]:
    """Decorator that caches the tensors returned by a function of hashable arguments, such as shapes."""
    cached_function = lru_cache(maxsize=128)(torch.inference_mode(False)(function))

    @wraps(function)
    def get_constant(*key: object) -> _Value:
        value = cached_function(*key)
        if (constants := _collected.get()) is not None:
            constants.append(value)
        return value

    return get_constant


@contextmanager
def collect_constants() -> Iterator[list[object]]:
    """Yields a list of the cached values read within the context, which keeps them alive after eviction."""
    constants: list[object] = []
    token = _collected.set(constants)
    try:
        yield constants
    finally:
        _collected.reset(token)
