"""GLIP, on mmdet's modules."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmengine import ConfigDict
from torch import Tensor
from torchvision.ops import batched_nms

from ...ops.attention import attend
from ...ops.recompute import Runner
from ...structures.detections import Detections, Queries
from .base import get_non_finite_loss
from .captions import Caption
from .downloads import get_model_directory
from .grounded import GroundedDetector


@MODELS.register_module()
class GLIPDetector(GroundedDetector):
    """GLIP with early fusion. Its queries are the anchors whose boxes survive its NMS."""

    fp32_layers = ('bbox_head.head.dot_product_projection_text',)
    box_end_offset = 1  # GLIP's coordinates name the last pixel inside the box.

    @staticmethod
    def _prepare_config_and_weights(model: ConfigDict, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        bert = get_model_directory(model.bbox_head.lang_model_name, ['config.json'])
        model.bbox_head.update(use_checkpoint=False, lang_model_name=str(bert))
        return weights

    def _normalize(self, image: Tensor) -> Tensor:
        return super()._normalize(image.flip(0))  # GLIP was trained on BGR.

    def select_detections(self, queries: Queries, limit: int | None = None) -> Detections:
        detections = super().select_detections(queries, limit)
        return detections[detections.scores > 0]

    def _run_head(self, maps: Sequence[Tensor], text: Tensor, run: Runner) -> tuple[list[Tensor], ...]:
        """Returns lists over the levels: token logits (B, N, T), box deltas (B, 4, H, W), centerness, and features."""
        head = self.net.bbox_head.head
        tower, maps = list(head.dyhead_tower), [level.float().contiguous() for level in maps]
        for fusion, bert_layer, convolution in zip(tower[::3], tower[1::3], tower[2::3], strict=True):
            *maps, text = run(fusion.b_attn, *maps, text)
            text = _run_bert_layer(bert_layer, text)
            with self._disable_autocast():  # Its offsets are sampling locations.
                maps = run(convolution, dict(visual=maps, lang=None))['visual']
        with self._disable_autocast():
            text = F.normalize(text, dim=-1)
            keys = head.dot_product_projection_text(text / 2) / head.log_scale.exp()
            bias = text @ head.bias_lang + head.bias0
            features = [level.flatten(2).transpose(1, 2) for level in maps]
            logits = [level @ keys.transpose(1, 2) + bias[:, None] for level in features]
            deltas = [scale(head.bbox_pred(level)) for scale, level in zip(head.scales, maps, strict=True)]
            return logits, deltas, [head.centerness(level) for level in maps], features

    def _predict_caption_queries(
        self, maps: Sequence[Tensor], samples: list[DetDataSample], caption: Caption, text: Tensor, run: Runner
    ) -> Queries:
        logits, deltas, centerness, features = self._run_head(maps, text, run)
        head, settings = self.net.bbox_head, self.net.test_cfg
        anchors = torch.cat(head.prior_generator.grid_priors([level.shape[2:] for level in deltas], device=self.device))
        with self._disable_autocast():
            levels = [caption.compute_class_scores(level, len(self.texts)) for level in logits]
        candidates = torch.cat([_select_top_pairs(level, settings.score_thr, settings.nms_pre) for level in levels], 1)
        all_deltas, all_centerness = (
            torch.cat([x.flatten(2) for x in xs], 2).transpose(1, 2) for xs in (deltas, centerness)
        )
        all_scores = (torch.cat(levels, 1) * all_centerness.sigmoid()).clamp_min(1e-20).sqrt()
        results = []
        for image, (sample, all_features) in enumerate(zip(samples, torch.cat(features, 1), strict=True)):
            height, width = sample.img_shape
            boxes, scores = (
                head.bbox_coder.decode(anchors, all_deltas[image], max_shape=(height, width)),
                all_scores[image],
            )
            rows, labels = (candidates[image] & (boxes[:, 2:] > boxes[:, :2]).all(1, keepdim=True)).nonzero().T
            kept_indices = batched_nms(boxes[rows], scores[rows, labels], labels, settings.nms.iou_threshold)
            keep_mask = torch.zeros_like(scores)
            keep_mask[rows[kept_indices], labels[kept_indices]] = 1
            scores = scores * keep_mask
            top_rows = scores.amax(1).topk(min(self.max_detections, len(scores))).indices
            boxes = boxes[top_rows] / boxes.new_tensor([width, height] * 2)
            results.append((boxes, scores[top_rows], all_features[top_rows]))
        return Queries(*map(torch.stack, zip(*results, strict=True)))

    def _compute_caption_losses(
        self, maps: Sequence[Tensor], samples: list[DetDataSample], caption: Caption, text: Tensor, run: Runner
    ) -> dict[str, Tensor]:
        logits, deltas, centerness, _ = self._run_head(maps, text, run)
        head = self.net.bbox_head
        padding = (0, self.net.language_model.max_tokens - text.shape[1])
        head.text_masks = F.pad(text.new_ones(text.shape[:2]), padding)
        with self._disable_autocast():
            return get_non_finite_loss(*logits, *deltas) or head.loss_by_feat(
                [F.pad(level, padding) for level in logits],
                deltas,
                centerness,
                [sample.gt_instances for sample in samples],
                [sample.metainfo for sample in samples],
            )


def _select_top_pairs(scores: Tensor, threshold: float, count: int) -> Tensor:
    """Returns a mask of each image's `count` best pairs above `threshold` in (B, anchors, classes) `scores`."""
    flat = scores.flatten(1)
    top_indices = flat.topk(min(count, flat.shape[1])).indices
    return torch.zeros_like(flat, dtype=torch.bool).scatter(1, top_indices, True).view_as(scores) & (scores > threshold)


def _run_bert_layer(layer: Any, text: Tensor) -> Tensor:
    attention = layer.attention.self
    attended = attend(attention.query(text), attention.key(text), attention.value(text), attention.num_attention_heads)
    text = layer.attention.output(attended, text)
    return layer.output(layer.intermediate(text), text)
