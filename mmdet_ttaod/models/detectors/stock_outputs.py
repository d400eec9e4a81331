"""Recovers class scores and features, which a stock detector's `predict` discards, with forward hooks."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from mmdet.models import BBoxHead, DETRHead
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import bbox_cxcywh_to_xyxy, get_box_tensor
from torch import Tensor, nn
from torchvision.ops import roi_align

from ...structures.detections import Queries
from ...utils.errors import require

_POOLED_LEVEL_COUNT, _POOLING_GRID = 3, 7
_SCORE_TOLERANCE = 1e-5


def has_query_head(net: nn.Module) -> bool:
    """Returns whether the detections of `net` are the top scores of its decoder's queries, as in DETR."""
    head_type = type(getattr(net, 'bbox_head', None))
    return getattr(head_type, '_predict_by_feat_single', None) is DETRHead._predict_by_feat_single


def find_linear_classifiers(net: Any) -> dict[str, tuple[nn.Linear, bool]]:
    """Returns the linear layers that give the final class logits, by name, each with whether a sigmoid follows it."""
    classifiers = {}
    for name, head in net.named_modules():
        if isinstance(head, BBoxHead | DETRHead):
            has_branches = hasattr(head, 'cls_branches')  # one for each decoder layer, then one for the encoder
            layer = head.cls_branches[net.decoder.num_layers - 1] if has_branches else getattr(head, 'fc_cls', None)
            # A `BBoxHead` predicts with a softmax, whatever its loss.
            is_sigmoid = isinstance(head, DETRHead) and head.loss_cls.use_sigmoid
            if isinstance(layer, nn.Linear) and layer.out_features == head.num_classes + (not is_sigmoid):
                classifiers[name] = layer, is_sigmoid
    return classifiers


class OutputRecorder(ExitStack):
    """A context that records the feature maps and the head outputs of one `net.predict` call."""

    def __init__(self, net: Any) -> None:
        super().__init__()
        self.net = net
        self.feature_maps: Sequence[Tensor] = ()
        self.head_calls: list[tuple[Any, Any, Any]] = []  # (head, positional inputs, outputs)

    def __enter__(self) -> 'OutputRecorder':
        net = self.net
        heads = [module for module in net.modules() if isinstance(module, BBoxHead)] or [net.bbox_head]
        for head in heads:
            self.enter_context(head.register_forward_hook(lambda *call: self.head_calls.append(call)))
        extractor = net.neck if net.with_neck else net.backbone
        self.enter_context(extractor.register_forward_hook(lambda *call: setattr(self, 'feature_maps', call[2])))
        return self

    def get_queries(self, samples: Sequence[DetDataSample], labels: Sequence[int]) -> list[Queries]:
        """Returns the queries of each image, with boxes in input pixels.

        Args:
            samples: The result of `net.predict`.
            labels: The model's label for each column of the returned scores.
        """
        read = self._read_decoder_queries if has_query_head(self.net) else self._read_detections
        return [read(index, sample, list(labels)) for index, sample in enumerate(samples)]

    def _read_decoder_queries(self, index: int, sample: DetDataSample, labels: list[int]) -> Queries:
        head, (states, *_), outputs = self.head_calls[-1]
        # Some heads get every decoder layer's states, and others only the last one's.
        logits, boxes, features = (x[-1][index] if x[-1].dim() == 3 else x[index] for x in (*outputs[:2], states))
        scores = logits.sigmoid() if head.loss_cls.use_sigmoid else logits.softmax(1)
        height, width = sample.img_shape
        return Queries(bbox_cxcywh_to_xyxy(boxes) * boxes.new_tensor([width, height] * 2), scores[:, labels], features)

    def _read_detections(self, index: int, sample: DetDataSample, labels: list[int]) -> Queries:
        """Returns one query for each detection, with the class scores of the anchor or RoI that produced it.

        Classes that outscore the detection's own are set to 0: each is another detection, or NMS removed it.
        """
        instances = sample.pred_instances
        instances = instances[torch.isin(instances.labels, instances.labels.new_tensor(labels))]
        boxes, own_scores = get_box_tensor(instances.bboxes).detach(), instances.scores[:, None]
        candidates = self._get_candidate_scores(index)
        class_count = max(labels) + 1
        is_own_class = F.one_hot(instances.labels, class_count).bool()
        scores = own_scores * is_own_class
        if candidates is not None and len(candidates) and candidates.shape[1] >= class_count and len(boxes):
            # `predict` returns no indices, so the source of a detection is the candidate with its score.
            errors, rows = (candidates.detach().T[instances.labels] - own_scores.detach()).abs().min(1)
            source = candidates[rows, :class_count]
            exact = own_scores.detach() + (source - source.detach())
            complete = torch.where(is_own_class, exact, source * (source < own_scores))
            scores = torch.where(errors[:, None] < _SCORE_TOLERANCE, complete, scores)
        if not len(boxes):  # Callers need no case for an image without queries.
            height, width = sample.ori_shape
            boxes = boxes.new_tensor([[0, 0, width, height]])
            scores = self.feature_maps[-1][index].mean().mul(0).expand(1, class_count)
        require(
            scores.requires_grad or not self.feature_maps[-1].requires_grad,
            f'The scores of {type(self.net).__name__} have no gradient. Use a method that needs none, such as auto.',
        )
        return Queries(boxes, scores[:, labels], self._pool_features(index, boxes, sample.batch_input_shape))

    def _get_candidate_scores(self, index: int) -> Tensor | None:
        """Returns the (anchors or RoIs, classes) scores before NMS, or None for a head of an unknown layout."""
        if not self.head_calls:
            return None
        head, _, outputs = self.head_calls[-1]
        if isinstance(head, BBoxHead):  # The RoIs of all images; a cascade averages its stages' logits.
            logits = torch.stack([call[2][0] for call in self.head_calls]).mean(0).flatten(0, -2)
            return head.loss_cls.get_activation(logits) if head.custom_cls_channels else logits.softmax(1)
        channels = getattr(head, 'cls_out_channels', head.num_classes)
        if not all(
            isinstance(level, Tensor) and level.dim() == 4 and level.shape[1] % channels == 0 for level in outputs[0]
        ):
            return None

        def flatten_levels(levels: Sequence[Tensor], width: int) -> Tensor:
            return torch.cat([level[index].permute(1, 2, 0).reshape(-1, width) for level in levels])

        logits = flatten_levels(outputs[0], channels)
        scores = logits.sigmoid() if getattr(head, 'use_sigmoid_cls', True) else logits.softmax(1)
        if len(outputs) == 3 and sum(level[index].numel() for level in outputs[2]) == len(scores):
            scores = scores * flatten_levels(outputs[2], 1).sigmoid()  # centerness or objectness
        return scores

    def _pool_features(self, index: int, boxes: Tensor, input_shape: Sequence[int]) -> Tensor:
        """Returns the (N, D) concatenated means of the first feature maps within `boxes`, given in input pixels."""
        means = [
            roi_align(level[index, None], [boxes], 1, level.shape[3] / input_shape[1], _POOLING_GRID, aligned=True)
            for level in self.feature_maps[:_POOLED_LEVEL_COUNT]
        ]
        return torch.cat(means, 1).flatten(1)
