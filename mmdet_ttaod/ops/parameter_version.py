"""A cache key for values that are computed from parameters."""

from dataclasses import dataclass, field

from torch import Tensor


@dataclass(frozen=True)
class ParameterVersion:
    """Two versions are equal if no weight was replaced or modified in place between them."""

    counters: list[tuple[int, int]]  # each weight's address and version counter
    weights: list[Tensor] = field(compare=False)  # kept alive, so that no address is reused

    @classmethod
    def of(cls, weights: list[Tensor]) -> 'ParameterVersion':
        return cls([(weight.data_ptr(), weight._version) for weight in weights], weights)
