"""Resizes and augments images with mmdet's transforms."""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
import torch
from mmcv.transforms import BaseTransform, Compose
from mmdet.registry import TRANSFORMS
from mmdet.structures.bbox import HorizontalBoxes
from mmengine import DefaultScope
from PIL import Image
from torch import Tensor

from ...structures.detections import Detections
from ...structures.samples import AdaptationSample, copy_sample

_MIN_SIDE = 32


@TRANSFORMS.register_module()
class ResizeView(BaseTransform):
    """Resizes the image and its boxes. With one `short_side`, sizes are those of mmdet's `FixScaleResize`.

    Args:
        short_side: In pixels, or a range to draw from.
        long_side: The maximum of the other side. None makes the image square.
        multiple: Sides are rounded down to a multiple of this.
        resample: The name of a Pillow resampling filter.
    """

    def __init__(
        self,
        short_side: int | Sequence[int],
        long_side: int | None = None,
        multiple: int = 1,
        resample: str = 'bilinear',
    ) -> None:
        self.short_side, self.long_side, self.multiple = short_side, long_side, multiple
        self.resample = Image.Resampling[resample.upper()]

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        height, width = results['img'].shape[:2]
        short = self.short_side
        if not isinstance(short, int):
            short = int(np.random.randint(short[0], short[1] + self.multiple))
        sides = (short, short)
        if self.long_side is not None:
            scale = min(self.long_side / max(height, width), short / min(height, width))
            sides = (int(width * scale), int(height * scale))
        size = tuple(max(side - side % self.multiple, _MIN_SIDE) for side in sides)
        results['img'] = np.array(Image.fromarray(results['img']).resize((size[0], size[1]), self.resample))
        results['img_shape'] = size[::-1]
        if 'gt_bboxes' in results:
            results['gt_bboxes'].rescale_((size[0] / width, size[1] / height))
        return results


class View:
    """A pipeline of transforms, from an RGB array to a detector's input. Transforms see BGR, as in mmdet."""

    def __init__(self, transforms: Sequence[Any]) -> None:
        with DefaultScope.overwrite_default_scope('mmdet'):
            self.pipeline = Compose(list(transforms))

    def __call__(self, image: np.ndarray) -> Tensor:
        """An (H, W, 3) uint8 RGB array to a (3, h, w) uint8 RGB tensor."""
        return _to_input_tensor(self.pipeline(_to_pipeline_results(image))['img'])

    def apply_with_labels(self, image: np.ndarray, labels: Detections) -> tuple[Tensor, Detections]:
        """The view, and the labels that remain in it. Boxes are normalized in both."""
        results = self.pipeline(
            _to_pipeline_results(image)
            | dict(
                gt_bboxes=HorizontalBoxes(labels.to_pixels(*image.shape[:2]).boxes),
                gt_bboxes_labels=labels.labels.numpy(),
                gt_ignore_flags=np.zeros(len(labels), bool),
            )
        )
        boxes, classes = results['gt_bboxes'].tensor, torch.from_numpy(results['gt_bboxes_labels'])
        return _to_input_tensor(results['img']), Detections.from_pixels(boxes, classes, results['img'].shape)


def replace_image(
    sample: AdaptationSample, image: np.ndarray, view: View, inputs: Tensor | None = None
) -> AdaptationSample:
    """A copy of `sample` for another (H, W, 3) RGB `image`, such as a filtered version or a crop.

    Its input is `inputs` if given, else the image's `view`. A sample from a user's own pipeline keeps its input size.
    """
    copy = copy_sample(sample)
    copy.original_image = copy.image = image
    if inputs is None and 'scale_factor' in sample:
        resized = Image.fromarray(image).resize(sample.inputs.shape[:0:-1], Image.Resampling.BILINEAR)
        inputs = torch.from_numpy(np.array(resized)).permute(2, 0, 1).contiguous()
    copy.inputs = view(image) if inputs is None else inputs
    return copy


def _to_pipeline_results(image: np.ndarray) -> dict[str, Any]:
    return dict(img=cv2.cvtColor(image, cv2.COLOR_RGB2BGR), img_shape=image.shape[:2])


def _to_input_tensor(bgr: np.ndarray) -> Tensor:
    return torch.from_numpy(bgr.transpose(2, 0, 1)[::-1].copy())
