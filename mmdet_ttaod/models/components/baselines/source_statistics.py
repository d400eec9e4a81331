"""The features that STFAR and CTTAOD align, and their cached statistics on the source images."""

import hashlib
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from filelock import FileLock
from torch import Tensor

from ....datasets.images import read_image
from ....datasets.sources import find_image_files
from ....structures.detections import Queries
from ....utils.errors import InputError, require
from ....utils.progress import Progress
from ....utils.storage import SOURCE_STATISTICS_KIND, PathLike, load_versioned_tree, save_tree
from ...detectors.stock import StockDetector
from ...detectors.stock_outputs import OutputRecorder
from ..base import Batch, Values
from ..objectives import Objective


class Features(NamedTuple):
    levels: list[Tensor]  # (images, channels) for each feature level: the spatial mean
    boxes: Tensor  # (N, D), of the confident boxes
    labels: Tensor  # (N,), their predicted classes

    @classmethod
    def concatenate(cls, parts: Sequence['Features'], device: torch.device) -> 'Features':
        columns = zip(*([*part.levels, part.boxes, part.labels] for part in parts), strict=True)
        *levels, boxes, labels = (torch.cat([tensor.to(device) for tensor in column]) for column in columns)
        return cls(levels, boxes, labels)

    def detach(self) -> 'Features':
        return Features([level.detach().cpu() for level in self.levels], self.boxes.detach().cpu(), self.labels.cpu())


def compute_covariance(deviations: Tensor) -> Tensor:
    """The (D, D) mean outer product of (N, D) deviations from a mean."""
    return deviations.T @ deviations / max(len(deviations), 1)


def compute_statistics(features: Features, class_count: int) -> dict[str, Any]:
    """The statistics of the source images' features, in float64.

    Returns:
        `gaussians`: the mean and covariance of each `level<index>`, and of `boxes` if there are two or more.
        `half_differences`: for each level, the mean of the even images minus that of the odd ones.
        `class_means` (classes, D), `class_counts` (classes,), and `class_covariance` (D, D) within the classes.
    """
    levels = {f'level{index}': level.double() for index, level in enumerate(features.levels)}
    boxes = features.boxes.double()
    groups = levels | ({'boxes': boxes} if len(boxes) > 1 else {})
    counts = features.labels.bincount(minlength=class_count)
    means = boxes.new_zeros(class_count, boxes.shape[1]).index_add(0, features.labels, boxes)
    means /= counts.clamp_min(1)[:, None]
    return dict(
        gaussians={name: [rows.mean(0), compute_covariance(rows - rows.mean(0))] for name, rows in groups.items()},
        half_differences={name: rows[::2].mean(0) - rows[1::2].mean(0) for name, rows in levels.items()},
        class_means=means,
        class_counts=counts,
        class_covariance=compute_covariance(boxes - means[features.labels]),
    )


def require_stock_detector(component: Any) -> None:
    require(
        isinstance(detector := component.adapter.detector, StockDetector),
        f'{type(component).__name__} needs the feature maps of a stock mmdet detector, such as detr-r50 or '
        f'faster-rcnn-r50, and {detector.name} does not expose them.',
    )


class SourceAlignment(Objective, ABC):
    """The base of the losses that pull running statistics of the stream towards those of the source images.

    Args:
        source_images: Directories, globs or files of unlabelled images like those that the detector was trained on.
        rate: The weight of each new feature in the running statistics.
        threshold: The score above which a box's feature counts.
        regularization: Added to the diagonal of every covariance.
        max_source_images: Of more images than this, evenly spaced ones are taken.

    Attributes:
        source: The result of `compute_statistics`, from `reset_state` on.
        running: The stream's statistics, which are the saved state.
    """

    priority = 92

    def __init__(
        self,
        source_images: PathLike | Sequence[PathLike] | None,
        rate: float,
        threshold: float = 0.7,
        regularization: float = 0.01,
        max_source_images: int = 2000,
    ) -> None:
        super().__init__()
        name = type(self).__name__
        require(
            0 < rate <= 1 and regularization > 0 and max_source_images >= 2,
            f'{name} needs rate in (0, 1], regularization > 0 and max_source_images >= 2; got rate={rate}, '
            f'regularization={regularization}, max_source_images={max_source_images}.',
        )
        require(source_images, f"{name} needs images like the detector's training set. Pass --source-images DIR.")
        sources: Any = [source_images] if isinstance(source_images, str | os.PathLike) else source_images
        files = find_image_files(sources)
        require(len(files) >= 2, f'{name} needs at least 2 source images; {source_images} has {len(files)}.')
        count = min(len(files), max_source_images)
        self.files = [files[index * len(files) // count] for index in range(count)]
        self.images_digest = _compute_digest([hashlib.sha256(file.read_bytes()).digest() for file in self.files])
        self.rate, self.threshold, self.regularization = rate, threshold, regularization
        self.running: Values = {}

    def setup(self) -> None:
        require_stock_detector(self)

    def reset_state(self) -> None:
        detector: Any = self.adapter.detector
        settings = detector.resize, detector.transforms, detector.precision, detector.dtype, detector.max_detections
        model = detector.fingerprint, detector.net.test_cfg, detector.texts, *settings
        key = _compute_digest([self.images_digest, self.threshold, *model])
        path = Path(torch.hub.get_dir(), 'source_statistics', f'{key}.safetensors')
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix('.lock')):  # Of several ranks, one computes and the others wait.
            with suppress(InputError):  # The file is missing or damaged.
                self.source = load_versioned_tree(path, SOURCE_STATISTICS_KIND)[0]
                return
            self.source = self._compute_source_statistics()
            save_tree(path, SOURCE_STATISTICS_KIND, self.source)

    def _compute_source_statistics(self) -> dict[str, Any]:
        detector, parts = self.adapter.detector, []
        with Progress('source statistics', len(self.files)) as progress:
            for file in self.files:
                parts.append(self.extract_features(self.adapter.test_view(read_image(file))).detach())
                progress.update(len(parts))
        return compute_statistics(Features.concatenate(parts, torch.device('cpu')), len(detector.texts))

    def record_features(self, predict: Callable[[], list[Queries]]) -> tuple[Queries, Features]:
        """The queries and features of `predict`, which runs the detector on one image. Dropout is off."""
        detector: Any = self.adapter.detector
        with detector.disable_training_layers(), OutputRecorder(detector.net) as recorder:
            (queries,) = predict()
        scores, labels = queries.scores.max(1)
        levels = [level.float().mean((2, 3)) for level in recorder.feature_maps]
        is_confident = scores > self.threshold
        return queries, Features(levels, queries.features[is_confident].float(), labels[is_confident])

    def extract_features(self, inputs: Tensor) -> Features:
        """The features of a (3, H, W) uint8 RGB input, under the weights in use."""
        return self.record_features(partial(self.adapter.detector.predict_queries, [inputs]))[1]

    def gather_features(self, local: Sequence[Features]) -> Features | None:
        """The features of all ranks' images, or None without any. Only this rank's keep their gradient."""
        communicator = self.adapter.communicator
        by_rank = communicator.gather([features.detach() for features in local])
        by_rank[communicator.rank] = list(local)
        parts = [part for of_rank in by_rank for part in of_rank]
        return Features.concatenate(parts, self.adapter.detector.device) if parts else None

    def compute_losses(self, batch: Batch) -> dict[str, Tensor]:
        features = self.gather_features([self.extract_features(sample.inputs) for sample in batch])
        return self.align_features(features) if features else {}

    @abstractmethod
    def align_features(self, features: Features) -> dict[str, Tensor]:
        """The loss terms for the student's features of a batch."""

    def compute_batch_weight(self, feature_count: Any) -> Any:
        """The weight in a running statistic of this many new features together."""
        return 1 - (1 - self.rate) ** feature_count

    def regularize_covariance(self, covariance: Tensor) -> Tensor:
        return covariance + self.regularization * torch.eye(len(covariance)).to(covariance)

    def keep_statistics(self, updated: Values) -> None:
        """Stores `updated` in `running`, unless a value is not finite."""
        if all(value.isfinite().all() for value in updated.values()):
            self.running = self.running | {name: value.detach() for name, value in updated.items()}

    def check_state(self, state: Mapping[str, Any]) -> str | None:
        stored = state['_extra_state']
        if stored.get('type') != type(self).__name__:
            return f'it holds no state of {type(self).__name__}'
        return None if stored['source_images'] == self.images_digest else 'it has other source images'

    def get_extra_state(self) -> dict[str, Any]:
        return dict(type=type(self).__name__, source_images=self.images_digest, running=self.running)

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.running = {name: value.to(self.adapter.detector.device) for name, value in state['running'].items()}


def _compute_digest(values: Sequence[Any]) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:32]
