"""Samples a few labelled images from a data set, and serves them for fine-tuning."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from ...datasets.images import read_image
from ...datasets.labelled import LabelledImage, LabelledSet
from ...datasets.transforms.views import View
from ...structures.detections import Detections
from ...utils.errors import require
from .augmentation import LabelledPixels, build_mosaic, zoom_image


@dataclass
class ShotDataset(Dataset):
    """Each item is an augmented (3, H, W) uint8 RGB view and its normalized targets.

    Args:
        zoom: The range of the magnification. None leaves out zooms and mosaics.
        mosaic: The probability that an item also shows three other random images.
    """

    data: LabelledSet
    view: View
    zoom: Sequence[float] | None = None
    mosaic: float = 0.0

    def __post_init__(self) -> None:
        require(0 <= self.mosaic <= 1, f'finetune.mosaic must be in [0, 1]; got {self.mosaic}.')
        require(
            self.zoom is None or (np.shape(self.zoom) == (2,) and min(self.zoom) > 0),
            f'finetune.zoom must be None or two positive numbers; got {self.zoom}.',
        )

    def __len__(self) -> int:
        return len(self.data.images)

    def __getitem__(self, index: int) -> tuple[Tensor, Detections]:
        source = self._load_image(index)
        if self.zoom and np.random.rand() < self.mosaic:
            source = build_mosaic([source, *map(self._load_image, np.random.randint(len(self), size=3))], self.zoom)
        elif self.zoom:
            source = zoom_image(source, self.zoom)
        return self.view.apply_with_labels(*source)

    def _load_image(self, index: int) -> LabelledPixels:
        image = self.data.images[index]
        return read_image(*image.file), get_targets(image, self.data)


def get_targets(image: LabelledImage, data: LabelledSet) -> Detections:
    """The normalized training boxes of `image`: clipped to it, not empty, and neither crowd nor difficult."""
    class_names, annotations = list(data.categories), [box for box in image.boxes if not box.ignored]
    boxes = torch.tensor([box.xywh for box in annotations]).view(-1, 4)
    boxes[:, 2:] += boxes[:, :2]
    boxes = (boxes / torch.tensor([image.width, image.height] * 2)).clamp(0, 1)
    targets = Detections.from_ground_truth(boxes, torch.tensor([class_names.index(box.label) for box in annotations]))
    return targets[(boxes[:, 2:] > boxes[:, :2]).all(1)]


def sample_shots(data: LabelledSet, shots: int | None, seed: int) -> LabelledSet:
    """Sample images until each class is in `shots` of them, or in all that have it. None selects every image.

    A sampled image keeps all its boxes, since an unlabelled object would be learned as background.
    """
    require(shots is None or shots >= 1, f'shots must be >= 1; got {shots}.')
    image_labels = [set(get_targets(image, data).labels.tolist()) for image in data.images]
    require(any(image_labels), f'{data.source} has no box to learn from.')
    if shots is None:
        return data
    order = np.random.default_rng(seed).permutation(len(image_labels)).tolist()
    available_counts = Counter(label for labels in image_labels for label in labels)
    selected: set[int] = set()
    selected_counts: Counter[int] = Counter()
    # Rare classes come first, because their images also count for the common classes.
    for label in sorted(available_counts, key=lambda label: (available_counts[label], label)):
        candidates = [index for index in order if label in image_labels[index] and index not in selected]
        for index in candidates[: max(shots - selected_counts[label], 0)]:
            selected.add(index)
            selected_counts.update(image_labels[index])
    return replace(data, images=[data.images[index] for index in sorted(selected)])
