"""Appends a stream's boxes to disk as they are predicted."""

import os
from collections.abc import Sequence
from enum import IntEnum
from pathlib import Path

import numpy as np

from ..utils.errors import require


class BoxKind(IntEnum):
    PREDICTION = 0
    FROZEN = 1
    PSEUDO_LABEL = 2


class PredictionLog:
    """One file of float32 box tables for each `BoxKind`. The image column is a position in the stream.

    Args:
        sizes: What `flush` returned for the snapshot to continue from. Later rows are cut off.
    """

    def __init__(self, directory: Path, sizes: Sequence[int] | None = None) -> None:
        self.paths = [directory / f'{kind.name.lower()}.f32' for kind in BoxKind]
        directory.mkdir(parents=True, exist_ok=True)
        for path, size in zip(self.paths, sizes or [0] * len(BoxKind), strict=True):
            path.touch()
            require(path.stat().st_size >= size, f'{path} is truncated. Delete {directory} to redo that stream.')
            os.truncate(path, size)

    def append(self, kind: BoxKind, table: np.ndarray) -> None:
        with self.paths[kind].open('ab') as file:
            file.write(table.astype('<f4').tobytes())

    def flush(self) -> list[int]:
        """Writes the files through to disk, and returns their sizes in bytes."""
        for path in self.paths:
            with path.open('ab') as file:
                os.fsync(file.fileno())
        return [path.stat().st_size for path in self.paths]

    def read_table(self, kind: BoxKind) -> np.ndarray:
        return np.fromfile(self.paths[kind], '<f4').reshape(-1, 7)
