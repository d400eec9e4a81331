"""Closed-form merging. With G = KᵀK and Δ = W - W₀ for each task, every solver except `average` solves

    (Σ w G + Γ² + R) Δ* = Σ w G Δ

for the merged change Δ*. R regularizes towards the base weights on the keys of generic images.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from ...utils.errors import require, require_choice
from .statistics import to_gram_matrix
from .task_file import TensorFile

SOLVERS = ('auto', 'abme', 'ridge', 'average')
# `auto` scales every task, and the retained images, to this number of images.
NOMINAL_IMAGE_COUNT = 20
# The lower bound of Γ², which keeps the system nonsingular when a unit is never active.
_MIN_REGULARIZATION = 1e-6
# `auto` also bounds Γ² by this fraction of its mean. A unit that is rarely active would otherwise get a huge weight.
_AUTO_MIN_FRACTION = 0.1
# For an (out, in) weight, in float64: `gram` (in, in), `target` (out, in) and `balance` (in,), or `change` (out, in).
Sums = dict[str, Tensor]


def compute_task_terms(task: TensorFile, weight_name: str, solver: str) -> Sums:
    """One task's contribution to the sums of one weight. A weight without key statistics is averaged."""
    change, keys = task.get('change', weight_name), task.get('keys', weight_name)
    if change is None:
        return {}
    change = change.double()
    if keys is None or solver == 'average':
        return dict(change=change)
    scale = NOMINAL_IMAGE_COUNT / task.description['images'] if solver == 'auto' else 1.0
    gram = to_gram_matrix(keys).mul_(scale)
    is_low_rank = keys.dim() == 2
    target = scale * change @ keys.double().T @ keys.double() if is_low_rank else change @ gram
    return dict(gram=gram, target=target, balance=gram.diagonal().sqrt())


def sum_terms(terms: Iterable[Sums]) -> Sums:
    """Sum the tensors of equal name, in place in the first of each."""
    sums: Sums = {}
    for task_terms in terms:
        for name, term in task_terms.items():
            sums[name] = sums[name].add_(term) if name in sums else term
    return sums


@dataclass(frozen=True)
class Solver:
    """Computes a merged change from the sums over tasks.

    Args:
        name: One of `SOLVERS`.
        ridge: The λ of `ridge`, where Γ² = λI. The others have the paper's Γ² = Σ diag(w G)^½.
        retention: The weight of the retained images, in tasks.
    """

    name: str = 'auto'
    ridge: float | None = None
    retention: float = 1.0

    def __post_init__(self) -> None:
        require_choice('solver', self.name, SOLVERS)
        require(
            (self.ridge is not None) == (self.name == 'ridge'),
            f'--lambda is required by the ridge solver and invalid for the others; got solver={self.name}, '
            f'ridge={self.ridge}.',
        )
        require(
            (self.ridge or 0) >= 0 and self.retention >= 0,
            f'ridge (--lambda) and retention must be >= 0; got ridge={self.ridge}, retention={self.retention}.',
        )

    def solve(self, sums: Sums, task_count: int, retained_gram: Tensor | None = None) -> Tensor:
        """The (out, in) merged change of one weight. `retained_gram` is the generic images' mean KᵀK, (in, in)."""
        change = sums['change'] / task_count if 'change' in sums else 0
        if 'gram' not in sums:
            return change  # type: ignore[return-value]
        system, balance = sums['gram'].clone(), sums['balance']
        if retained_gram is not None:
            system.add_(retained_gram, alpha=self.retention * NOMINAL_IMAGE_COUNT)
        if self.name == 'auto':
            balance = balance.clamp_min(_AUTO_MIN_FRACTION * balance.mean())
        regularization = balance if self.ridge is None else torch.tensor(self.ridge)
        system.diagonal().add_(regularization.clamp_min(_MIN_REGULARIZATION))
        return change + torch.linalg.solve(system, sums['target'].T).T
