"""Chooses the device and the precision, and prepares the process for that device."""

import ctypes
import platform

import torch

from ..utils.errors import InputError, require, require_choice

PRECISIONS = ('auto', 'fp32', 'bf16', 'int8')
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # parameters of glibc's mallopt


def choose_device(name: str = 'auto') -> torch.device:
    """Resolves 'auto', 'cpu', 'cuda' or 'cuda:N', or raises `InputError`."""
    if name == 'auto':
        name = 'cuda' if torch.cuda.is_available() else 'cpu'
    try:
        device = torch.device(name)
    except RuntimeError:
        raise InputError(f'Unknown device {name!r}. Use auto, cpu, cuda or cuda:N.') from None
    require_choice('device', device.type, ('cpu', 'cuda'))
    if device.type == 'cpu':
        _configure_allocator()
        return device
    gpu_count = torch.cuda.device_count()
    require((device.index or 0) < gpu_count, f'There is no GPU {name!r}; PyTorch finds {gpu_count}. Use --device cpu.')
    if hasattr(torch.backends.cuda, 'enable_cudnn_sdp'):  # cuDNN compiles its attention for every new shape.
        torch.backends.cuda.enable_cudnn_sdp(False)
    return torch.device('cuda', torch.cuda.current_device() if device.index is None else device.index)


def choose_dtype(precision: str, device: torch.device) -> torch.dtype:
    """Returns the dtype of the activations. 'int8' has that of 'auto': the quantized layers convert their inputs."""
    require_choice('precision', precision, PRECISIONS)
    if precision == 'int8':
        require(device.type == 'cpu', f"precision='int8' needs device='cpu'; got device='{device}'.")
        require(is_int8_supported(), f"precision='int8' needs an x86 CPU with AVX2; got {platform.machine()!r}.")
    use_bf16 = precision == 'bf16' or (precision != 'fp32' and is_bf16_faster(device))
    return torch.bfloat16 if use_bf16 else torch.float32


def is_int8_supported() -> bool:
    return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() in ('AVX2', 'AVX512')


def is_bf16_faster(device: torch.device) -> bool:
    """Emulated bf16 is slower than fp32, and so is Intel's without AMX, which a virtual machine may hide."""
    if device.type == 'cuda':
        return torch.cuda.get_device_capability(device)[0] >= 8
    if not getattr(torch.cpu, '_is_avx512_bf16_supported', lambda: False)():
        return False
    from llvmlite.binding import get_host_cpu_features  # slow to import

    features = get_host_cpu_features()
    return features['amx-bf16'] or features['sse4a']  # Only AMD has SSE4a.


def _configure_allocator() -> None:
    """By default glibc returns large blocks to the kernel at once, so each temporary tensor causes page faults."""
    if platform.libc_ver()[0] == 'glibc':
        # The largest blocks are still mapped separately, as they would fragment the heap.
        for option, size in ((_M_TRIM_THRESHOLD, 2**30), (_M_MMAP_THRESHOLD, 2**27)):
            ctypes.CDLL(None).mallopt(option, size)
