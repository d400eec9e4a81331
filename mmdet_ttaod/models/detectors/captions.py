"""Class texts as BERT captions, such as "cat. traffic light. ", split so that each fits the token limit."""

import re
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from mmdet.registry import MODELS
from torch import Tensor, nn

from ...compat.bert import to_additive_mask
from ...datasets.vocabulary import split_prompt_context
from ...utils.errors import require
from ...utils.storage import read_json
from .downloads import get_model_directory

_SPECIAL_TOKEN_COUNT = 2  # [CLS] and [SEP]


class Caption(NamedTuple):
    """The T tokens of consecutive classes."""

    first_class: int
    tokens: Tensor  # (1, T)
    positions: Tensor  # (1, T)
    attention_mask: Tensor  # (1, T, T), true where attention is allowed
    class_tokens: Tensor  # (classes, T), 1 for the tokens that score each class

    def compute_class_scores(self, logits: Tensor, class_count: int) -> Tensor:
        """Maps (..., T) logits to (..., class_count) scores: the mean over a class's tokens, 0 in other captions."""
        scores = logits.sigmoid() @ (self.class_tokens / self.class_tokens.sum(1, keepdim=True)).T
        return F.pad(scores, (self.first_class, class_count - self.first_class - len(self.class_tokens)))


class _Phrase(NamedTuple):
    tokens: list[int]
    scored_start: int
    scored_end: int


@MODELS.register_module()
class CaptionEncoder(nn.Module):
    """Has the state-dict keys and arguments of mmdet's `BertModel`, but downloads no weights."""

    def __init__(
        self,
        name: str,
        max_tokens: int = 256,
        use_sub_sentence_represent: bool = False,
        add_pooling_layer: bool = False,
        **unused: Any,
    ) -> None:
        from transformers import BertConfig, BertModel, BertTokenizerFast

        super().__init__()
        directory = get_model_directory(name, ['vocab.txt'])
        self.tokenizer = BertTokenizerFast.from_pretrained(directory)
        # BERT-base, unless the directory describes another BERT, on its own or as a detector's text encoder.
        fields = read_json(directory / 'config.json') if (directory / 'config.json').is_file() else {}
        config = BertConfig(**fields.get('text_config', fields))
        body: Any = nn.ModuleDict(dict(model=BertModel(config, add_pooling_layer=add_pooling_layer)))
        body.language_dim = config.hidden_size
        self.language_backbone: Any = nn.Sequential(OrderedDict(body=body))
        self.max_tokens, self.separates_phrases = max_tokens, use_sub_sentence_represent

    def build_captions(self, texts: Sequence[str], device: torch.device) -> list[Caption]:
        """Returns as few captions as hold one phrase for each of `texts`, in order."""
        groups: list[list[_Phrase]] = [[]]
        token_count = _SPECIAL_TOKEN_COUNT
        for phrase in map(self._tokenize_phrase, texts):
            if token_count + len(phrase.tokens) + 1 > self.max_tokens:
                groups.append([])
                token_count = _SPECIAL_TOKEN_COUNT
            token_count += len(phrase.tokens) + 1
            groups[-1].append(phrase)
        return [self._build_caption(sum(map(len, groups[:index])), group, device) for index, group in enumerate(groups)]

    def _tokenize_phrase(self, text: str) -> _Phrase:
        # A period or a question mark would end the phrase early.
        parts = [re.sub(r'[.?]', ' ', part) for part in split_prompt_context(text)]
        prefix, scored, suffix = self.tokenizer(parts, add_special_tokens=False).input_ids
        tokens = prefix + scored + suffix
        advice = 'Describe the class in English with --prompt NAME=TEXT.'
        is_readable = scored and not set(tokens) & set(self.tokenizer.all_special_ids)
        require(is_readable, f'The text encoder cannot read {text!r}. {advice}')
        require(
            len(tokens) + 1 + _SPECIAL_TOKEN_COUNT <= self.max_tokens,
            f'{text[:40]!r} is over {self.max_tokens} tokens. {advice}',
        )
        return _Phrase(tokens, len(prefix), len(prefix) + len(scored))

    def _build_caption(self, first_class: int, phrases: list[_Phrase], device: torch.device) -> Caption:
        tokenizer = self.tokenizer
        period = tokenizer.convert_tokens_to_ids('.')
        parts = [[tokenizer.cls_token_id], *([*phrase.tokens, period] for phrase in phrases), [tokenizer.sep_token_id]]
        if not self.separates_phrases:  # GLIP's captions have no final period.
            parts[-2].pop()
        tokens = torch.tensor([token for part in parts for token in part])
        part_indices = torch.tensor([index for index, part in enumerate(parts) for _ in part])
        offsets = torch.cat([torch.arange(len(part)) for part in parts])
        if self.separates_phrases:
            positions, attention_mask = offsets, part_indices[:, None] == part_indices
        else:
            positions, attention_mask = (
                torch.arange(len(tokens)),
                torch.ones(len(tokens), len(tokens), dtype=torch.bool),
            )
        starts, ends = torch.tensor([phrase[1:] for phrase in phrases]).split(1, 1)
        class_tokens = (
            (torch.arange(1, len(phrases) + 1)[:, None] == part_indices) & (starts <= offsets) & (offsets < ends)
        )
        tensors = (tokens[None], positions[None], attention_mask[None], class_tokens.float())
        return Caption(first_class, *(tensor.to(device) for tensor in tensors))

    def forward(self, caption: Caption) -> Tensor:
        """Returns BERT's last hidden state, (T, width)."""
        bert = self.language_backbone.body.model
        x = bert.embeddings(caption.tokens, torch.zeros_like(caption.tokens), caption.positions)
        return bert.encoder(x, attention_mask=to_additive_mask(caption.attention_mask))[0][0]
