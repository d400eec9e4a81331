"""The scale on which components average and compare scores: the cumulative hazard, -log(1 - score).

It equals the score where that is small. Near 1, where a softmax classifier puts most of its boxes, it keeps
0.99 and 0.999 apart, whose order a factor on the score itself would destroy.
"""

from torch import Tensor

_MAX_SCORE = 1 - 2**-24  # the largest fp32 value below 1


def to_hazard(scores: Tensor) -> Tensor:
    return -(-scores.clamp_max(_MAX_SCORE)).log1p()


def to_score(hazards: Tensor) -> Tensor:
    return -(-hazards).expm1()
