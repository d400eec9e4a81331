"""Continual-learning baselines, which train one model on the tasks in sequence."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...structures.detections import Detections
from ...utils.errors import require
from ..detectors.open_vocabulary import OpenVocabularyDetector
from .finetuning import FineTunedLayers, Weights, compute_fisher_information
from .statistics import gather_statistics, to_gram_matrix

# The weights of the attention's query and value projections: separate ones, and those stacked as (query, key, value).
_SEPARATE_PROJECTIONS = re.compile(r'\.(self_attn\.[qv]_proj|self\.(query|value))\.weight$')
_STACKED_PROJECTIONS = re.compile(r'\.(w_msa\.qkv\.weight|in_proj_weight)$')


@dataclass
class SequentialFineTuning:
    """Fine-tunes each task from the weights so far, and protects nothing. The other baselines extend it.

    Call its methods with the detector's classes set and `weights` in use.

    Args:
        detector: The base model, which is not modified.
        layers: The FFN output projections that are trained.

    Attributes:
        weights: The weights so far, by parameter name.
        statistics: The sum of `compute_statistics` over the generic images and the earlier tasks.
    """

    detector: OpenVocabularyDetector
    layers: Sequence[str]
    weights: Weights = field(default_factory=dict, init=False)
    statistics: Weights = field(default_factory=dict, init=False)

    def compute_statistics(
        self, views: Iterable[Tensor], image_count: int, targets: Sequence[Detections] | None = None
    ) -> Weights:
        """What later tasks need to know of these (3, H, W) `views`. Generic images have no `targets`."""
        return {}

    def add_statistics(self, statistics: Weights) -> None:
        self.statistics = {name: self.statistics.get(name, 0) + value for name, value in statistics.items()}

    def build_model(self) -> FineTunedLayers:
        """The model to train on the next task."""
        return FineTunedLayers(self.detector, self.layers)

    def finish_task(self, model: Any) -> None:
        """Takes the trained result of `build_model`."""
        self.weights = {name: weight.detach() for name, weight in model.tuned_weights.items()}


@dataclass
class ElasticWeightConsolidation(SequentialFineTuning):
    """Adds `strength` / 2 * Σ F (W - W so far)² to the loss, where F is the summed Fisher information."""

    strength: float

    def __post_init__(self) -> None:
        require(self.strength >= 0, f'strength of ewc must be >= 0; got {self.strength}.')

    def compute_statistics(
        self, views: Iterable[Tensor], image_count: int, targets: Sequence[Detections] | None = None
    ) -> Weights:
        return compute_fisher_information(self.detector, self.layers, views, targets)

    def build_model(self) -> FineTunedLayers:
        importance = {name: self.strength * fisher for name, fisher in self.statistics.items()}
        return FineTunedLayers(self.detector, self.layers, importance=importance)


def compute_null_space(gram: Tensor, eigenvalue_ratio: float, floor: float) -> Tensor:
    """The (in, k) eigenvectors of an (in, in) `gram` whose eigenvalue is at most `eigenvalue_ratio` times the smallest.

    The smallest counts as at least `floor` times the mean, since that of a singular matrix is rounding error.
    """
    eigenvalues, eigenvectors = torch.linalg.eigh(gram.double())
    smallest = torch.maximum(eigenvalues[0], floor * eigenvalues.mean())
    return eigenvectors[:, eigenvalues <= eigenvalue_ratio * smallest].float()


class NullSpaceLayers(FineTunedLayers):
    """Projects the rows of each optimizer step onto the orthonormal (in, k) `bases`, given by weight name."""

    def __init__(self, detector: OpenVocabularyDetector, layers: Sequence[str], bases: Weights) -> None:
        super().__init__(detector, layers)
        self.bases = {name: basis.to(detector.device) for name, basis in bases.items()}

    @torch.no_grad()
    def step_optimizer(self, optim_wrapper: Any) -> None:
        previous = {name: weight.clone() for name, weight in self.tuned_weights.items()}
        optim_wrapper.step()
        for name, weight in self.tuned_weights.items():
            weight.copy_(previous[name] + (weight - previous[name]) @ self.bases[name] @ self.bases[name].T)


@dataclass
class AdamNSCL(SequentialFineTuning):
    """Keeps Adam's steps in the approximate null space of each layer's earlier inputs. See `compute_null_space`."""

    eigenvalue_ratio: float
    floor: float

    def __post_init__(self) -> None:
        require(
            self.eigenvalue_ratio >= 1 and self.floor > 0,
            f'adam-nscl needs eigenvalue_ratio >= 1 and floor > 0; got eigenvalue_ratio={self.eigenvalue_ratio}, '
            f'floor={self.floor}.',
        )

    def compute_statistics(
        self, views: Iterable[Tensor], image_count: int, targets: Sequence[Detections] | None = None
    ) -> Weights:
        return {
            name: to_gram_matrix(keys).float()
            for name, keys in gather_statistics(self.detector, views, image_count, self.layers).items()
        }

    def build_model(self) -> FineTunedLayers:
        bases = {
            name: compute_null_space(gram, self.eigenvalue_ratio, self.floor) for name, gram in self.statistics.items()
        }
        return NullSpaceLayers(self.detector, self.layers, bases)


class LoRASeries(nn.Module):
    """The change Σ magnitude * up @ down of some rows of one weight, with a term for each task.

    Only the newest term's factors learn. The earlier products have unit Frobenius norm, and every magnitude learns.
    """

    def __init__(self, weight_name: str, base_weight: Tensor, rows: range) -> None:
        super().__init__()
        self.weight_name, self.rows = weight_name, rows
        self.base_weight = base_weight.detach()
        self.ups, self.downs, self.magnitudes = nn.ParameterList(), nn.ParameterList(), nn.ParameterList()

    def add_term(self, rank: int, magnitude: float) -> None:
        """Freezes and normalizes the newest term, and starts one whose product is zero."""
        if self.ups:
            up, down = self.ups[-1].requires_grad_(False), self.downs[-1].requires_grad_(False)
            up.div_((up @ down).norm().clamp_min(1e-12))
        width = self.base_weight.shape[1]
        self.ups.append(self.base_weight.new_zeros(len(self.rows), rank))
        self.downs.append(torch.empty(rank, width).uniform_(-(width**-0.5), width**-0.5).to(self.base_weight))
        self.magnitudes.append(self.base_weight.new_tensor(magnitude))

    def compute_change(self) -> Tensor:
        """The change, in the shape of the whole weight."""
        ups = torch.cat([magnitude * up for magnitude, up in zip(self.magnitudes, self.ups, strict=True)], 1)
        return F.pad(ups @ torch.cat(list(self.downs)), (0, 0, self.rows.start, len(self.base_weight) - self.rows.stop))


class LoRALayers(FineTunedLayers):
    """Trains `series` at `lr_factor` times the learning rate, and also the weights of `layers`, if there are any."""

    def __init__(
        self, detector: OpenVocabularyDetector, layers: Sequence[str], series: Sequence[LoRASeries], lr_factor: float
    ) -> None:
        super().__init__(detector, layers)
        self.series: Any = nn.ModuleList(series)
        self.lr_factor = lr_factor

    @property
    def tuned_weights(self) -> Weights:
        weights = super().tuned_weights
        for item in self.series:
            weights[item.weight_name] = weights.get(item.weight_name, item.base_weight) + item.compute_change()
        return weights

    def get_parameter_groups(self) -> list[tuple[str, list[Tensor], float]]:
        return super().get_parameter_groups() + [
            (item.weight_name, [value for value in item.parameters() if value.requires_grad], self.lr_factor)
            for item in self.series
        ]


@dataclass
class SDLoRA(SequentialFineTuning):
    """A `LoRASeries` on the query and the value projection of every attention layer.

    `layers` is empty, unless a merge of those layers follows.
    """

    rank: int
    magnitude: float
    lr_factor: float

    def __post_init__(self) -> None:
        require(self.rank >= 1, f'rank of sd-lora must be >= 1; got {self.rank}.')
        self.series = []
        for name, weight in self.detector.net.named_parameters():
            if _SEPARATE_PROJECTIONS.search(name):
                self.series.append(LoRASeries(name, weight, range(len(weight))))
            elif _STACKED_PROJECTIONS.search(name):
                size = len(weight) // 3
                self.series += [LoRASeries(name, weight, range(start, start + size)) for start in (0, 2 * size)]
        require(self.series, f'sd-lora needs query and value projections, and {self.detector.name} has none.')

    def build_model(self) -> FineTunedLayers:
        for item in self.series:
            item.add_term(self.rank, self.magnitude)
        return LoRALayers(self.detector, self.layers, self.series, self.lr_factor)


BASELINES: dict[str, type[SequentialFineTuning]] = {
    'sequential': SequentialFineTuning,
    'ewc': ElasticWeightConsolidation,
    'adam-nscl': AdamNSCL,
    'sd-lora': SDLoRA,
}
