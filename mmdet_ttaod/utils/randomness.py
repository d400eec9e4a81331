"""Random state that depends on what is being drawn, not on what ran before."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

CPU = torch.device('cpu')


@contextmanager
def seed_random_state(*key: object, device: torch.device = CPU) -> Iterator[int]:
    """Seeds Python, NumPy and torch from `key`, yields the seed, and restores the caller's state."""
    seed = int.from_bytes(hashlib.sha256(repr(key).encode()).digest()[:4], 'little')
    python_state, numpy_state = random.getstate(), np.random.get_state()
    gpus = [device] if device.type == 'cuda' else []
    try:
        with torch.random.fork_rng(gpus):
            random.seed(seed)
            np.random.seed(seed)
            torch.default_generator.manual_seed(seed)
            for gpu in gpus:
                with torch.cuda.device(gpu):
                    torch.cuda.manual_seed(seed)
            yield seed
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
