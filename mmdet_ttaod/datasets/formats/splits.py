"""Recognizes split names, and selects one split of a data set."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Literal

from ...utils.errors import InputError, format_truncated_list, require

Purpose = Literal['scoring', 'shots']
UNSPLIT = ''  # the name of the whole of a data set that declares no splits

_KIND_BY_WORD = {
    **dict.fromkeys(('train', 'training'), 'train'),
    **dict.fromkeys(('val', 'valid', 'validation', 'minival'), 'val'),
    **dict.fromkeys(('test', 'testing'), 'test'),
    'trainval': 'trainval',
}


def get_split_kind(name: str) -> str | None:
    """Return `train`, `val`, `test` or `trainval` if a word of `name` says so, as in `lvis_v1_val` or `Valid`."""
    kinds = {_KIND_BY_WORD.get(word) for word in re.findall('[a-z]+', name.lower())} - {None}
    return 'trainval' if len(kinds) > 1 else next(iter(kinds), None)


def get_directory_kind(name: str) -> str | None:
    """Return the split kind of a directory or list that is named only after a split, such as `val2017`."""
    return _KIND_BY_WORD.get(name.lower().rstrip('0123456789'))


def match_split(names: Collection[str], requested: str) -> list[str]:
    """Return the best matches of `requested`: itself, else in another letter case, else its synonyms."""
    kind = _KIND_BY_WORD.get(requested.lower())
    return (
        [name for name in names if name == requested]
        or [name for name in names if name.casefold() == requested.casefold()]
        or [name for name in names if kind and get_directory_kind(name) == kind]
        or [name for name in names if kind and get_split_kind(name) == kind]
    )


def select_split(
    source: Path, names: Collection[str], requested: str | None, purpose: Purpose, prefer_test: bool = False
) -> str:
    """Return the member of `names` to read.

    Args:
        source: The data set, for error messages.
        names: Its splits, which may include `UNSPLIT`.
        requested: The split that the user named, which must exist.
        purpose: Without `requested`, `scoring` takes the validation or test split, and `shots` the training split.
        prefer_test: Whether `scoring` takes the test split where both exist.
    """
    named = [name for name in names if name != UNSPLIT]
    choices = f'Its splits are: {format_truncated_list(named, 10)}.' if named else 'It is not divided into splits.'
    defaults = ['train'] if purpose == 'shots' else ['test', 'val'] if prefer_test else ['val', 'test']
    for candidate in [requested] if requested else defaults:
        if matches := match_split(named, candidate):
            require(
                len(matches) == 1,
                f'The split {candidate!r} of {source} could be {" or ".join(matches)}. Name one with --split.',
            )
            return matches[0]
    require(not requested, f'{source} has no split {requested!r}. {choices}')
    require(
        purpose != 'shots' or not any(map(get_split_kind, named)),
        f'{source} has no training split, and shots come from another only if --split names it. {choices}',
    )
    if UNSPLIT in names or len(names) == 1:
        return UNSPLIT if UNSPLIT in names else named[0]
    raise InputError(f'{source} has no split {defaults[0]!r}. {choices} Name one with --split.')
