"""BN: the statistics of every BatchNorm layer follow the stream."""

from collections.abc import Mapping
from typing import Any

import torch
from mmdet.registry import MODELS
from torch import Tensor

from ....structures.detections import Queries
from ....utils.errors import require
from ...detectors.batch_norm import find_batch_norms, intercept_batch_norms
from ..base import AdaptationComponent, Batch, PredictFunction, Values


@MODELS.register_module()
class BatchNormAdaptation(AdaptationComponent):
    """Mixes the mean and variance of a batch of B images into the running ones, with weight B / (prior_images + B).

    A batch is normalized with the mixed statistics, and `update_state` keeps them.
    """

    priority = 90

    def __init__(self, prior_images: float = 128) -> None:
        super().__init__()
        require(prior_images >= 0, f'prior_images of BatchNormAdaptation must be >= 0; got {prior_images}.')
        self.prior_images = prior_images
        self.statistics: Values = {}  # (2, channels) by layer name: the mean and the variance

    def setup(self) -> None:
        detector = self.adapter.detector
        require(find_batch_norms(detector), f'The method bn needs BatchNorm layers, and {detector.name} has none.')

    def reset_state(self) -> None:
        layers = find_batch_norms(self.adapter.detector)
        self.statistics = {name: torch.stack([item.running_mean, item.running_var]) for name, item in layers.items()}

    def predict(self, batch: Batch, predict_next: PredictFunction) -> list[Queries]:
        statistics, updates = dict(self.statistics), []
        weight = len(batch) / (self.prior_images + max(len(batch), 1))

        def mix_statistics(name: str, layer: Any, inputs: Tensor) -> None:
            variance, mean = torch.var_mean(inputs.float(), [0, *range(2, inputs.dim())], correction=0)
            moments = torch.stack([mean, variance])
            updates.append((name, moments, weight))
            statistics[name] = statistics[name].lerp(moments, weight)
            layer.running_mean, layer.running_var = statistics[name]

        with intercept_batch_norms(self.adapter.detector, mix_statistics):
            outputs = predict_next(batch)
        for index, sample in enumerate(batch):
            sample.batch_norm_updates = [] if index else updates
        return outputs

    def update_state(self, batch: Batch) -> dict[str, float]:
        updates = [update for sample in batch for update in sample.get('batch_norm_updates', ())]
        for name, moments, weight in self.adapter.communicator.concatenate(updates):
            self.statistics[name] = self.statistics[name].lerp(moments.to(self.statistics[name]), weight)
        return {}

    def get_notes(self, counts: Mapping[str, float]) -> list[str]:
        return [f'Updated the statistics of {len(self.statistics)} BatchNorm layers on {counts["batches"]} batches.']

    def get_extra_state(self) -> Values:
        return self.statistics

    def set_extra_state(self, state: Values) -> None:
        self.statistics = {name: value.to(self.adapter.detector.device) for name, value in state.items()}
