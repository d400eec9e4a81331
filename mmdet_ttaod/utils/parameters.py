"""Runs a module with other parameter values."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from torch import Tensor, nn


@contextmanager
def substitute_parameters(module: nn.Module, values: Mapping[str, Tensor]) -> Iterator[None]:
    """Computes with `values` in place of the parameters of those names, which stay unchanged."""
    slots = [(module.get_submodule(name.rpartition('.')[0])._parameters, name.rpartition('.')[2]) for name in values]
    originals = [table[name] for table, name in slots]
    try:
        for (table, name), value in zip(slots, values.values(), strict=True):
            table[name] = value  # type: ignore[assignment]
        yield
    finally:
        for (table, name), original in zip(slots, originals, strict=True):
            table[name] = original
