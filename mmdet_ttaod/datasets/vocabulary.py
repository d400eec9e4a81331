"""Class names, and the text that the detector reads for each."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..utils.errors import require, require_choice

MAX_CLASSES = 5000
_PROMPT_WITH_CONTEXT = re.compile(r'([^{}]*)\{([^{}]*[^{}\s][^{}]*)\}([^{}]*)')


def normalize_class_name(name: str) -> str:
    """Return a key that is equal for names that differ only in letter case, underscores or spacing."""
    return ' '.join(name.replace('_', ' ').casefold().split())


def split_prompt_context(text: str) -> tuple[str, str, str]:
    """Split `'a {hand} of a person'` into `('a ', 'hand', ' of a person')`. Without braces, all words are scored."""
    match = _PROMPT_WITH_CONTEXT.fullmatch(text)
    return (match[1], match[2].strip(), match[3]) if match else ('', text, '')


@dataclass(frozen=True)
class Vocabulary:
    """The class names in label order, and the text of each. Braces in a text enclose the words that are scored."""

    names: tuple[str, ...]
    texts: tuple[str, ...]

    @classmethod
    def from_names(
        cls, names: Sequence[str], prompts: Mapping[str, str] | None = None, allow_commas: bool = False
    ) -> 'Vocabulary':
        """Validate class names and derive their texts.

        Args:
            names: The class names. Names that differ only in letter case count once, unless each has a prompt.
            prompts: The text for each class whose name is not a suitable one.
            allow_commas: Whether to accept a name that looks like a comma-separated list of names.
        """
        require(not isinstance(names, str), f'classes must be a list, such as [{names!r}].')
        prompts = {str(name).strip(): str(text) for name, text in (prompts or {}).items() if text}
        spellings: dict[str, list[str]] = {}
        names = list(dict.fromkeys(str(name).strip() for name in names))
        for name in names:
            spellings.setdefault(name.casefold(), []).append(name)
        names = [
            name
            for name in names
            if (group := spellings[name.casefold()])[0] == name or all(other in prompts for other in group)
        ]
        require(names and all(names), 'classes must have at least one name, and no empty one.')
        require(len(names) <= MAX_CLASSES, f'{len(names):,} classes are over the limit of {MAX_CLASSES:,}.')
        normalized_prompts = {normalize_class_name(name): text for name, text in prompts.items()}
        normalized_names = [normalize_class_name(name) for name in names]
        for name in normalized_prompts:
            require_choice('class in a prompt:', name, normalized_names)
        name_by_text: dict[str, str] = {}
        for name in names:
            prompt = prompts.get(name) or normalized_prompts.get(normalize_class_name(name))
            if not prompt and not allow_commas:
                _check_not_a_list(name, is_only_name=len(names) == 1)
            text = _derive_text(name, prompt)
            require(
                text not in name_by_text,
                f'The classes {name_by_text.get(text)!r} and {name!r} both read as {text!r}. '
                'Give one of them its own text with --prompt NAME=TEXT.',
            )
            name_by_text[text] = name
        return cls(tuple(names), tuple(name_by_text))


def _check_not_a_list(name: str, is_only_name: bool) -> None:
    """Refuse `cat,dog`. Among other names, `tench, Tinca tinca` is one class, as data sets spell some."""
    members = [member.strip() for member in re.split('[,;]', name) if member.strip()]
    suggestion = ' '.join(f'"{member}"' if ' ' in member else member for member in members)
    require(
        not re.search('[,;]' if is_only_name else '[,;](?! )', name),
        f'The class name {name!r} looks like a list. Did you mean --classes {suggestion}? '
        'If it is one class, give it a text with --prompt NAME=TEXT.',
    )


def _derive_text(name: str, prompt: str | None) -> str:
    require(
        not prompt or not re.search('[{}]', prompt) or _PROMPT_WITH_CONTEXT.fullmatch(prompt),
        f'The prompt {prompt!r} of {name!r} must have at most one pair of braces, around the words that are scored.',
    )
    # The words in parentheses stay: they distinguish "bat_(animal)" from "bat_(sports)".
    return normalize_class_name(re.sub('[()]', ' ', prompt) if prompt else re.sub('[(){}]', ' ', name))
