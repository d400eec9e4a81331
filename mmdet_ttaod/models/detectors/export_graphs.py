"""Traceable forward passes with the encoded classes and the prompts as constants.

The fast layers call kernels and cache index tables that ONNX cannot express, so these use mostly stock layers.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import bbox_cxcywh_to_xyxy
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...ops.attention import FusedAttention
from ...ops.fusion import FoldedBiAttention
from ...structures.detections import Prompts
from .grounding_dino import GroundingDINODetector
from .open_vocabulary import OpenVocabularyDetector
from .owlvit import OwlViTDetector

_TRACEABLE_FAST_LAYERS = (FusedAttention, FoldedBiAttention)


class ExportGraph(nn.Module):
    """Maps a (1, 3, H, W) uint8 RGB image to (1, Q, 4) normalized xyxy boxes and (1, Q, classes) scores.

    Args:
        detector: On the CPU, in fp32, with its classes set. Its layers are modified, so it cannot be used afterwards.
        prompts: The learned prompts to build in.
    """

    has_dynamic_size = False

    def __init__(self, detector: OpenVocabularyDetector, prompts: Prompts) -> None:
        super().__init__()
        self.detector: Any = detector
        self.text, self.visual_prompts = detector._get_text_features(prompts), prompts.visual
        for module in detector.net.modules():
            if type(module).__module__.startswith('mmdet_ttaod.ops.') and type(module) not in _TRACEABLE_FAST_LAYERS:
                module.__class__ = type(module).__bases__[0]
        self.eval()


class OwlViTGraph(ExportGraph):
    def __init__(self, detector: OwlViTDetector, prompts: Prompts) -> None:
        super().__init__(detector, prompts)
        self.text = detector._project_text(self.text)

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        boxes, logits, _ = self.detector._compute_batch_outputs(image.float(), self.text, self.visual_prompts)
        return bbox_cxcywh_to_xyxy(boxes), logits.sigmoid()


class GroundingDINOGraph(ExportGraph):
    has_dynamic_size = True

    def __init__(self, detector: GroundingDINODetector, prompts: Prompts) -> None:
        super().__init__(detector, prompts)
        self.text = detector.net.text_feat_map(self.text)[None]

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        net, captions = self.detector.net, self.detector.captions
        maps = net.neck(_run_swin(net.backbone, self.detector._normalize(image.float()), self.visual_prompts))
        # mmdet reads these sizes only to find padding, and a single image has none.
        sample = DetDataSample(metainfo=dict(img_shape=(1, 1), batch_input_shape=(1, 1)))
        all_boxes, all_scores = [], []
        for caption, text in zip(captions, self.text.split([c.tokens.shape[1] for c in captions], 1), strict=True):
            text_inputs = dict(embedded=text, position_ids=caption.positions, masks=caption.attention_mask)
            text_inputs['text_token_mask'] = torch.ones_like(caption.tokens, dtype=torch.bool)
            with _SafeLinspace():
                logits, boxes = net.bbox_head(**net.forward_transformer(maps, text_inputs, [sample]))
            all_boxes.append(bbox_cxcywh_to_xyxy(boxes[-1]))
            all_scores.append(caption.compute_class_scores(logits[-1][..., : text.shape[1]], len(self.detector.texts)))
        return torch.cat(all_boxes, 1), torch.cat(all_scores, 1)


GRAPH_CLASSES: dict[type, Any] = {OwlViTDetector: OwlViTGraph, GroundingDINODetector: GroundingDINOGraph}


class _SafeLinspace(TorchFunctionMode):
    """The exporter's `linspace` divides by zero for one step, which mmdet takes on a feature map of height 1."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.linspace:
            return func(*args, **(kwargs or {}))
        start, end, steps = args
        return start + torch.arange(steps).float() * ((end - start) / (steps - 1).float().clamp_min(1))


def _run_swin(swin: Any, pixels: Tensor, prompts: Sequence[Tensor] | None) -> list[Tensor]:
    """`ops.swin.compute_swin_features` for one image, with every size computed within the graph."""
    embedding, prompt_iterator = swin.patch_embed, iter(prompts or ())
    x = embedding.projection(
        _pad_to_multiple(pixels.permute(0, 2, 3, 1), embedding.projection.stride[0]).permute(0, 3, 1, 2)
    )
    x = x.permute(0, 2, 3, 1)  # (1, H, W, C) from here on
    x = embedding.norm(x) if embedding.norm else x
    maps = []
    for index, stage in enumerate(swin.stages):
        for block in stage.blocks:
            prompt = next(prompt_iterator, None)
            x = x + _attend_in_windows(block.attn, block.norm1(x), None if prompt is None else block.norm1(prompt))
            x = block.ffn(block.norm2(x), identity=x)
        if index in swin.out_indices:
            maps.append(getattr(swin, f'norm{index}')(x).permute(0, 3, 1, 2).contiguous())
        if stage.downsample is not None:
            x = _pad_to_multiple(x, 2)
            cells = torch.stack([x[:, row::2, column::2] for row in (0, 1) for column in (0, 1)], 4)
            x = stage.downsample.reduction(stage.downsample.norm(cells.flatten(3)))
    return maps


def _pad_to_multiple(x: Tensor, multiple: int) -> Tensor:
    """Pads (1, H, W, C) with zeros at the bottom and the right."""
    bottom, right = ((multiple - side % multiple) % multiple for side in x.shape[1:3])
    return F.pad(x, (0, 0, 0, right, 0, bottom))


def _attend_in_windows(attention: Any, x: Tensor, prefix: Tensor | None) -> Tensor:
    """Shifted-window attention on (1, H, W, C) tokens. The (m, C) `prefix` adds unbiased keys to every window."""
    layer, size, shift = attention.w_msa, attention.window_size, attention.shift_size
    channels, heads = layer.embed_dims, layer.num_heads
    padded = _pad_to_multiple(x, size)
    height, width = padded.shape[1:3]

    def partition_windows(grid: Tensor, channels: int) -> Tensor:
        return grid.reshape(-1, size, width // size, size, channels).transpose(1, 2).reshape(-1, size**2, channels)

    def split_heads(tokens: Tensor) -> Sequence[Tensor]:
        return (
            layer.qkv(tokens).reshape(-1, tokens.shape[1], 3, heads, channels // heads).permute(2, 0, 3, 1, 4).unbind()
        )

    query, key, value = split_heads(
        partition_windows(padded.roll((-shift, -shift), (1, 2)) if shift else padded, channels)
    )
    query = query * layer.scale
    logits = query @ key.transpose(2, 3) + layer.relative_position_bias_table[layer.relative_position_index].permute(
        2, 0, 1
    )
    if shift:  # Tokens that the cyclic shift wraps around an edge must not attend to their new neighbors.
        wrapped_rows, wrapped_columns = ((torch.arange(side) >= side - shift).float() for side in (height, width))
        regions = partition_windows(2 * wrapped_rows[:, None] + wrapped_columns, 1)
        logits = logits - 100 * (regions != regions.transpose(1, 2)).float()[:, None]
    if prefix is None:
        output = logits.softmax(3) @ value
    else:
        _, prefix_key, prefix_value = split_heads(prefix[None])
        weights = torch.cat([logits, query @ prefix_key.transpose(2, 3)], 3).softmax(3)
        output = weights[..., : size**2] @ value + weights[..., size**2 :] @ prefix_value
    output = output.transpose(1, 2).reshape(-1, width // size, size, size, channels).transpose(1, 2)
    output = output.reshape(1, height, width, channels)
    output = output.roll((shift, shift), (1, 2)) if shift else output
    return layer.proj(output[:, : x.shape[1], : x.shape[2]])
