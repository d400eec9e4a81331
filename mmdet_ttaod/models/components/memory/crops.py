"""Crops of instances, and the networks that encode them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from mmdet.registry import MODELS
from PIL import Image
from torch import Tensor, nn

from ....ops.accelerate import accelerate
from ....ops.attention import is_plain_attention_faster
from ....utils.errors import InputError, format_truncated_list, require
from ...detectors.checkpoints import WEIGHTS_FILE, build_with_weights, locate_checkpoint, read_weights
from ...detectors.downloads import get_model_directory

_IMAGENET_MEAN, _IMAGENET_STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)
_CROP_BATCH_SIZE = 16


class CropEncoder:
    """Maps (h, w, 3) uint8 RGB crops to L2-normalized features.

    Args:
        size: The side of the network's square input.
        center_crop: Whether to resize a crop's shorter side to 8/7 of `size` and take its center, as DINOv2's
            own preprocessing does. Otherwise the whole crop is resized to the square.
    """

    def __init__(
        self, net: nn.Module, device: torch.device, dtype: torch.dtype, size: int = 224, center_crop: bool = False
    ) -> None:
        self.name = f'{type(net).__name__} of {sum(weight.numel() for weight in net.parameters()):,} weights'
        self.net, self.size, self.device, self.dtype = net.requires_grad_(False).to(device), size, device, dtype
        net.eval()  # Some of mmpretrain's backbones return None from this.
        self.preprocessing = dict(size=size, center_crop=center_crop)

    def __deepcopy__(self, memo: Any) -> 'CropEncoder':
        return self  # It is frozen, so copies of a memory share it.

    def _extract_features(self, pixels: Tensor) -> Tensor:
        raise NotImplementedError

    def _resize_crop(self, crop: Image.Image) -> Image.Image:
        box = None
        if self.preprocessing['center_crop']:
            x, y, radius = crop.width / 2, crop.height / 2, min(crop.size) * 7 / 16
            box = (x - radius, y - radius, x + radius, y + radius)
        return crop.resize((self.size, self.size), Image.Resampling.BICUBIC, box)

    @torch.no_grad()
    def __call__(self, crops: Sequence[np.ndarray]) -> Tensor:
        squares = [self._resize_crop(Image.fromarray(crop)) for crop in crops]
        mean, std = torch.tensor([_IMAGENET_MEAN, _IMAGENET_STD], device=self.device)
        features = []
        with torch.autocast(self.device.type, torch.bfloat16, self.dtype == torch.bfloat16):
            for pixels in torch.from_numpy(np.array(squares)).to(self.device).split(_CROP_BATCH_SIZE):
                features.append(self._extract_features(((pixels - mean) / std).permute(0, 3, 1, 2)))
        return F.normalize(torch.cat(features).float(), dim=1).cpu()


@MODELS.register_module()
class DINOv2Encoder(CropEncoder):
    """DINOv2's class token. `pretrained` is a Hugging Face repository or a directory."""

    def __init__(
        self, pretrained: str, device: torch.device, dtype: torch.dtype, size: int = 224, center_crop: bool = False
    ) -> None:
        from transformers import Dinov2Model
        from transformers.utils import logging

        directory = get_model_directory(pretrained, ['config.json', WEIGHTS_FILE])
        attention = 'eager' if is_plain_attention_faster(device, dtype) else None
        shows_progress = logging.is_progress_bar_enabled()
        logging.disable_progress_bar()
        try:
            net, loading_info = Dinov2Model.from_pretrained(
                directory, output_loading_info=True, attn_implementation=attention
            )
        finally:
            if shows_progress:
                logging.enable_progress_bar()
        require(
            not loading_info['missing_keys'],
            f'{pretrained} is not a DINOv2 model: it lacks {format_truncated_list(loading_info["missing_keys"])}.',
        )
        accelerate(net, dtype)
        super().__init__(net, device, dtype, size, center_crop)
        # The model would interpolate its position table on every call.
        embeddings, patches = net.embeddings, (size // net.config.patch_size) ** 2
        positions = embeddings.interpolate_pos_encoding(torch.empty(1, 1 + patches, net.config.hidden_size), size, size)
        embeddings.position_embeddings.data = positions
        # Only the class token is read, so the last FFN leaves out the patches.
        net.encoder.layer[-1].norm2.register_forward_pre_hook(lambda _, inputs: inputs[0][:, :1])

    def _extract_features(self, pixels: Tensor) -> Tensor:
        return self.net(pixels).pooler_output


@MODELS.register_module()
class MMPretrainEncoder(CropEncoder):
    """The last output of any mmpretrain backbone, averaged over space if it is a map."""

    def __init__(
        self, backbone: dict[str, Any], checkpoint: str, device: torch.device, dtype: torch.dtype, size: int = 224
    ) -> None:
        try:
            from mmpretrain.models import build_backbone
        except ImportError as error:
            raise InputError('This memory needs mmpretrain: pip install ".[mmpretrain]"') from error
        path = locate_checkpoint(checkpoint)
        weights = read_weights(path)
        weights = {
            key.removeprefix('backbone.'): weights[key] for key in weights if key.startswith('backbone.')
        } or weights
        net = build_with_weights(
            lambda: build_backbone(dict(backbone, _scope_='mmpretrain')), weights, path, backbone['type']
        )
        super().__init__(net, device, dtype, size)

    def _extract_features(self, pixels: Tensor) -> Tensor:
        output = self.net(pixels)[-1]
        return output.mean((2, 3)) if output.dim() == 4 else output.mean(1) if output.dim() == 3 else output


class CropCache:
    """Crops boxes from one (H, W, 3) image, and caches their features."""

    def __init__(self, image: np.ndarray, encoder: CropEncoder) -> None:
        self.image, self.encoder = image, encoder
        self._features: dict[tuple[int, ...], Tensor] = {}

    def _get_window(self, box: Tensor) -> tuple[int, ...]:
        """A normalized box as integer pixel coordinates inside the image, at least one pixel wide and high."""
        size = np.array(self.image.shape[1::-1])
        low, high = (box.numpy().reshape(2, 2) * size).round().astype(int)
        low = low.clip(0, size - 1)
        return (*low, *high.clip(low + 1, size))

    def _get_pixels(self, window: tuple[int, ...]) -> np.ndarray:
        return self.image[window[1] : window[3], window[0] : window[2]]

    def copy_pixels(self, box: Tensor) -> np.ndarray:
        return self._get_pixels(self._get_window(box)).copy()

    def compute_features(self, boxes: Tensor) -> Tensor:
        """The (N, D) features of N >= 1 normalized boxes."""
        windows = [self._get_window(box) for box in boxes]
        if missing := [window for window in dict.fromkeys(windows) if window not in self._features]:
            self._features.update(
                zip(missing, self.encoder([self._get_pixels(window) for window in missing]), strict=True)
            )
        return torch.stack([self._features[window] for window in windows])
