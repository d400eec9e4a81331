"""SHOT: confident and diverse predictions from a frozen classifier."""

import torch
from mmdet.registry import MODELS
from torch import Tensor

from ....utils.errors import require
from ..base import Batch
from ..objectives import EntropyMinimisation, compute_entropy


@MODELS.register_module()
class InformationMaximization(EntropyMinimisation):
    """mean H(p) - H(mean p) + `weight` * the cross-entropy to the classes whose p exceeds `threshold`.

    p is the class distribution of each of the `queries` best queries of each image. The means are over the batch.
    """

    def __init__(self, queries: int = 20, threshold: float = 0.9, weight: float = 0.1) -> None:
        super().__init__(queries)
        require(0 <= threshold <= 1, f'threshold of InformationMaximization must be in [0, 1]; got {threshold}.')
        self.threshold, self.weight = threshold, weight

    def compute_losses(self, batch: Batch) -> dict[str, Tensor]:
        distributions = self.predict_distributions(batch)
        return self.compute_terms(torch.cat(distributions)) if distributions else {}

    def compute_terms(self, probabilities: Tensor) -> dict[str, Tensor]:
        """The loss terms of (N, classes) distributions. A row of zeros stands for an image without detections."""
        probabilities = probabilities[probabilities.any(1)]
        if not len(probabilities):
            return {}
        best = probabilities.amax(1)
        confident = best[best > self.threshold]
        return dict(
            loss_entropy=compute_entropy(probabilities).mean(),
            loss_diversity=-compute_entropy(probabilities.mean(0)),
            loss_pseudo_labels=-self.weight * confident.log().sum() / max(len(confident), 1),
        )
