"""Changes attributes for the duration of a context."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any


@contextmanager
def override_attributes(objects: Iterable[Any], **values: Any) -> Iterator[None]:
    """Sets these attributes on each of `objects`, and restores their previous values on exit."""
    with ExitStack() as stack:
        for item in objects:
            for name, value in values.items():
                stack.callback(setattr, item, name, getattr(item, name))
                setattr(item, name, value)
        yield
