"""The components of adaptation methods. Importing this package registers them."""

from . import (  # noqa: F401
    baselines,
    containment,
    mean_teacher,
    objectives,
    parameter_groups,
    rescoring,
    score_scale,
    skipping,
    tiling,
)
from .base import AdaptationComponent
from .correction import input_correction  # noqa: F401
from .memory import enhancement, hallucination  # noqa: F401

__all__ = ['AdaptationComponent']
