"""Pipeline transforms that load and corrupt an image. As in mmdet, `results['img']` is (H, W, 3) BGR."""

from pathlib import Path
from typing import Any

import numpy as np
from mmcv.transforms import BaseTransform
from mmdet.registry import TRANSFORMS

from ..images import read_image
from .corruptions import corrupt


@TRANSFORMS.register_module()
class LoadImage(BaseTransform):
    """Reads `img_path` by the rules of `read_image`. The EXIF rotation is applied unless `upright` is False."""

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        image = read_image(results['img_path'], results.get('upright', True))
        return results | dict(img=image[..., ::-1], img_shape=image.shape[:2], ori_shape=image.shape[:2])


@TRANSFORMS.register_module()
class CorruptImage(BaseTransform):
    """Corrupts `img` in RGB. The result depends only on the arguments and on the stem of `img_path`."""

    def __init__(self, corruption: str, severity: int = 5, seed: int = 0, jpeg_quality: int | None = None) -> None:
        self.corruption, self.severity, self.seed, self.jpeg_quality = corruption, severity, seed, jpeg_quality

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        image, stem = np.ascontiguousarray(results['img'][..., ::-1], np.uint8), Path(results['img_path']).stem
        corrupted = corrupt(image, self.corruption, self.severity, self.seed, stem, self.jpeg_quality)
        return results | dict(img=corrupted[..., ::-1].astype(results['img'].dtype, copy=False))
