"""The error for invalid input, and helpers for its messages."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches
from typing import Any


class InputError(ValueError):
    """A file, flag or setting is invalid. The command prints the message without a traceback."""


def require(condition: Any, message: str) -> None:
    """Raise `InputError(message)` unless `condition` is true."""
    if not condition:
        raise InputError(message)


def require_choice(kind: str, value: Any, choices: Collection[str]) -> None:
    """Raise an `InputError` that suggests the closest choice, unless `value` is one of `choices`."""
    if value not in choices:
        raise InputError(
            f'Unknown {kind} {value!r}.{format_suggestion(value, choices)} Choose from: {", ".join(choices)}.'
        )


def format_suggestion(value: Any, choices: Iterable[str]) -> str:
    """Return a sentence that names the choice closest to `value`, with a leading space, or '' if none is close."""
    by_key = {choice.casefold(): choice for choice in choices}
    return ''.join(f' Did you mean {by_key[key]!r}?' for key in get_close_matches(str(value).casefold(), by_key, 1))


def format_truncated_list(names: Iterable[Any], max_count: int = 3) -> str:
    """Return the first `max_count` names for a message, and the number of the others."""
    texts = [str(name) for name in names]
    return ', '.join(texts[:max_count]) + (f' and {len(texts) - max_count} more' if len(texts) > max_count else '')
