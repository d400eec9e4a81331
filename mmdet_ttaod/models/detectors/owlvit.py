"""OWL-ViT, on the weights of transformers' `OwlViTForObjectDetection`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from mmdet.registry import MODELS
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torchvision.ops import box_convert, generalized_box_iou, sigmoid_focal_loss

from ...datasets.vocabulary import split_prompt_context
from ...ops.attention import append_prefix, attend
from ...ops.constants import constant
from ...structures.detections import Detections, Prompts, Queries
from ...utils.errors import require
from .base import get_non_finite_loss
from .checkpoints import build_uninitialized, read_checkpoint
from .downloads import get_model_directory
from .open_vocabulary import OpenVocabularyDetector

_FILES = ('config.json', 'vocab.json', 'merges.txt', 'tokenizer_config.json', 'special_tokens_map.json')
_FOCAL_ALPHA = 0.3


@MODELS.register_module()
class OwlViTDetector(OpenVocabularyDetector):
    """An image smaller than the native size fills the top left of the canvas, and the rest is not computed.

    Args:
        pretrained: A Hugging Face repository or a directory, for the architecture, tokenizer and weights.
        checkpoint: Other weights for that architecture.
        template: The format string into which each class's text is inserted.
        name, **options: See `OpenVocabularyDetector`.
    """

    fp32_layers = ('box_head.dense2', 'class_head.logit_', 'owlvit.text_projection')
    ffn_output_pattern = r'owlvit\.(vision|text)_model\.encoder\.layers\.\d+\.mlp\.fc2'
    language_prefix = 'owlvit.text_model'
    replayable = True

    def __init__(
        self,
        name: str,
        pretrained: str,
        checkpoint: str | None = None,
        template: str = 'a photo of a {}',
        **options: Any,
    ) -> None:
        from transformers import CLIPTokenizerFast, OwlViTConfig, OwlViTForObjectDetection

        loaded = read_checkpoint(checkpoint or pretrained)
        directory = get_model_directory(
            checkpoint if checkpoint and Path(checkpoint, 'merges.txt').is_file() else pretrained, _FILES
        )
        config = OwlViTConfig.from_pretrained(directory)
        net = build_uninitialized(lambda: OwlViTForObjectDetection(config))
        super().__init__(net, name, checkpoint=loaded, **options)
        self.tokenizer = CLIPTokenizerFast.from_pretrained(directory)
        self.template = template
        self.patch_size = config.vision_config.patch_size
        self.grid_size = config.vision_config.image_size // self.patch_size

    @property
    def visual_prompt_widths(self) -> list[int]:
        return [layer.mlp.fc1.in_features for layer in self.net.owlvit.vision_model.encoder.layers]

    def _prepare_classes(self, texts: Sequence[str]) -> None:
        # One embedding stands for a whole text, so context words are read like the rest.
        sentences = [self.template.format(''.join(split_prompt_context(text))) for text in texts]
        tokens = self.tokenizer(sentences, padding=True, return_tensors='pt')
        limit = self.net.config.text_config.max_position_embeddings
        for text, length in zip(texts, tokens.attention_mask.sum(1).tolist(), strict=True):
            require(
                length <= limit,
                f'{text!r} is too long for {self.name}: {length} tokens, and the limit is {limit}. '
                'Give a shorter text with --prompt NAME=TEXT.',
            )
        self.tokens = tokens.to(self.device)

    def _encode_text(self) -> Tensor:
        return self.net.owlvit.text_model(self.tokens.input_ids, self.tokens.attention_mask).pooler_output

    def _remove_padding(self, layer: str, keys: Tensor) -> Tensor:
        return (
            keys[self.tokens.attention_mask.bool()] if layer.startswith(self.language_prefix) else keys.flatten(0, -2)
        )

    def _encode_image(
        self, image: Tensor, prompts: Sequence[Tensor] | None, means: list[Tensor] | None = None
    ) -> Tensor:
        """Maps (B, 3, H, W) images to (B, 1 + patches, width) tokens. Appends each block's mean input to `means`."""
        vision = self.net.owlvit.vision_model
        position = vision.embeddings.position_embedding.weight
        patches = vision.embeddings.patch_embedding(self._normalize(image))
        patch_positions = position[1:].unflatten(0, (self.grid_size, -1))[: patches.shape[2], : patches.shape[3]]
        x = patches.flatten(2).transpose(1, 2) + patch_positions.flatten(0, 1)
        class_token = (vision.embeddings.class_embedding + position[0]).expand(len(x), 1, -1)
        x = vision.pre_layernorm(torch.cat([class_token, x], 1))
        run = self._get_layer_runner(image[:, 0].numel())
        for index, layer in enumerate(vision.encoder.layers):
            if means is not None:
                means.append(x.mean((0, 1)))
            x = run(_run_block, layer, x, None if prompts is None else prompts[index])
        return vision.post_layernorm(x)

    def _compute_token_means(self, image: Tensor) -> list[Tensor]:
        means: list[Tensor] = []
        self._encode_image(image[None], None, means)
        return means

    def _compute_outputs(self, images: Sequence[Tensor], prompts: Prompts) -> list[tuple[Tensor, Tensor, Tensor]]:
        """Returns each image's (Q, 4) normalized (cx, cy, w, h) boxes, (Q, classes) logits and (Q, D) features."""
        text = self._project_text(self._get_text_features(prompts))
        same_size = len({image.shape for image in images}) == 1
        images = [image.to(self.device, non_blocking=True) for image in images]
        batches = [torch.stack(images)] if same_size else [image[None] for image in images]
        outputs = (self._compute_batch_outputs(batch, text, prompts.visual) for batch in batches)
        return [image_outputs for batch_outputs in outputs for image_outputs in zip(*batch_outputs, strict=True)]

    def _project_text(self, text_features: Tensor) -> Tensor:
        return F.normalize(self.net.owlvit.text_projection(text_features), dim=-1)

    def _compute_batch_outputs(
        self, batch: Tensor, text: Tensor, visual_prompts: Sequence[Tensor] | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """`_compute_outputs` for a (B, 3, H, W) `batch` and (classes, D) projected `text`, with a batch axis."""
        head = self.net.class_head
        rows, columns = (int(side) // self.patch_size for side in batch.shape[2:])
        tokens = self._encode_image(batch, visual_prompts)
        tokens = self.net.layer_norm(tokens[:, 1:] * tokens[:, :1])
        bias, scale = _compute_box_prior(rows, columns, self.grid_size, self.device)
        boxes = (self.net.box_head(tokens) + bias).sigmoid() * scale
        features = F.normalize(head.dense0(tokens).float(), dim=-1)
        with self._disable_autocast():
            logits = (features @ text.T + head.logit_shift(tokens)) * (F.elu(head.logit_scale(tokens)) + 1)
        return boxes, logits, features

    def _predict_queries(self, images: Sequence[Tensor], prompts: Prompts) -> list[Queries]:
        return [
            Queries(box_convert(boxes, 'cxcywh', 'xyxy'), logits.sigmoid(), features)
            for boxes, logits, features in self._compute_outputs(images, prompts)
        ]

    def _compute_losses(
        self, images: Sequence[Tensor], targets: Sequence[Detections], prompts: Prompts
    ) -> dict[str, Tensor]:
        """Bipartite matching with focal, L1 and GIoU terms of equal weight."""
        outputs = self._compute_outputs(images, prompts)
        with self._disable_autocast():
            if non_finite_loss := get_non_finite_loss(*(tensor for output in outputs for tensor in output[:2])):
                return non_finite_loss
            terms = [
                _compute_matched_losses(*output[:2], target) for output, target in zip(outputs, targets, strict=True)
            ]
            total = torch.stack(terms).sum(0) / max(sum(map(len, targets)), 1)
        return dict(zip(('loss_cls', 'loss_bbox', 'loss_iou'), total, strict=True))


@constant
def _compute_box_prior(rows: int, columns: int, grid_size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns the logits of a patch-sized box at each patch's lower right corner, and the canvas-to-image scale."""
    edges = torch.arange(1, grid_size + 1) / grid_size
    prior = F.pad(torch.cartesian_prod(edges[:rows], edges[:columns]).flip(1), (0, 2), value=1 / grid_size)
    bias = (prior + 1e-4).log() - (1e-4 - prior).log1p()
    return bias.to(device), torch.tensor([grid_size / columns, grid_size / rows] * 2, device=device)


def _run_block(layer: Any, x: Tensor, prompt: Tensor | None) -> Tensor:
    attention = layer.self_attn
    normed = layer.layer_norm1(x).to(attention.q_proj.compute_dtype)
    key, value = attention.k_proj(normed), attention.v_proj(normed)
    if prompt is not None:
        prefix = layer.layer_norm1(prompt)
        key, value = append_prefix(key, attention.k_proj(prefix)), append_prefix(value, attention.v_proj(prefix))
    x = x + attention.out_proj(attend(attention.q_proj(normed), key, value, attention.num_heads))
    return x + layer.mlp(layer.layer_norm2(x))


def _compute_matched_losses(boxes: Tensor, logits: Tensor, target: Detections) -> Tensor:
    """Returns the summed classification, L1 and GIoU losses of one image, (3,)."""
    background_loss = sigmoid_focal_loss(logits, torch.zeros_like(logits), _FOCAL_ALPHA)
    target_logits = logits[:, target.labels]
    costs = torch.stack(
        [
            sigmoid_focal_loss(target_logits, torch.ones_like(target_logits), _FOCAL_ALPHA)
            - background_loss[:, target.labels],
            (boxes[:, None] - box_convert(target.boxes, 'xyxy', 'cxcywh')).abs().sum(2),
            1 - generalized_box_iou(box_convert(boxes, 'cxcywh', 'xyxy'), target.boxes),
        ]
    )
    query_indices, target_indices = linear_sum_assignment(costs.detach().sum(0).nan_to_num().cpu())
    return costs[:, query_indices, target_indices].sum(1) + F.pad(background_loss.sum()[None], (0, 2))
