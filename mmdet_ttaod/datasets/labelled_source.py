"""Loads the labelled data that a config's `data` field describes."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..utils.errors import require
from .class_prompts import resolve_class_prompts
from .formats import read_annotations
from .formats.image_locator import locate_images
from .formats.splits import Purpose
from .labelled import LabelledSet
from .vocabulary import Vocabulary


class LabelledSource:
    """Reads the labels once, and pairs them with the original images or with a copy of those.

    Args:
        settings: `path`, and optionally `images`, `split`, `classes`, `known_classes`, `prompts`, `voc_offset`,
            and `checkpoint`, which supplies the prompts of its merged tasks.
            The classes are `classes`, else `known_classes` if those cover the data's, else the data's.
        purpose: Decides the default split. `shots` never defaults to a validation or test split.
    """

    def __init__(self, settings: Mapping[str, Any], purpose: Purpose = 'scoring') -> None:
        require(settings.get('path'), 'data.path is not set. Name the labelled data with --data.')
        self.image_directory = _resolve_alternatives(settings['images']) if settings.get('images') else None
        annotations = read_annotations(
            _resolve_alternatives(settings['path']), settings.get('split'), purpose, settings.get('voc_offset') or 0
        )
        requested, known = settings.get('classes'), settings.get('known_classes')
        names = requested or (known if known and annotations.is_covered_by(known) else list(annotations.categories))
        require(names, f'{annotations.source} names no classes.')
        prompts = resolve_class_prompts(settings.get('checkpoint'), names, settings.get('prompts'))
        allow_commas = not requested or not annotations.find_unmatched_names(requested)
        self.vocabulary = Vocabulary.from_names(names, prompts, allow_commas)
        if requested:
            annotations.check_class_names(self.vocabulary.names)
        self.annotations = annotations.select_classes(self.vocabulary.names)

    def load(self, limit: int | None = None, image_directory: str | Path | None = None) -> LabelledSet:
        """Locate and check the first `limit` images: in `image_directory`, else in `images`, else beside the labels."""
        return locate_images(self.annotations, image_directory or self.image_directory, limit)


def load_labelled_data(
    settings: Mapping[str, Any], purpose: Purpose = 'scoring', limit: int | None = None
) -> tuple[LabelledSet, Vocabulary]:
    """Return the first `limit` images of the data that `settings` describes, and its classes. See `LabelledSource`."""
    source = LabelledSource(settings, purpose)
    return source.load(limit), source.vocabulary


def _resolve_alternatives(written: str | Path) -> Path:
    """Return the path as written if it exists, else the one alternative of `data/{A,B}/test.json` that does."""
    path = Path(written).expanduser()
    match = re.fullmatch(r'(.*)\{([^{}]*,[^{}]*)\}(.*)', str(path))
    if path.exists() or not match:
        return path
    existing = [candidate for name in match[2].split(',') if (candidate := Path(match[1] + name + match[3])).exists()]
    require(len(existing) <= 1, f'{path} is ambiguous: {" and ".join(map(str, existing))} exist. Keep one of them.')
    return existing[0] if existing else path
