"""The Instance Dynamic Memory: the best-scoring pseudo-labelled instances of each class."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from mmdet.registry import MODELS
from torch import Tensor

from ....structures.detections import Detections
from ....structures.samples import AdaptationSample
from ....utils.errors import require
from ..base import AdaptationComponent, Batch
from ..pseudo_labels import PseudoLabeller
from .crops import CropCache


class Instance(NamedTuple):
    label: int
    score: float
    crop: Tensor  # (h, w, 3) uint8 RGB
    feature: Tensor  # (D,) L2-normalized


@MODELS.register_module()
class InstanceMemory(AdaptationComponent):
    """A queue of instances for each class.

    Args:
        encoder: The config of a `CropEncoder`.
        capacity: The maximum length of a queue.
    """

    priority = 45

    def __init__(self, encoder: Any, capacity: int = 20) -> None:
        super().__init__()
        require(capacity >= 1, f'capacity of InstanceMemory must be >= 1; got {capacity}.')
        self.encoder, self.capacity = encoder, capacity
        self.queues: dict[int, list[Instance]] = {}  # each in descending order of score

    def is_used(self) -> bool:
        return self.adapter.find_component(MemoryReader) is not None

    def setup(self) -> None:
        require(self.adapter.find_component(PseudoLabeller), 'InstanceMemory needs the component pseudo_labels.')
        detector = self.adapter.detector
        self.encoder = MODELS.build(dict(self.encoder, device=detector.device, dtype=detector.dtype))

    def update_state(self, batch: Batch) -> dict[str, float]:
        if self.adapter.should_adapt:
            crops, labels = list(map(self.get_crops, batch)), [sample.pseudo_labels for sample in batch]
            self.add_instances(self.adapter.communicator.concatenate(self.select_top_instances(crops, labels)))
        return {}

    def get_crops(self, sample: AdaptationSample) -> CropCache:
        if 'crops' not in sample:
            sample.crops = CropCache(sample.image, self.encoder)
        return sample.crops

    def get_instances(self) -> list[Instance]:
        return [instance for label in sorted(self.queues) for instance in self.queues[label]]

    def select_top_instances(self, crops: Sequence[CropCache], pseudo_labels: Sequence[Detections]) -> list[Instance]:
        """The pseudo-labels of a batch that would enter their queue. Only these are encoded."""
        candidates: dict[int, list[tuple[float, Any]]] = {}
        for image, labels in enumerate(pseudo_labels):
            for row, (label, score) in enumerate(zip(labels.labels.tolist(), labels.scores.tolist(), strict=True)):
                stored = [(instance.score, None) for instance in self.queues.get(label, ())]
                candidates.setdefault(label, [*stored]).append((score, (image, row)))
        selected = {index for queue in candidates.values() for _, index in self._keep_top(queue, lambda item: item[0])}
        instances = []
        for image, (cache, labels) in enumerate(zip(crops, pseudo_labels, strict=True)):
            if rows := [row for row in range(len(labels)) if (image, row) in selected]:
                for row, feature in zip(rows, cache.compute_features(labels.boxes[rows]), strict=True):
                    crop = torch.from_numpy(cache.copy_pixels(labels.boxes[row]))
                    instances.append(
                        Instance(int(labels.labels[row]), float(labels.scores[row]), crop, feature.clone())
                    )
        return instances

    def add_instances(self, instances: Iterable[Instance]) -> None:
        for instance in instances:
            queue = [*self.queues.get(instance.label, ()), instance]
            self.queues[instance.label] = self._keep_top(queue, lambda item: item.score)

    def _keep_top(self, items: list[Any], get_score: Callable[[Any], float]) -> list[Any]:
        """On a tie, the earlier item stays."""
        return sorted(items, key=get_score, reverse=True)[: self.capacity]

    def compute_prototypes(self) -> tuple[list[int], Tensor]:
        """The labels that have instances, and the (labels, D) mean feature of each."""
        labels = sorted(self.queues)
        means = [torch.stack([instance.feature for instance in self.queues[label]]).mean(0) for label in labels]
        return labels, torch.stack(means)

    def get_notes(self, counts: Mapping[str, float]) -> list[str]:
        return [f'The memory holds {len(self.get_instances())} instances of {len(self.queues)} classes.']

    def check_state(self, state: Mapping[str, Any]) -> str | None:
        stored = state['_extra_state']['encoder']
        return None if stored == self.encoder.name else f'its memory encoder is {stored}, not {self.encoder.name}'

    def get_extra_state(self) -> dict[str, Any]:
        instances = [instance._asdict() for instance in self.get_instances()]
        return dict(encoder=self.encoder.name, preprocessing=self.encoder.preprocessing, instances=instances)

    def set_extra_state(self, state: dict[str, Any]) -> None:
        instances = [Instance(**instance) for instance in state['instances']]
        if instances and state['preprocessing'] != self.encoder.preprocessing:  # The features are not comparable.
            features = self.encoder([instance.crop.numpy() for instance in instances])
            instances = [item._replace(feature=new.clone()) for item, new in zip(instances, features, strict=True)]
        self.queues = {}
        self.add_instances(instances)


class MemoryReader(AdaptationComponent):
    """A component that reads the method's `InstanceMemory`."""

    memory: InstanceMemory

    def setup(self) -> None:
        memory = self.adapter.find_component(InstanceMemory)
        require(memory, f'{type(self).__name__} needs the component memory.')
        object.__setattr__(self, 'memory', memory)  # not as a submodule, whose state would be saved twice
