"""Collective operations among the processes that share one stream."""

from collections.abc import Sequence
from typing import Any, TypeVar

from torch import Tensor, distributed

T = TypeVar('T')


class LocalCommunicator:
    """A single process. With several, every rank must make the same calls in the same order."""

    rank = 0
    count = 1

    def gather(self, value: T) -> list[T]:
        """Each rank's value, in rank order."""
        return [value]

    def concatenate(self, values: Sequence[T]) -> list[T]:
        """The items of all ranks, in rank order."""
        return [value for of_rank in self.gather(values) for value in of_rank]

    def all_reduce(self, tensors: list[Tensor]) -> None:
        """Replaces each tensor by its sum over the ranks."""


class DistributedCommunicator(LocalCommunicator):
    def __init__(self) -> None:
        self.rank, self.count = distributed.get_rank(), distributed.get_world_size()

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.count
        distributed.all_gather_object(values, value)
        return values

    def all_reduce(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            distributed.all_reduce(tensor)
