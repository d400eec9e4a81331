"""The mean teacher: a student that takes optimizer steps, and a teacher that is its moving average."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from mmdet.registry import MODELS
from mmengine.registry import OPTIMIZERS
from torch import Tensor

from ...ops.quantization import GRADIENT_ERROR
from ...utils.errors import require
from .base import AdaptationComponent, Values


@MODELS.register_module()
class MeanTeacher(AdaptationComponent):
    """Optimizes a copy of every trainable component's values, and averages that copy into the component.

    Args:
        momentum: The fraction of the teacher that each step keeps. With 0, the teacher is the student.
        max_grad_norm: The norm that the gradient is clipped to. None does not clip.
        start_weight: Makes the teacher the plain mean of all students so far, in which the initial values count
            this many times, until `momentum` would move it faster. It then learns early and drifts little later.
        optimizer: The config of an optimizer, without its learning rate. The default is AdamW.
    """

    priority = 100

    def __init__(
        self,
        momentum: float = 0.999,
        weight_decay: float = 1e-4,
        max_grad_norm: float | None = 0.1,
        start_weight: float | None = None,
        optimizer: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        require(0 <= momentum <= 1, f'momentum of MeanTeacher must be in [0, 1]; got {momentum}.')
        require((start_weight or 0) >= 0, f'start_weight of MeanTeacher must be >= 0; got {start_weight}.')
        self.momentum, self.max_grad_norm, self.start_weight = momentum, max_grad_norm, start_weight
        self.optimizer_config = {'type': 'AdamW', 'weight_decay': weight_decay, **(optimizer or {})}
        self.student: dict[str, Values] = {}  # by component name
        self.step_count = 0

    def is_used(self) -> bool:
        return bool(self.adapter.get_trainable_components())

    def setup(self) -> None:
        require(self.adapter.detector.precision != 'int8', GRADIENT_ERROR)
        default = AdaptationComponent.compute_losses
        require(
            any(type(component).compute_losses is not default for component in self.adapter.components.values()),
            f'Training {", ".join(self.adapter.get_trainable_components())} needs a component with a loss.',
        )

    def step(self, compute_losses: Callable[[], list[Tensor]]) -> float | None:
        """Runs one optimizer step on the student, and updates the teacher's EMA.

        Returns:
            The mean loss of the ranks that had one: None if none had, and NaN if the step was dropped as not finite.
        """
        adapter, communicator = self.adapter, self.adapter.communicator
        teacher = adapter.get_teacher_values()
        if not self.student:
            self.set_extra_state(dict(student=teacher, optimizer={}, step_count=0))
        loss = None
        with torch.enable_grad(), adapter.apply_values(self.student, is_student=True):
            if terms := compute_losses():
                total = torch.stack([term.sum() for term in terms]).sum()
                if total.requires_grad:
                    total.backward()
                loss = total.item()
        losses = torch.tensor([value for value in communicator.gather(loss) if value is not None])
        if not len(losses):
            return None
        weights = _flatten_values(self.student)
        gradients = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in weights]
        communicator.all_reduce(gradients)
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = gradient if len(losses) == 1 else gradient.div_(len(losses))
        max_norm = torch.inf if self.max_grad_norm is None else self.max_grad_norm
        is_finite = torch.nn.utils.clip_grad_norm_(weights, max_norm).isfinite() and losses.isfinite().all()
        if is_finite:
            self.optimizer.step()
            self.step_count += 1
            rate = 1 - self.momentum
            if self.start_weight is not None:
                rate = max(rate, 1 / (self.start_weight + self.step_count))
            with torch.no_grad():
                torch._foreach_lerp_(_flatten_values(teacher), weights, rate)
        self.optimizer.zero_grad()
        return losses.mean().item() if is_finite else float('nan')

    def get_notes(self, counts: Mapping[str, float]) -> list[str]:
        trained = ' and '.join(name.replace('_', ' ') for name in self.adapter.get_trainable_components())
        notes = [f'Took {counts["steps"]} steps on the {trained}.']
        if counts['non_finite_steps']:
            notes.append(f'Dropped {counts["non_finite_steps"]} steps whose loss was not finite.')
        return notes

    def get_extra_state(self) -> dict[str, Any]:
        moments = self.optimizer.state_dict()['state'] if self.student else {}
        return dict(student=self.student, optimizer=moments, step_count=self.step_count)

    def set_extra_state(self, state: dict[str, Any]) -> None:
        device = self.adapter.detector.device
        self.step_count = state['step_count']
        self.student = {
            component: {name: value.detach().to(device, copy=True).requires_grad_() for name, value in values.items()}
            for component, values in state['student'].items()
        }
        if self.student:
            components = self.adapter.get_trainable_components()
            groups = [
                dict(params=list(values.values()), lr=components[name].lr) for name, values in self.student.items()
            ]
            self.optimizer = OPTIMIZERS.build(dict(self.optimizer_config, params=groups, lr=groups[0]['lr']))
            moments = {int(index): value for index, value in state['optimizer'].items()}
            self.optimizer.load_state_dict({**self.optimizer.state_dict(), 'state': moments})


def _flatten_values(values: Mapping[str, Values]) -> list[Tensor]:
    return [value for named in values.values() for value in named.values()]
