"""Applies the class prompts that a merged checkpoint stores."""

from collections.abc import Mapping, Sequence

from ..utils.errors import require
from ..utils.merged_checkpoint import read_merged_metadata
from ..utils.storage import PathLike
from .vocabulary import normalize_class_name


def resolve_class_prompts(
    checkpoint: PathLike | None, class_names: Sequence[str], prompts: Mapping[str, str] | None = None
) -> dict[str, str]:
    """The prompts for `Vocabulary.from_names`: the user's `prompts`, and a merged checkpoint's for the other classes.

    If tasks gave one class name different prompts, the task that shares the most classes with `class_names` wins.
    A tie raises `InputError`.
    """
    resolved = dict(prompts or {})
    names = {normalize_class_name(str(name)): str(name).strip() for name in class_names}
    tasks = [
        {normalize_class_name(name): text for name, text in task['classes'].items()}
        for task in (read_merged_metadata(checkpoint) or {}).get('tasks', ())
    ]
    overlaps = [len(task.keys() & names.keys()) for task in tasks]
    for key in sorted(names.keys() - set(map(normalize_class_name, resolved))):
        candidates = [(overlap, task[key]) for overlap, task in zip(overlaps, tasks, strict=True) if key in task]
        texts = sorted({text for overlap, text in candidates if overlap == max(candidates)[0]})
        require(
            len(texts) < 2,
            f'The tasks in {checkpoint} have different prompts for the class {names[key]!r}: {texts}. '
            'Choose one with --prompt NAME=TEXT.',
        )
        if texts and texts[0] != key:
            resolved[names[key]] = texts[0]
    return resolved
