"""Grounding DINO and MM-Grounding-DINO, on mmdet's modules."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from mmdet.models.layers.transformer.utils import inverse_sigmoid
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import bbox_cxcywh_to_xyxy
from mmengine import ConfigDict
from torch import Tensor

from ...ops.deformable import FeatureLevels
from ...ops.recompute import Runner, run_checkpointed
from ...structures.detections import Queries
from .base import get_non_finite_loss
from .captions import Caption
from .dino_loss import compute_dino_losses
from .grounded import GroundedDetector
from .hugging_face import convert_grounding_dino_weights, is_hugging_face
from .model_configs import read_stock_config
from .token_grid import TokenGrid, build_token_grid, compute_sine_embedding

_TRAINING_CONFIG = 'grounding_dino/grounding_dino_swin-t_finetune_16xb2_1x_coco.py'
_LABEL_EMBEDDING_KEY = 'dn_query_generator.label_embedding.weight'
_BOX_EMBEDDING_WIDTH = 128


@MODELS.register_module()
class GroundingDINODetector(GroundedDetector):
    fp32_layers = ('bbox_head', 'memory_trans_fc', 'text_feat_map')
    replayable = True

    @staticmethod
    def _prepare_config_and_weights(model: ConfigDict, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        model.encoder.num_cp = 0
        # mmdet's configs for the original checkpoints are for inference only, and have no matcher.
        model.train_cfg = model.train_cfg or read_stock_config(_TRAINING_CONFIG).train_cfg
        if is_hugging_face(weights):
            weights = convert_grounding_dino_weights(weights, model.decoder.num_layers)
        # The checkpoints converted from the original release lack this table, which only denoising
        # queries use. mmdet initializes it from a standard normal distribution; here the seed is fixed.
        shape = (model.bbox_head.num_classes, model.encoder.fusion_layer_cfg.v_dim)
        return {_LABEL_EMBEDDING_KEY: torch.randn(shape, generator=torch.Generator().manual_seed(0)), **weights}

    def _predict_caption_queries(
        self, maps: Sequence[Tensor], samples: list[DetDataSample], caption: Caption, text: Tensor, run: Runner
    ) -> Queries:
        memory, text, levels, grid = self._run_encoder(maps, samples, caption, text, run)
        proposals = self._select_proposals(memory, grid, text)[1]
        states, references = self._run_decoder(memory, levels, grid, text, proposals, ())
        logits, boxes = self._run_head(len(states) - 1, states[-1], references[-1], text)
        with self._disable_autocast():
            return Queries(
                bbox_cxcywh_to_xyxy(boxes), caption.compute_class_scores(logits, len(self.texts)), states[-1]
            )

    def _compute_caption_losses(
        self, maps: Sequence[Tensor], samples: list[DetDataSample], caption: Caption, text: Tensor, run: Runner
    ) -> dict[str, Tensor]:
        *denoising, denoising_meta = self.net.dn_query_generator(samples)
        memory, text, levels, grid = self._run_encoder(maps, samples, caption, text, run)
        proposal_logits, proposals = self._select_proposals(memory, grid, text)
        states, references = self._run_decoder(memory, levels, grid, text, proposals, denoising)
        layers = [self._run_head(index, *pair, text) for index, pair in enumerate(zip(states, references, strict=True))]
        logits, boxes = map(torch.stack, zip(*layers, strict=True))
        encoder_outputs = proposal_logits[None], proposals.sigmoid()[None]
        with self._disable_autocast():
            return get_non_finite_loss(logits, boxes, *encoder_outputs) or compute_dino_losses(
                self.net.bbox_head, (logits, boxes), encoder_outputs, samples, denoising_meta
            )

    def _run_encoder(
        self, maps: Sequence[Tensor], samples: list[DetDataSample], caption: Caption, text: Tensor, run: Runner
    ) -> tuple[Tensor, Tensor, FeatureLevels, TokenGrid]:
        """Runs the feature enhancer.

        Args:
            maps: The neck's (B, C, H, W) feature maps.
            samples: One per image, with `img_shape` and `batch_input_shape`.
            caption: The caption that `text` encodes.
            text: (B, T, width).
            run: Runs one encoder layer, with or without activation checkpointing.

        Returns:
            The image tokens (B, S, C), the text tokens (B, T, C), and the layout and geometry of the image tokens.
        """
        encoder, encoding = self.net.encoder, self.net.positional_encoding
        shapes, image_sizes = tuple(level.shape[2:] for level in maps), tuple(sample.img_shape for sample in samples)
        batch_shape = samples[0].batch_input_shape
        levels, grid = build_token_grid(shapes, image_sizes, batch_shape, encoding.offset, encoding.eps, self.device)
        memory = torch.cat([level.flatten(2).transpose(1, 2) for level in maps], 1).contiguous()
        position = compute_sine_embedding(grid.positions, encoding.num_feats, encoding.temperature)
        position = (position + F.embedding(grid.level_indices, self.net.level_embed)).to(memory.dtype)
        text = self.net.text_feat_map(text)
        text_position = compute_sine_embedding(caption.positions[..., None], text.shape[2])
        geometry = dict(reference_points=grid.reference_points, spatial_shapes=levels)
        for fusion, text_layer, layer in zip(encoder.fusion_layers, encoder.text_layers, encoder.layers, strict=True):
            # Fusion is cheap to recompute, and its attention maps grow with the caption.
            memory, text = run_checkpointed(fusion, memory, text, grid.padding_mask)
            text = text_layer(text, text_position, None, attn_mask=~caption.attention_mask)
            memory = run(layer, memory, position, grid.padding_mask, **geometry)
        return memory, text, levels, grid

    def _select_proposals(self, memory: Tensor, grid: TokenGrid, text: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the token logits (B, Q, T) and box logits (B, Q, 4) of the top-scoring image tokens."""
        net = self.net

        def project_tokens(tokens: Tensor) -> Tensor:
            return net.memory_trans_norm(net.memory_trans_fc(tokens))

        with self._disable_autocast():
            memory = memory.masked_fill(grid.invalid_proposal_mask, 0).float()
            with torch.no_grad():  # The head's scale and bias do not change the order of these products.
                affinity = (project_tokens(memory) @ text.transpose(1, 2)).amax(2)
            count = min(net.num_queries, affinity.shape[1])  # A very small image has fewer tokens than queries.
            indices = torch.arange(len(memory), device=self.device)[:, None], torch.topk(affinity, count, dim=1)[1]
            tokens = project_tokens(memory[indices])
            box_logits = net.bbox_head.reg_branches[-1](tokens) + grid.anchors[indices]
            return self._compute_token_logits(-1, tokens, text), box_logits

    def _run_decoder(
        self,
        memory: Tensor,
        levels: FeatureLevels,
        grid: TokenGrid,
        text: Tensor,
        proposals: Tensor,
        denoising: Sequence[Tensor],
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Returns each layer's normalized output (B, Q, C) and reference boxes (B, Q, 4), denoising queries first."""
        queries = self.net.query_embedding.weight[: proposals.shape[1]].expand(len(memory), -1, -1)
        boxes, attention_mask = proposals.detach(), None
        if denoising:
            queries, boxes = torch.cat([denoising[0], queries], 1), torch.cat([denoising[1], boxes], 1)
            attention_mask = denoising[2][: queries.shape[1], : queries.shape[1]]
        decoder, ratios = self.net.decoder, grid.valid_ratios.repeat(1, 1, 2)[:, None]
        arguments = dict(value=memory.to(self.dtype), key_padding_mask=grid.padding_mask, spatial_shapes=levels)
        arguments |= dict(self_attn_mask=attention_mask, memory_text=text)
        states: list[Tensor] = []
        references = [boxes.sigmoid()]
        for index, layer in enumerate(decoder.layers):
            if index:
                deltas = self.net.bbox_head.reg_branches[index - 1](queries)
                references.append((deltas + inverse_sigmoid(references[-1].detach(), 1e-3)).sigmoid())
            points = references[-1].detach()[:, :, None] * ratios
            x, y, *size = points[:, :, 0].unbind(2)
            embedding = compute_sine_embedding(torch.stack([y, x, *size], 2), _BOX_EMBEDDING_WIDTH)
            queries = layer(queries, query_pos=decoder.ref_point_head(embedding), reference_points=points, **arguments)
            states.append(decoder.norm(queries))
        return states, references

    def _run_head(self, layer_index: int, state: Tensor, reference: Tensor, text: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the token logits and normalized (cx, cy, w, h) boxes of one decoder layer."""
        with self._disable_autocast():
            boxes = (self.net.bbox_head.reg_branches[layer_index](state) + inverse_sigmoid(reference)).sigmoid()
            return self._compute_token_logits(layer_index, state, text), boxes

    def _compute_token_logits(self, layer_index: int, tokens: Tensor, text: Tensor) -> Tensor:
        token_mask = text.new_ones(text.shape[:2], dtype=torch.bool)
        return self.net.bbox_head.cls_branches[layer_index](tokens, text, token_mask)[..., : text.shape[1]]
