"""Replaces `mmcv._ext`, which mmcv-lite lacks and `import mmdet.models` needs, with torchvision's ops."""

import sys
from collections.abc import Callable
from functools import partial
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from multiprocessing.pool import ThreadPool
from types import ModuleType
from typing import Any

from wrapt import register_post_import_hook


class _ExtensionStub(ModuleType):
    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith('__'):
            raise AttributeError(name)

        def raise_missing_op(*args: Any, **kwargs: Any) -> None:
            raise NotImplementedError(f'The op {name!r} needs compiled mmcv, and mmcv-lite is installed.')

        return raise_missing_op


def install_extension_stub(mmcv: ModuleType) -> None:
    """Does nothing if mmcv is compiled."""
    if find_spec('mmcv._ext') is not None:
        return
    extension = sys.modules['mmcv._ext'] = _ExtensionStub('mmcv._ext')
    extension.__spec__ = ModuleSpec('mmcv._ext', None)
    vars(extension).update(nms=_nms)
    replacements: dict[str, dict[str, Any]] = {
        'mmcv.ops.multi_scale_deform_attn': dict(IS_CUDA_AVAILABLE=False),  # selects its PyTorch branch on a GPU too
        'mmcv.ops.deform_conv': dict(deform_conv2d=_deform_conv2d),
        'mmcv.ops.modulated_deform_conv': dict(modulated_deform_conv2d=_modulated_deform_conv2d),
        'mmcv.ops.roi_align': dict(roi_align=_roi_align),
        'mmcv.ops.focal_loss': dict(sigmoid_focal_loss=_sigmoid_focal_loss),
        # A worker process that is not forked would import mmdet without this stub, fail, and restart forever.
        'mmdet.evaluation.functional.mean_ap': dict(Pool=ThreadPool),
    }
    for module, attributes in replacements.items():
        register_post_import_hook(partial(_set_attributes, attributes), module)


def has_compiled_ops() -> bool:
    return not isinstance(sys.modules.get('mmcv._ext'), _ExtensionStub)


def _set_attributes(attributes: dict[str, Any], module: ModuleType) -> None:
    vars(module).update(attributes)


# The functions below have the signatures of mmcv's ops of the same names.


def _nms(boxes: Any, scores: Any, iou_threshold: float, offset: int) -> Any:
    from torchvision.ops import nms

    return nms(boxes + boxes.new_tensor([0, 0, offset, offset]), scores, iou_threshold)


def _roi_align(
    x: Any,
    rois: Any,
    output_size: Any,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    pool_mode: str = 'avg',
    aligned: bool = True,
) -> Any:
    from torchvision.ops import roi_align

    if pool_mode != 'avg':
        raise NotImplementedError(f'roi_align with pool_mode={pool_mode!r} needs compiled mmcv.')
    return roi_align(x, rois, output_size, spatial_scale, sampling_ratio, aligned)


def _sigmoid_focal_loss(
    logits: Any, labels: Any, gamma: float = 2.0, alpha: float = 0.25, weight: Any = None, reduction: str = 'mean'
) -> Any:
    """`logits` is (N, classes) and `labels` is (N,), in which the number of classes stands for the background."""
    from torch.nn.functional import one_hot
    from torchvision.ops import sigmoid_focal_loss

    targets = one_hot(labels, logits.shape[1] + 1)[:, :-1].to(logits.dtype)
    loss = sigmoid_focal_loss(logits, targets, alpha, gamma)
    if weight is not None:
        loss = loss * weight[labels, None]
    return loss if reduction == 'none' else loss.sum() / (len(logits) if reduction == 'mean' else 1)


def _deform_conv2d(
    x: Any, offset: Any, weight: Any, stride: Any = 1, padding: Any = 0, dilation: Any = 1, *unused: Any
) -> Any:
    from torchvision.ops import deform_conv2d

    return deform_conv2d(x, offset.nan_to_num(0, 0, 0), weight, None, stride, padding, dilation)


def _modulated_deform_conv2d(
    x: Any, offset: Any, mask: Any, weight: Any, bias: Any, stride: Any, padding: Any, dilation: Any, *groups: int
) -> Any:
    from torch.nn.modules.utils import _pair
    from torchvision.ops import deform_conv2d

    axes = zip(x.shape[2:], weight.shape[2:], _pair(stride), _pair(padding), _pair(dilation), strict=True)
    height, width = ((side + 2 * pad - gap * (kernel - 1) - 1) // step + 1 for side, kernel, step, pad, gap in axes)
    # GLIP passes the offsets of a larger map. mmcv's kernel reads the start of their memory as if they
    # had the output's size, and the released weights were trained that way.
    offset, mask = (
        maps.flatten(1)[:, : maps.shape[1] * height * width].reshape(len(maps), -1, height, width)
        for maps in (offset, mask)
    )
    offset = offset.nan_to_num(0, 0, 0)  # torchvision's kernel crashes on NaN; the mask still propagates it.
    return deform_conv2d(x, offset, weight, bias, stride, padding, dilation, mask)
