"""Runs the continual-learning baselines of the editing benchmark on a sequence of tasks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from math import factorial
from pathlib import Path

import numpy as np
from mmengine import Config

from ..datasets.labelled import LabelledSet
from ..datasets.transforms.views import View
from ..datasets.vocabulary import Vocabulary
from ..engine.finetuning import train_layers
from ..models.detectors.open_vocabulary import OpenVocabularyDetector
from ..models.editing.continual import BASELINES, SDLoRA, SequentialFineTuning
from ..models.editing.finetuning import Weights, select_edited_layers
from ..models.editing.shots import ShotDataset, get_targets
from ..utils.errors import require, require_choice
from ..utils.randomness import seed_random_state
from .editing import iterate_views, prepare_generic_views, resolve_recipe, write_tuned_task


def draw_task_orders(names: Sequence[str], count: int, seed: int) -> list[tuple[str, ...]]:
    """`names` as given, then other random permutations: `count` in all, or as many as exist."""
    require(count >= 1, f'orders must be >= 1; got {count}.')
    random, orders = np.random.default_rng(seed), [tuple(names)]
    while len(orders) < min(count, factorial(len(names))):
        if (order := tuple(names[index] for index in random.permutation(len(names)))) not in orders:
            orders.append(order)
    return orders


class ContinualBaselines:
    """The baselines on one detector. They share the recipe, the layers and the generic images of editing."""

    def __init__(self, cfg: Config, detector: OpenVocabularyDetector) -> None:
        self.cfg, self.detector, self.recipe = cfg, detector, resolve_recipe(cfg)
        self.layers = select_edited_layers(detector, self.recipe.layers)
        self._generic_statistics: dict[str, Weights] = {}

    def build_learner(self, name: str, is_merged: bool) -> SequentialFineTuning:
        """Raises `InputError` if the settings of the baseline `name` are invalid."""
        learner_class, settings = BASELINES[name], self.cfg.continual.get(name.replace('-', '_'), {})
        choices = [item.name for item in fields(learner_class)[len(fields(SequentialFineTuning)) :]]
        for key in settings:
            require_choice(f'setting of {name}', key, choices)
        layers = [] if learner_class is SDLoRA and not is_merged else self.layers
        return learner_class(self.detector, layers, **settings)

    def learn_tasks(
        self,
        name: str,
        tasks: Mapping[str, tuple[LabelledSet, Vocabulary]],
        seed: int,
        directory: Path,
        merge_tasks: Callable[[list[Path]], Weights] | None = None,
    ) -> Weights:
        """Trains the baseline `name` on `tasks` in their order, and returns the final weights.

        Args:
            directory: Receives the logs and the task files.
            merge_tasks: Stacks editing on the baseline. The model after each task becomes a task file, and the
                merge of these files replaces the edited layers of the final model.
        """
        detector, learner, task_files = self.detector, self.build_learner(name, merge_tasks is not None), []
        if name not in self._generic_statistics:
            self._generic_statistics[name] = learner.compute_statistics(*prepare_generic_views(self.cfg, detector))
        learner.add_statistics(self._generic_statistics[name])
        for index, (task_name, (support, vocabulary)) in enumerate(tasks.items()):
            detector.set_classes(vocabulary.texts)
            with detector.use_weights(learner.weights):
                with seed_random_state(seed, task_name):
                    model = learner.build_model()
                dataset = ShotDataset(support, View(self.recipe.view), self.recipe.zoom, self.recipe.mosaic)
                train_layers(model, dataset, self.recipe, seed, directory / f'{task_name}_log')
            learner.finish_task(model)
            files = [image.file for image in support.images]
            if index + 1 < len(tasks):
                targets = [get_targets(image, support) for image in support.images]
                with detector.use_weights(learner.weights):
                    views = iterate_views(detector, files, 'statistics')
                    learner.add_statistics(learner.compute_statistics(views, len(files), targets))
            if merge_tasks:
                task_files.append(directory / f'{task_name}.safetensors')
                others = dict(learner.weights)
                edited = {f'{layer}.weight': others.pop(f'{layer}.weight') for layer in self.layers}
                with detector.use_weights(others):
                    write_tuned_task(detector, edited, files, vocabulary, task_files[-1])
        return learner.weights | (merge_tasks(task_files) if merge_tasks else {})
