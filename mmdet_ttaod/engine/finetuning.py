"""Fine-tunes a task's layers on an MMEngine runner."""

from collections.abc import Mapping, Sequence
from functools import partial
from math import ceil
from pathlib import Path
from typing import Any
from uuid import uuid4

import torch
from mmengine import ConfigDict
from mmengine.hooks import Hook
from mmengine.optim import OptimWrapper
from torch.utils.data import DataLoader, Dataset, RandomSampler

from ..models.detectors.open_vocabulary import OpenVocabularyDetector
from ..models.editing.finetuning import FineTunedLayers, LossFunction, Weights
from ..models.editing.losses import LOSSES
from ..utils.errors import require, require_choice
from ..utils.progress import Progress
from ..utils.randomness import seed_random_state
from .quiet_runner import QuietRunner


class _StepProgressHook(Hook):
    def __init__(self, progress: Progress) -> None:
        self.progress = progress

    def after_train_iter(self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        runner.logger.info(f'step {runner.iter + 1}: loss {outputs["loss"]:.4f}')
        self.progress.update(runner.iter + 1)


def _compute_learning_rate(recipe: ConfigDict, weight_name: str, image_count: int) -> float:
    def get_value(by_substring: Mapping[str, float]) -> float:
        return next((value for substring, value in by_substring.items() if substring in weight_name), 1)

    return recipe.lr * get_value(recipe.lr_factors) * min(image_count / get_value(recipe.full_lr_images), 1)


def fine_tune(
    detector: OpenVocabularyDetector,
    layers: Sequence[str],
    dataset: Dataset,
    recipe: ConfigDict,
    seed: int,
    log_directory: Path,
    compute_loss: LossFunction | None = None,
    importance: Weights | None = None,
) -> Weights:
    """Train copies of some weights, and return them by parameter name. The detector is not modified.

    Args:
        detector: An editable detector wrapper whose classes are set.
        layers: The names of the linear layers whose weights are trained.
        dataset: A map-style data set of (view, targets). A view is a (3, H, W) uint8 RGB tensor.
        recipe: The config's `finetune` settings.
        seed: Seeds the sampling, the augmentation and dropout.
        log_directory: Receives MMEngine's log.
        compute_loss: Maps a batch's views and targets to a scalar, with the trained weights in use.
            By default the recipe's `loss`, whose targets are normalized `Detections`.
        importance: The weights of EWC's penalty, by parameter name.
    """
    model = FineTunedLayers(detector, layers, importance)
    train_layers(model, dataset, recipe, seed, log_directory, compute_loss)
    return {name: weight.detach() for name, weight in model.tuned_weights.items()}


def train_layers(
    model: FineTunedLayers,
    dataset: Dataset,
    recipe: ConfigDict,
    seed: int,
    log_directory: Path,
    compute_loss: LossFunction | None = None,
) -> None:
    """Train `model` in place. See `fine_tune` for the other arguments."""
    require_choice('finetune.loss', recipe.loss, tuple(LOSSES))
    model.compute_loss = compute_loss or partial(LOSSES[recipe.loss], model.detector)
    image_count = len(dataset)  # type: ignore[arg-type]
    step_count = recipe.steps or max(ceil(recipe.epochs * image_count / recipe.batch_size), recipe.min_steps)
    groups = [
        dict(params=parameters, lr=lr_factor * _compute_learning_rate(recipe, name, image_count))
        for name, parameters, lr_factor in model.get_parameter_groups()
    ]
    optimizer = torch.optim.AdamW(groups, weight_decay=recipe.weight_decay)
    warmup = dict(type='LinearLR', start_factor=1 / (recipe.warmup_steps + 1), end=recipe.warmup_steps + 1)
    schedules = [warmup if recipe.warmup_steps else None, recipe.schedule and dict(recipe.schedule, end=step_count)]
    sampler = RandomSampler(range(image_count), num_samples=step_count * recipe.batch_size)
    with Progress('fine-tuning', step_count) as progress, seed_random_state(seed, device=model.detector.device):
        runner = QuietRunner(
            model=model,
            work_dir=str(log_directory),
            train_dataloader=DataLoader(dataset, recipe.batch_size, sampler=sampler, collate_fn=list),
            train_cfg=dict(by_epoch=True, max_epochs=1),
            optim_wrapper=OptimWrapper(optimizer, clip_grad=dict(max_norm=recipe.max_grad_norm)),
            param_scheduler=[dict(schedule, by_epoch=False) for schedule in schedules if schedule] or None,
            default_hooks=dict(progress=_StepProgressHook(progress), param_scheduler=dict(type='ParamSchedulerHook')),
            default_scope=None,
            randomness=dict(seed=seed),
            experiment_name=f'finetune_{uuid4().hex[:6]}',
        )
        runner.train()
    require(
        2 * model.non_finite_step_count < step_count,
        f'The loss was not finite in {model.non_finite_step_count} of {step_count} steps. '
        f'Lower finetune.lr, which is {recipe.lr}.',
    )
