"""Restores the transformers 4 APIs that mmdet 3.3's language models use and transformers 5 removed."""

from importlib.metadata import version
from typing import Any


def is_transformers_5() -> bool:
    """Returns whether the major version of transformers is 5 or later."""
    return int(version('transformers').split('.')[0]) >= 5


def to_additive_mask(mask: Any) -> Any:
    """Converts a (B, T) or (B, T, T) boolean attention mask to the 4-D additive mask that every version accepts.

    A 4-D boolean mask would be added as zeros and ones under eager attention, and mask nothing.
    """
    mask = mask[:, None, None] if mask.dim() == 2 else mask[:, None]
    return (1.0 - mask.float()) * -1e30


def restore_modeling_helpers(modeling_utils: Any) -> None:
    """mmdet swallows the failed import of this helper, which disables GLIP's BERT layers."""
    if not hasattr(modeling_utils, 'apply_chunking_to_forward'):
        from transformers.pytorch_utils import apply_chunking_to_forward

        modeling_utils.apply_chunking_to_forward = apply_chunking_to_forward


def patch_fusion_layers(module: Any) -> None:
    """GLIP's BERT layers inherit two methods from transformers, which has since dropped one and changed the other."""

    if not is_transformers_5():
        return

    def attend(self: Any, text: Any, mask: Any, *args: Any, **options: Any) -> tuple[Any, ...]:
        attended, *rest = self.self(text, mask, *args, **options)
        return self.output(attended, text), *rest

    module.BertEncoderLayer.get_extended_attention_mask = lambda self, mask, *unused: to_additive_mask(mask)
    module.BertAttention.forward = attend


def patch_language_model(module: Any) -> None:
    """transformers 5 has no `batch_encode_plus` and refuses a 3-D attention mask."""
    from transformers import PreTrainedTokenizerBase

    if hasattr(PreTrainedTokenizerBase, 'batch_encode_plus'):
        return
    PreTrainedTokenizerBase.batch_encode_plus = lambda self, texts, **options: self(texts, **options)
    stock_forward = module.BertEncoder.forward

    def forward(self: Any, tokens: dict[str, Any]) -> dict[str, Any]:
        mask = tokens['attention_mask']
        if mask.dim() != 3:
            return stock_forward(self, tokens)
        return {**stock_forward(self, {**tokens, 'attention_mask': to_additive_mask(mask)}), 'masks': mask}

    module.BertEncoder.forward = forward
