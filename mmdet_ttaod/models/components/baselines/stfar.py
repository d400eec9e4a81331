"""STFAR's regularizer of self-training: Gaussians of the stream's features stay close to the source's."""

from collections.abc import Sequence
from typing import Any

import torch
from mmdet.registry import MODELS
from torch import Tensor

from .source_statistics import Features, SourceAlignment, compute_covariance


def compute_symmetric_kl(first: Sequence[Tensor], second: Sequence[Tensor]) -> Tensor:
    """KL(first ‖ second) + KL(second ‖ first) for two Gaussians, each a (D,) mean and a (D, D) covariance."""
    difference = first[0] - second[0]
    spread = torch.outer(difference, difference)
    traces = [(torch.linalg.inv_ex(p[1])[0] * (q[1] + spread)).sum() for p, q in ((first, second), (second, first))]
    return (traces[0] + traces[1]) / 2 - len(difference)


@MODELS.register_module()
class GaussianAlignment(SourceAlignment):
    """`weight` * the symmetric KL divergence from the source, for each feature level and for the confident boxes.

    The running Gaussians start at the source's, and take the student's features. See `SourceAlignment` for `options`.
    """

    def __init__(self, weight: float = 0.1, rate: float = 1 / 64, **options: Any) -> None:
        super().__init__(rate=rate, **options)
        self.weight = weight

    def align_features(self, features: Features) -> dict[str, Tensor]:
        """Adds `features` to the running Gaussians, and returns a loss term for each that changed."""
        groups = {f'level{index}': level for index, level in enumerate(features.levels)} | dict(boxes=features.boxes)
        losses = {}
        for name, source in self.source['gaussians'].items():
            if not len(rows := groups[name].double()):
                continue
            source_mean, source_covariance = (value.to(rows) for value in source)
            mean = self.running.get(f'{name}/mean', source_mean)
            covariance = self.running.get(f'{name}/covariance', source_covariance)
            # The moments of the mixture of the running Gaussian and the new rows.
            weight, deviations = self.compute_batch_weight(len(rows)), rows - mean
            shift = weight * deviations.mean(0)
            mean = mean + shift
            covariance = covariance.lerp(compute_covariance(deviations), weight) - torch.outer(shift, shift)
            self.keep_statistics({f'{name}/mean': mean, f'{name}/covariance': covariance})
            divergence = compute_symmetric_kl(
                (source_mean, self.regularize_covariance(source_covariance)),
                (mean, self.regularize_covariance(covariance)),
            )
            losses[f'loss_{name}'] = self.weight * divergence.float()
        return losses
