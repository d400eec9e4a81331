"""Grounding DINO's loss from mmdet's image_pairs costs and terms, computed for all decoder layers at once."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import bbox_cxcywh_to_xyxy, bbox_xyxy_to_cxcywh
from mmengine.structures import InstanceData
from scipy.optimize import linear_sum_assignment
from torch import Tensor

Outputs = tuple[Tensor, Tensor]  # token logits (layers, B, Q, T) and boxes (layers, B, Q, 4) as (cx, cy, w, h)


def compute_dino_losses(
    head: Any,
    decoder_outputs: Outputs,
    encoder_outputs: Outputs,
    samples: Sequence[DetDataSample],
    denoising_meta: dict[str, int],
) -> dict[str, Tensor]:
    """Returns the terms of `head.loss`, under the same names.

    Args:
        head: mmdet's `GroundingDINOHead`.
        decoder_outputs: The outputs of every decoder layer, with the denoising queries first.
        encoder_outputs: The outputs of the encoder's proposals, as one layer.
        samples: One per image, with `gt_instances` in input pixels.
        denoising_meta: The metadata returned by mmdet's `CdnQueryGenerator`.
    """
    denoising_count, group_count = denoising_meta['num_denoising_queries'], denoising_meta['num_denoising_groups']
    scales = torch.tensor([sample.img_shape[::-1] * 2 for sample in samples]).to(decoder_outputs[1], non_blocking=True)
    logits, boxes = (
        torch.cat([output[:, :, denoising_count:], proposal])
        for output, proposal in zip(decoder_outputs, encoder_outputs, strict=True)
    )
    layers = [*(f'd{layer}.' for layer in range(len(decoder_outputs[0]) - 1)), '']
    matched = _compute_terms(head, logits, boxes, _match_queries(head, logits, boxes, samples, scales), samples, scales)
    denoising_pairs = []
    for sample in samples:  # Each group starts with a perturbed copy of every target.
        group, target = np.indices((group_count, len(sample.gt_instances))).reshape(2, -1)
        denoising_pairs.append(np.array([[group * (denoising_count // group_count) + target, target]] * len(layers)))
    denoised = _compute_terms(
        head,
        decoder_outputs[0][:, :, :denoising_count],
        decoder_outputs[1][:, :, :denoising_count],
        denoising_pairs,
        samples,
        scales,
    )
    prefixes = [*layers, 'enc_', *(f'{layer}dn_' for layer in layers)]
    names = [f'{prefix}loss_{term}' for prefix in prefixes for term in ('cls', 'bbox', 'iou')]
    return dict(zip(names, torch.cat([matched, denoised]).flatten(), strict=True))


@torch.no_grad()
def _match_queries(
    head: Any, logits: Tensor, boxes: Tensor, samples: Sequence[DetDataSample], scales: Tensor
) -> list[Any]:
    """Returns, for each image, the matched query and target indices of each layer, as (layers, 2, pairs)."""
    costs = []
    for image, sample in enumerate(samples):
        pixels = bbox_cxcywh_to_xyxy(boxes[:, image].flatten(0, 1)) * scales[image]
        predictions = InstanceData(scores=logits[:, image].flatten(0, 1), bboxes=pixels)
        costs.append(
            sum(cost(predictions, sample.gt_instances, sample.metainfo) for cost in head.assigner.match_costs)
            if len(sample.gt_instances)
            else pixels[:, :0]
        )
    table = torch.cat(costs, 1).unflatten(0, (len(logits), -1)).cpu()  # type: ignore[arg-type]
    parts = table.split([len(sample.gt_instances) for sample in samples], 2)
    return [np.array([linear_sum_assignment(layer) for layer in part.numpy()]) for part in parts]


def _compute_terms(
    head: Any, logits: Tensor, boxes: Tensor, pairs: list[Any], samples: Sequence[DetDataSample], scales: Tensor
) -> Tensor:
    """Returns the class, L1 and GIoU loss of each layer, (layers, 3), for `pairs` from `_match_queries`."""
    gt_instances = [sample.gt_instances for sample in samples]
    first_indices = np.cumsum([0, *map(len, gt_instances)])
    indices = [
        np.broadcast_arrays(
            np.arange(len(logits))[:, None], image, image_pairs[:, 0], image_pairs[:, 1] + first_indices[image]
        )
        for image, image_pairs in enumerate(pairs)
    ]
    layer, image, query, target = (
        torch.from_numpy(np.concatenate(indices, 2)).flatten(1).to(logits.device, non_blocking=True)
    )
    tokens = torch.zeros_like(logits)
    tokens[layer, image, query] = torch.cat([instances.positive_maps for instances in gt_instances])[
        target, : logits.shape[3]
    ]
    terms = [head.loss_cls(logits, tokens, reduction_override='none')]
    if len(target):
        matched_boxes, target_boxes, scale = (
            boxes[layer, image, query],
            torch.cat([instances.bboxes for instances in gt_instances])[target],
            scales[image],
        )
        terms.append(
            head.loss_bbox(matched_boxes, bbox_xyxy_to_cxcywh(target_boxes / scale), reduction_override='none')
        )
        terms.append(head.loss_iou(bbox_cxcywh_to_xyxy(matched_boxes) * scale, target_boxes, reduction_override='none'))
    sums = torch.stack([term.reshape(len(logits), term.numel() // len(logits)).sum(1) for term in terms], 1)
    return torch.nn.functional.pad(sums, (0, 3 - len(terms))) / max(len(target) // len(logits), 1)
