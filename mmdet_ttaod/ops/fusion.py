"""Image-text attention with the image-side projections folded into the short text."""

from math import ceil

import torch
import torch.nn.functional as F
from mmdet.models.utils.vlfuse_helper import BiMultiHeadAttention, SingleScaleBiAttentionBlock
from torch import Tensor


class FastFusionBlock(SingleScaleBiAttentionBlock):
    """Keeps the image tokens in their dtype, which mmdet's fp32 layer scale would promote."""

    def forward(self, vision: Tensor, lang: Tensor, padding: Tensor | None) -> tuple[Tensor, Tensor]:
        vision, lang = self.layer_norm_v(vision), self.layer_norm_l(lang)
        vision_update, lang_update = self.attn(vision, lang, padding)
        vision = torch.addcmul(vision, self.drop_path(vision_update), self.gamma_v.to(vision.dtype))
        return vision, lang + self.drop_path(self.gamma_l * lang_update)


class FoldedBiAttention(BiMultiHeadAttention):
    """Equals mmdet's layer for an unpadded caption, without projecting the image tokens to `embed_dim`."""

    def forward(
        self,
        vision: Tensor,
        lang: Tensor,
        attention_mask_v: Tensor | None = None,
        attention_mask_l: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """`vision` is (B, N, C), `lang` (B, T, L), and `attention_mask_v` (B, N) is True on padding."""
        heads = (self.num_heads, self.head_dim)
        keys = self.l_proj(lang).unflatten(-1, heads) * self.scale
        folded_keys = torch.einsum('bthd,hdc->bhtc', keys, self.v_proj.weight.unflatten(0, heads))
        key_bias = torch.einsum('bthd,hd->bht', keys, self.v_proj.bias.view(heads))
        vision = vision.to(keys.dtype)
        # (B, heads * T, N): both softmaxes then run along or across long contiguous rows.
        logits = torch.baddbmm(key_bias.flatten(1)[..., None], folded_keys.flatten(1, 2), vision.transpose(1, 2))

        text_weights = self._apply_dropout(logits.unflatten(1, (self.num_heads, -1)).softmax(2).flatten(1, 2))
        values = self.values_l_proj(lang).unflatten(-1, heads)
        folded_values = torch.einsum('bthd,chd->bhtc', values, self.out_v_proj.weight.unflatten(1, heads))
        vision_update = torch.baddbmm(self.out_v_proj.bias, text_weights.transpose(1, 2), folded_values.flatten(1, 2))

        if attention_mask_v is not None:
            logits = logits.masked_fill(attention_mask_v[:, None], -torch.inf)
        image_weights = self._apply_dropout(logits.softmax(2))
        pooled = (image_weights @ vision).unflatten(1, (self.num_heads, -1))
        weight_sums = image_weights.sum(2).unflatten(1, (self.num_heads, -1)).transpose(1, 2)  # not 1 after dropout
        lang_values = torch.einsum('bhtc,hdc->bthd', pooled, self.values_v_proj.weight.unflatten(0, heads))
        lang_values = lang_values + weight_sums[..., None] * self.values_v_proj.bias.view(heads)
        return vision_update, self.out_l_proj(lang_values.flatten(2))

    def _apply_dropout(self, weights: Tensor) -> Tensor:
        if not (self.training and self.dropout):
            return weights
        if not weights.is_cpu:
            return F.dropout(weights, self.dropout)
        # A CPU random_bits random numbers one at a time, so each 64-bit draw gives the mask of four weights.
        random_bits = (
            torch.empty(ceil(weights.numel() / 4), dtype=torch.int64).random_(-(2**63), None).view(torch.int16)
        )
        keep_mask = random_bits[: weights.numel()].view(weights.shape) >= round((self.dropout - 0.5) * 2**16)
        return (weights * keep_mask.view(torch.uint8)).div_(1 - self.dropout)
