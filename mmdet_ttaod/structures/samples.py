"""The data sample that carries one image from prediction to adaptation."""

from collections.abc import Callable
from typing import Any

import numpy as np
from mmdet.structures import DetDataSample
from mmengine.structures import BaseDataElement
from PIL import Image
from torch import Tensor

MAX_WORKING_SIDE = 1600  # No view is larger, so filters and augmentation work on a copy of at most this size.
_LABEL_PREFIXES = ('gt_', 'ignored_instances', 'instances')


class AdaptationSample(DetDataSample):
    """A `DetDataSample` with the working values of adaptation. Components add further fields.

    Attributes:
        original_image: (H, W, 3) uint8 RGB array at full resolution.
        image: The same, at most `MAX_WORKING_SIDE` on a side. Input correction replaces both.
        inputs: (3, h, w) uint8 RGB tensor, the detector's input.
        queries: The candidate boxes from which `pred_instances` was selected.
    """

    def to_dict(self) -> dict[str, Any]:
        """Metainfo and annotations only, so that no metric stores or dumps pixels."""
        fields = {name: value.to_dict() for name, value in self.items() if isinstance(value, BaseDataElement)}
        return self.metainfo | fields


def copy_sample(sample: BaseDataElement) -> AdaptationSample:
    """A shallow copy without ground truth."""
    copy = AdaptationSample()
    for name, value in sample.metainfo_items():
        if not name.startswith(_LABEL_PREFIXES):
            copy.set_field(value, name, field_type='metainfo')
    copy.set_data({name: value for name, value in sample.items() if not name.startswith(_LABEL_PREFIXES)})
    return copy


def limit_image_size(image: np.ndarray) -> np.ndarray:
    """The (H, W, 3) image itself, or a copy whose longer side is `MAX_WORKING_SIDE`."""
    if max(image.shape) <= MAX_WORKING_SIDE:
        return image
    height, width = (max(round(side * MAX_WORKING_SIDE / max(image.shape)), 1) for side in image.shape[:2])
    return np.array(Image.fromarray(image).resize((width, height), reducing_gap=2))


def pack_image(image: np.ndarray, view: Callable[[np.ndarray], Tensor], **metainfo: Any) -> dict[str, Any]:
    """Packs an (H, W, 3) uint8 RGB array as mmdet's `PackDetInputs` would, with BGR `inputs` from `view`."""
    inputs = view(image).flip(0)
    sample = AdaptationSample(metainfo=dict(metainfo, ori_shape=image.shape[:2], img_shape=tuple(inputs.shape[1:])))
    sample.original_image, sample.image = image, limit_image_size(image)
    return dict(inputs=inputs, data_samples=sample)
