"""Stock mmdet models with the paper's prompts, written literally. Imports nothing from the plugin.

The parity tests and the benchmarks both compare against this.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import mmdet
import torch
import torch.nn.functional as F
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmengine import Config, init_default_scope
from mmengine.structures import InstanceData
from torch import Tensor, nn


def build_model(architecture: str, overrides: dict[str, Any]) -> nn.Module:
    """Frozen, in eval mode, and without gradient checkpointing."""
    configs = Path(mmdet.__file__).parent / '.mim' / 'configs'
    config = Config.fromfile(configs / architecture)
    config.merge_from_dict(dict(model=overrides))
    model = config.model
    model.backbone.update(with_cp=False, init_cfg=None)
    if 'encoder' in model:
        model.encoder.num_cp = 0
        trainable = configs / 'grounding_dino/grounding_dino_swin-t_finetune_16xb2_1x_coco.py'
        model.train_cfg = model.train_cfg or Config.fromfile(trainable).model.train_cfg
    else:
        model.bbox_head.use_checkpoint = False
    init_default_scope('mmdet')
    built = MODELS.build(model).requires_grad_(False)
    built.eval()
    return built


def randomize_weights(model: nn.Module, skip: tuple[str, ...] = ()) -> None:
    """Gives every weight a say. Fresh models zero some layers and scale fusion by 1e-4, which hides errors."""
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        if name.startswith(skip):
            continue
        if weight.dim() > 1:
            weight.copy_(
                noise * (0.5 if 'table' in name or 'embed' in name.split('.')[-2:][0] else weight[0].numel() ** -0.5)
            )
        elif 'sampling_offsets' in name:
            weight.copy_(2 * noise)
        else:
            weight.copy_(0.1 * noise + (0.5 if 'gamma' in name else name.endswith(('weight', 'scales'))))


def prepare_batch(
    model: Any, images: Sequence[Tensor], classes: Sequence[str], targets: Sequence[tuple[Tensor, Tensor]] = ()
) -> tuple[Tensor, list[DetDataSample]]:
    """From (3, H, W) uint8 RGB images and, for a loss, each one's boxes in pixels and labels."""
    metainfo = dict(text=tuple(classes), custom_entities=True, scale_factor=(1.0, 1.0))
    samples = [DetDataSample(metainfo=dict(metainfo, img_shape=tuple(image.shape[1:]))) for image in images]
    for sample, (boxes, labels) in zip(samples, targets, strict=False):
        sample.gt_instances = InstanceData(bboxes=boxes, labels=labels)
    prepared = model.data_preprocessor(dict(inputs=[image.flip(0) for image in images], data_samples=samples))
    return prepared['inputs'], prepared['data_samples']


@contextmanager
def apply_prompts(model: Any, text: Tensor, visual: Sequence[Tensor]) -> Iterator[None]:
    def add_text_prompt(module: nn.Module, inputs: Any, outputs: dict[str, Tensor]) -> dict[str, Tensor]:
        padded = F.pad(text, (0, 0, 0, outputs['hidden'].shape[1] - len(text)))
        return {**outputs, 'embedded': outputs['embedded'] + padded, 'hidden': outputs['hidden'] + padded}

    blocks = [block for stage in model.backbone.stages for block in stage.blocks]
    hook = model.language_model.register_forward_hook(add_text_prompt)
    for block, prompt in zip(blocks, visual, strict=True):
        block.attn.w_msa.forward = partial(_attend_with_tokens, block, prompt)
    try:
        yield
    finally:
        hook.remove()
        for block in blocks:
            del block.attn.w_msa.forward


def _attend_with_tokens(block: Any, prompt: Tensor, windows: Tensor, mask: Tensor | None = None) -> Tensor:
    """Prompt tokens go in front of every window, attend like any other, and are dropped afterwards."""
    layer, extra = block.attn.w_msa, len(prompt)
    tokens = torch.cat([block.norm1(prompt).expand(len(windows), -1, -1), windows], 1)
    query, key, value = layer.qkv(tokens).unflatten(2, (3, layer.num_heads, -1)).permute(2, 0, 3, 1, 4)
    bias = layer.relative_position_bias_table[layer.relative_position_index].permute(2, 0, 1)
    logits = query * layer.scale @ key.transpose(2, 3) + F.pad(bias, (extra, 0, extra, 0))
    if mask is not None:
        logits = (logits.unflatten(0, (-1, len(mask))) + F.pad(mask, (extra, 0, extra, 0))[:, None]).flatten(0, 1)
    return layer.proj((logits.softmax(3) @ value).transpose(1, 2).flatten(2))[:, extra:]
