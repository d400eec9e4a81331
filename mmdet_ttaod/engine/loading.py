"""Loads samples in worker processes, ahead of the detector."""

import multiprocessing.util
import os
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from math import ceil
from multiprocessing.reduction import ForkingPickler
from threading import Thread
from typing import Any, TypeVar

import cv2
import torch
from torch.utils.data import DataLoader, Dataset

from ..models.adapter import Adapter
from ..utils.errors import InputError

T = TypeVar('T')
_MAX_DEFAULT_WORKERS = 8


def split_batches(items: Iterable[T], batch_size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    while batch := list(islice(iterator, batch_size)):
        yield batch


def collate_samples(samples: Iterable[dict[str, Any]]) -> dict[str, list[Any]]:
    """mmdet's batch of packed samples. Unlike `pseudo_collate` it takes no samples too, as an idle rank has."""
    samples = list(samples)
    return {key: [sample[key] for sample in samples] for key in ('inputs', 'data_samples')}


def get_default_worker_count() -> int:
    core_count = getattr(os, 'process_cpu_count', os.cpu_count)() or 1
    return min(max(core_count // int(os.environ.get('LOCAL_WORLD_SIZE', '1')) - 1, 1), _MAX_DEFAULT_WORKERS)


class _SampleLoader(Dataset):
    def __init__(self, load_sample: Callable[[Any], Any], preprocess_sample: Callable[[Any], None]) -> None:
        self.load_sample, self.preprocess_sample = load_sample, preprocess_sample

    def __getitem__(self, item: Any) -> Any:
        try:
            sample = self.load_sample(item)
        except InputError as error:  # If raised, the DataLoader would wrap its message in a traceback.
            return error
        if isinstance(sample, dict):
            self.preprocess_sample(sample['data_samples'])
        return sample


def load_samples(
    load_sample: Callable[[T], Any], items: Iterable[T], adapter: Adapter, num_workers: int
) -> Iterator[Any]:
    """Yields `load_sample(item)`, or the `InputError` that it raised, for each item in order.

    Args:
        load_sample: A picklable function that returns a packed sample, which the adapter's components preprocess.
        num_workers: With 0, an item is read only when its result is requested.
    """
    is_cuda = adapter.detector.device.type == 'cuda'
    options: dict[str, Any] = dict(
        # Python 3.14's default, a fork server, would import torch, mmdet and the user's script again for each stream.
        multiprocessing_context='fork' if sys.platform == 'linux' else None,
        prefetch_factor=max(ceil(2 * adapter.batch_size / max(num_workers, 1)), 2),
        worker_init_fn=partial(_initialize_worker, use_shared_memory=is_cuda),
    )
    loader = DataLoader(
        _SampleLoader(load_sample, adapter.get_sample_preprocessor()),
        batch_size=None,
        sampler=items,
        collate_fn=_return_unchanged,
        num_workers=num_workers,
        pin_memory=is_cuda,
        generator=torch.Generator(),  # Otherwise the loader draws from the global generator.
        **(options if num_workers else {}),
    )
    thread_count = cv2.getNumThreads()
    cv2.setNumThreads(0)  # The workers inherit this. OpenCV's thread pool does not survive a fork.
    try:
        return iter(loader)
    finally:
        cv2.setNumThreads(thread_count)


def _return_unchanged(sample: T) -> T:
    return sample


def _initialize_worker(worker_id: int, use_shared_memory: bool) -> None:
    """Ties the worker's lifetime to its parent's. Signals to the parent's group let it finish the current batch."""
    if os.name == 'posix':
        os.setpgrp()
    if not use_shared_memory:  # Where that is full, as in a small container, the loader would hang.
        ForkingPickler.register(torch.Tensor, lambda tensor: (torch.from_numpy, (tensor.numpy(),)))
    Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    multiprocessing.parent_process().join()  # type: ignore[union-attr]
    shutil.rmtree(multiprocessing.util.get_temp_dir(), ignore_errors=True)  # holds the socket for shared tensors
    os._exit(1)
