"""The inputs and outputs of a detector.

Boxes are (x1, y1, x2, y2) normalized by the image's width and height, so resizing does not change them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor


class Prompts(NamedTuple):
    text: Tensor | None = None  # of the detector's `text_prompt_shape`, added to the encoded text
    visual: Sequence[Tensor] | None = None  # (m, width) for each of its `visual_prompt_widths`


NO_PROMPTS = Prompts()


class Queries(NamedTuple):
    """Every candidate box of one image."""

    boxes: Tensor  # (Q, 4)
    scores: Tensor  # (Q, classes)
    features: Tensor  # (Q, D)

    def select_top(self, count: int) -> 'Queries':
        """Up to `count` queries, in descending order of their best class score."""
        rows = self.scores.amax(1).topk(min(count, len(self.scores))).indices
        return Queries(*(tensor[rows] for tensor in self))

    def get_top_scores(self, count: int) -> Tensor:
        """The best class score of up to `count` queries, in descending order. Without queries, a single 0."""
        best = self.scores.amax(1) if len(self.scores) else self.scores.new_zeros(1)
        return best.topk(min(count, len(best))).values


@dataclass(frozen=True)
class Detections:
    """Labelled boxes of one image: predictions, pseudo-labels or ground truth."""

    boxes: Tensor  # (N, 4)
    labels: Tensor  # (N,)
    scores: Tensor  # (N,)

    @classmethod
    def from_ground_truth(cls, boxes: Tensor, labels: Tensor) -> 'Detections':
        return cls(boxes.float(), labels.long(), torch.ones(len(labels)))

    @classmethod
    def from_pixels(cls, boxes: Tensor, labels: Tensor, size: Sequence[int]) -> 'Detections':
        """Ground truth from (N, 4) boxes in the pixels of an image whose (height, width) is `size`."""
        return cls.from_ground_truth(boxes / boxes.new_tensor([size[1], size[0]] * 2), labels)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: Tensor | slice) -> 'Detections':
        return Detections(self.boxes[index], self.labels[index], self.scores[index])

    def to(self, device: torch.device | str) -> 'Detections':
        return Detections(self.boxes.to(device), self.labels.to(device), self.scores.to(device))

    def to_pixels(self, height: float, width: float) -> 'Detections':
        return replace(self, boxes=self.boxes * self.boxes.new_tensor([width, height, width, height]))
