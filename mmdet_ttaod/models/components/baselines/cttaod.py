"""CTTAOD: small adapters beside the backbone's blocks move the stream's mean features back to the source's."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from mmdet.registry import MODELS
from torch import Tensor, nn

from ....structures.detections import Queries
from ....utils.errors import require
from ..base import Batch, PredictFunction, Values
from ..parameter_groups import ParameterGroup
from .source_statistics import Features, SourceAlignment, require_stock_detector

_BLOCK_TYPE_PATTERN = r'(Block|Bottle2?neck|EncoderLayer|InvertedResidual)$'
_MIN_CLASS_WEIGHT = 0.01  # that of the most frequent class


def _to_channels_last(features: Tensor) -> Tensor:
    """(B, C, H, W) maps as (B, H, W, C). (B, N, C) tokens are returned unchanged."""
    return features.movedim(1, -1) if features.dim() == 4 else features


@MODELS.register_module()
class BottleneckAdapters(ParameterGroup):
    """Adds up(ReLU(down(input))) to the output of each block of the backbone. `up` starts at zero.

    Args:
        reduction: The block's output width over the adapter's inner width.
    """

    priority = 18

    def __init__(self, lr: float, reduction: int = 32) -> None:
        super().__init__(lr)
        require(reduction >= 1, f'reduction of BottleneckAdapters must be >= 1; got {reduction}.')
        self.reduction = reduction
        self.blocks: dict[str, nn.Module] = {}

    def setup(self) -> None:
        require_stock_detector(self)
        detector = self.adapter.detector
        for name, module in detector.net.backbone.named_modules():
            is_nested = name.startswith(tuple(f'{outer}.' for outer in self.blocks))
            if re.search(_BLOCK_TYPE_PATTERN, type(module).__name__) and not is_nested:
                self.blocks[name] = module
        require(
            self.blocks,
            f'BottleneckAdapters needs a backbone of residual or transformer blocks, and that of {detector.name} '
            f'({type(detector.net.backbone).__name__}) has none.',
        )

    @contextmanager
    def _hook_blocks(self, hook: Callable[..., Tensor | None]) -> Iterator[None]:
        with ExitStack() as hooks:
            for name, block in self.blocks.items():
                hooks.enter_context(block.register_forward_hook(partial(hook, name)))
            yield

    def initialize_values(self, first_input: Tensor) -> Values:
        values = {}

        def create_adapter(name: str, _block: Any, inputs: Any, output: Tensor) -> None:
            input_width, width = (_to_channels_last(features).shape[-1] for features in (inputs[0], output))
            inner_width = max(width // self.reduction, 1)
            values[f'{name}.down'] = torch.randn(inner_width, input_width) / input_width**0.5
            values[f'{name}.up'] = torch.zeros(width, inner_width)

        with self._hook_blocks(create_adapter):
            self.adapter.detector.predict_queries([first_input])
        return values

    def apply_values(self, values: Values, is_student: bool) -> Any:
        def add_adapter(name: str, _block: Any, inputs: Any, output: Tensor) -> Tensor:
            x = inputs[0]
            if x.dim() == 4 and x.shape[2:] != output.shape[2:]:  # a block with a stride
                x = F.adaptive_avg_pool2d(x, (output.shape[2], output.shape[3]))
            update = F.linear(F.linear(_to_channels_last(x), values[f'{name}.down']).relu(), values[f'{name}.up'])
            return output + (update.movedim(-1, 1) if x.dim() == 4 else update)

        return self._hook_blocks(add_adapter)


@MODELS.register_module()
class MeanAlignment(SourceAlignment):
    """Half the squared Mahalanobis distance of running means from the source's, for each level and each class.

    The means start at the source's. They follow the scored pass, so a batch that takes no step needs no other pass.
    A class that the stream has had n times, where the most frequent has N, is weighted by log(N / n) + 0.01.
    See `SourceAlignment` for `options`.
    """

    def __init__(self, rate: float = 1 / 128, **options: Any) -> None:
        super().__init__(rate=rate, **options)

    def reset_state(self) -> None:
        super().reset_state()
        device, source = self.adapter.detector.device, self.source
        gaussians = {name: source['gaussians'][name] for name in source['half_differences']}
        gaussians['classes'] = source['class_means'], source['class_covariance']
        self.source_means = {name: mean.to(device) for name, (mean, _) in gaussians.items()}
        self.precisions = {
            name: self.regularize_covariance(covariance).inverse().to(device)
            for name, (_, covariance) in gaussians.items()
        }
        self.running = self.source_means | dict(counts=torch.zeros_like(source['class_counts'], device=device))
        self.previous = self.running  # before the current batch

    def predict(self, batch: Batch, predict_next: PredictFunction) -> list[Queries]:
        outputs = []
        for sample in batch:
            queries, sample.aligned_features = self.record_features(partial(predict_next, [sample]))
            outputs.append(queries)
        return outputs

    def update_state(self, batch: Batch) -> dict[str, float]:
        with self.adapter.apply_values(self.adapter.get_teacher_values()):  # An outer component may predict a copy.
            local = [sample.get('aligned_features') or self.extract_features(sample.inputs) for sample in batch]
        self.previous = self.running
        if features := self.gather_features(local):
            self.keep_statistics(self.compute_running_means(self.previous, features))
        return {}

    def compute_running_means(self, previous: Values, features: Features) -> Values:
        """`previous` with `features` added: the mean of each level, and the means and counts of the classes."""
        updated = {
            f'level{index}': previous[f'level{index}'].lerp(rows.double().mean(0), self.compute_batch_weight(len(rows)))
            for index, rows in enumerate(features.levels)
        }
        membership = F.one_hot(features.labels, len(previous['counts'])).T.double()
        counts = membership.sum(1, keepdim=True)
        batch_means = membership @ features.boxes.double() / counts.clamp_min(1)
        updated['classes'] = previous['classes'].lerp(batch_means, self.compute_batch_weight(counts))
        return updated | dict(counts=previous['counts'] + counts[:, 0].long())

    def align_features(self, features: Features) -> dict[str, Tensor]:
        running = self.compute_running_means(self.previous, features)  # as in `update_state`, now with a gradient
        counts = running['counts']
        is_aligned = (counts > 0) & (self.source['class_counts'].to(counts) > 0)
        weights = (counts.max() / counts[is_aligned]).log() + _MIN_CLASS_WEIGHT
        distances = self._compute_distance('classes', (running['classes'] - self.source_means['classes'])[is_aligned])
        return dict(loss_image=self.compute_image_distance(running), loss_classes=(weights * distances).sum())

    def compute_image_distance(self, running: Values) -> Tensor:
        """The sum of the levels' distances from the source."""
        levels = self.source['half_differences']
        return self._sum_distances({name: running[name] - self.source_means[name] for name in levels})

    def compute_source_distance(self) -> Tensor:
        """The same between the two halves of the source images."""
        return self._sum_distances(self.source['half_differences'])

    def _sum_distances(self, differences: Values) -> Tensor:
        return torch.stack([self._compute_distance(name, value) for name, value in differences.items()]).sum()

    def _compute_distance(self, name: str, difference: Tensor) -> Tensor:
        difference = difference.to(self.precisions[name])
        return ((difference @ self.precisions[name] * difference).sum(-1) / 2).float()
