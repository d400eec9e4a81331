"""Memory Hallucination: stored instances are blended into images that have no pseudo-label."""

from typing import Any

import numpy as np
import torch
from mmdet.registry import MODELS
from mmdet.structures.bbox import HorizontalBoxes
from PIL import Image
from torchvision.ops import box_iou

from ....utils.errors import require
from .instance_memory import MemoryReader


@MODELS.register_module()
class MemoryHallucination(MemoryReader):
    """An mmdet transform that `SelfTraining` runs before its strong view. An image with boxes is unchanged.

    Args:
        beta: The Beta distribution of an instance's opacity.
        scale: The range of its random scaling. It is shrunk further if it would not fit.
        max_iou: Its maximum IoU with an instance placed before it.
        retries: How often another position is tried before the instance is dropped.
    """

    def __init__(
        self,
        max_instances: int = 3,
        beta: tuple[float, float] = (8.0, 2.0),
        scale: tuple[float, float] = (0.5, 1.5),
        max_iou: float = 0.2,
        retries: int = 10,
    ) -> None:
        super().__init__()
        require(
            max_instances >= 1 and min(*beta, *scale) > 0,
            'max_instances must be >= 1, and beta and scale positive; '
            f'got max_instances={max_instances}, beta={beta}, scale={scale}.',
        )
        self.max_instances, self.beta, self.scale = max_instances, beta, scale
        self.max_iou, self.retries = max_iou, retries

    def forward(self, results: dict[str, Any]) -> dict[str, Any]:
        if len(results['gt_bboxes']) or not (instances := self.memory.get_instances()):
            return results
        image = results['img']
        boxes, labels = torch.zeros(0, 4), []
        for index in np.random.permutation(len(instances))[: np.random.randint(self.max_instances) + 1]:
            crop = self._scale_crop(instances[index].crop.numpy()[..., ::-1], image.shape)
            if (box := self._find_free_box(crop.shape, image.shape, boxes)) is not None:
                x1, y1, x2, y2 = box
                opacity = np.random.beta(*self.beta)
                image[y1:y2, x1:x2] = (opacity * crop + (1 - opacity) * image[y1:y2, x1:x2]).round()
                boxes = torch.cat([boxes, torch.tensor([box])])
                labels.append(instances[index].label)
        results.update(
            gt_bboxes=HorizontalBoxes(boxes),
            gt_bboxes_labels=np.array(labels, np.int64),
            gt_ignore_flags=np.zeros(len(labels), bool),
        )
        return results

    def _scale_crop(self, crop: np.ndarray, image_shape: tuple[int, ...]) -> np.ndarray:
        height, width = crop.shape[:2]
        scale = min(np.random.uniform(*self.scale), image_shape[0] / height, image_shape[1] / width)
        size = (max(int(width * scale), 1), max(int(height * scale), 1))
        return np.array(Image.fromarray(crop).resize(size, Image.Resampling.BILINEAR))

    def _find_free_box(
        self, shape: tuple[int, ...], image_shape: tuple[int, ...], occupied: torch.Tensor
    ) -> list[int] | None:
        for _ in range(1 + self.retries):
            y, x = (int(np.random.randint(image_shape[axis] - shape[axis] + 1)) for axis in (0, 1))
            box = [x, y, x + shape[1], y + shape[0]]
            if (box_iou(torch.tensor([box]), occupied) <= self.max_iou).all():
                return box
        return None
