"""Learns tasks from a few labels, and merges them into one checkpoint."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from mmdet.evaluation.functional import coco_classes
from mmdet.registry import MODELS
from mmengine import Config, ConfigDict
from torch import Tensor

from ..datasets.images import read_image
from ..datasets.labelled import ImageFile, LabelledSet
from ..datasets.labelled_source import load_labelled_data
from ..datasets.photos import load_bundled_photos_within
from ..datasets.sources import find_image_files
from ..datasets.transforms.views import View
from ..datasets.vocabulary import Vocabulary
from ..engine.config import (
    check_stored_detector_name,
    merge_configs,
    override_config,
    read_detector_file,
    resolve_detector_config,
)
from ..engine.finetuning import fine_tune
from ..models.detectors import SupportsEditing
from ..models.detectors.open_vocabulary import OpenVocabularyDetector
from ..models.editing.finetuning import (
    Weights,
    compute_fisher_information,
    select_changed_weights,
    select_edited_layers,
)
from ..models.editing.shots import ShotDataset, sample_shots
from ..models.editing.solvers import Solver
from ..models.editing.statistics import gather_statistics, to_gram_matrix
from ..models.editing.task_file import BaseModelIdentity, TaskMetadata, list_tasks, write_task
from ..models.editing.total import TaskSet, add, remove
from ..utils.config import read_config
from ..utils.errors import require
from ..utils.merged_checkpoint import read_merged_metadata, write_merged_checkpoint
from ..utils.progress import Progress
from ..utils.randomness import seed_random_state
from ..utils.storage import TASK_KIND, PathLike, check_overwritable, read_kind
from .self_distillation import MAX_STATISTICS_IMAGES, distill_teacher, sample_image_files
from .shrinkage import compute_change_scale, measure_evidence

__all__ = ['add', 'learn', 'list_tasks', 'merge', 'remove']
DEFAULT_CONFIG, FIT_CONFIG = 'abme/own_data.py', 'abme/fit.py'
# Bounds the time that the bundled photos add to a merge: all five for OWL-ViT, and three at Grounding DINO's size.
_MAX_BUNDLED_PIXELS = 3_000_000
ImageInput = ImageFile | Path | np.ndarray
RetainedStatistics = tuple[Mapping[str, Tensor], int]  # key statistics by weight name, and their image count


def learn(
    data: PathLike | None,
    out: PathLike,
    shots: int | None = None,
    *,
    classes: Sequence[str] | None = None,
    prompts: Mapping[str, str] | None = None,
    split: str | None = None,
    checkpoint: PathLike | None = None,
    config: str | Config = DEFAULT_CONFIG,
    **fields: Any,
) -> TaskMetadata:
    """Fine-tune on a few labelled images, write a task file, and return its metadata.

    Args:
        data: Labelled data in any supported format. None takes the config's.
        out: The task file.
        shots: The number of images for each class. None takes every image.
        classes: The classes to learn. By default all of the data's.
        prompts: The text for a class name, where it is not the name itself.
        split: The split to sample from. By default the training split.
        checkpoint: The base weights. By default the detector's own.
        config: An editing config or its path.
        fields: Config fields, such as `detector`, `seed`, `unlabelled` or `overwrite`.
    """
    data_fields = {'data.path': data, 'data.classes': classes, 'data.prompts': prompts, 'data.split': split}
    cfg = override_config(config, dict(fields, shots=shots, load_from=checkpoint) | data_fields)
    check_task_output(Path(out), cfg.overwrite)
    check_editable(cfg)
    support, vocabulary = load_support_set(cfg, dict(cfg.data, checkpoint=cfg.load_from))
    return learn_task(cfg, build_editable_detector(cfg), support, vocabulary, Path(out))


def check_task_output(out: Path, overwrite: bool) -> None:
    """Raise `InputError` if `out` exists, unless it is a task file and `overwrite` is set."""
    check_overwritable(out, lambda path: read_kind(path) == TASK_KIND)
    _prepare_output(out, overwrite)


def _prepare_output(out: Path, overwrite: bool) -> None:
    require(overwrite or not out.exists(), f'{out} exists. Choose another --out, or pass --overwrite.')
    out.parent.mkdir(parents=True, exist_ok=True)


def check_editable(cfg: Config) -> None:
    """Raise `InputError` unless the config's detector implements `SupportsEditing`. No weights are loaded."""
    require(cfg.precision != 'int8', 'Editing needs precision auto, fp32 or bf16; got int8, which only predicts.')
    config = resolve_detector_config(cfg)
    wrapper = MODELS.get(config.type) if isinstance(config.type, str) else config.type
    require(
        not isinstance(wrapper, type) or issubclass(wrapper, SupportsEditing),
        f'The detector {config.get("name")} cannot be edited: its wrapper {config.type} does not implement '
        'SupportsEditing. Choose a Grounding DINO, GLIP or OWL-ViT with --detector.',
    )


def build_editable_detector(cfg: Config) -> OpenVocabularyDetector:
    check_editable(cfg)
    return MODELS.build(resolve_detector_config(cfg))


def load_support_set(cfg: Config, data: dict[str, Any]) -> tuple[LabelledSet, Vocabulary]:
    """Sample `cfg.shots` shots from the data settings `data`: from its training split, unless it names another."""
    labelled, vocabulary = load_labelled_data(data, purpose='shots')
    return sample_shots(labelled, cfg.shots, cfg.seed), vocabulary


def resolve_recipe(cfg: Config) -> ConfigDict:
    """The fine-tuning settings: the defaults, overridden by the detector's and then by the config's."""
    check_editable(cfg)
    return merge_configs(cfg.finetune_defaults, read_detector_file(cfg).get('finetune', {}), cfg.finetune)


def learn_task(
    cfg: Config, detector: OpenVocabularyDetector, support: LabelledSet, vocabulary: Vocabulary, out: Path
) -> TaskMetadata:
    """Fine-tune `detector` on `support`, or take the weights of `cfg.finetuned`, and write the task file `out`."""
    recipe, log_directory = resolve_recipe(cfg), out.parent / f'{out.stem}_log'
    layers = select_edited_layers(detector, recipe.layers)
    dataset = ShotDataset(support, View(recipe.view), recipe.zoom, recipe.mosaic)
    images: list[ImageInput] = [image.file for image in support.images]
    metadata = dict(shots=cfg.shots, seed=cfg.seed, files=[image.file.path.name for image in support.images])
    fit_cfg = Config(merge_configs(read_config(FIT_CONFIG), cfg)) if cfg.unlabelled else cfg
    unlabelled = sample_image_files(cfg.unlabelled, fit_cfg.max_images) if cfg.unlabelled else []
    if cfg.finetuned:
        require(not unlabelled, '--finetuned trains nothing, so it cannot be combined with --unlabelled.')
        finetuned = MODELS.build(merge_configs(resolve_detector_config(cfg), dict(checkpoint=str(cfg.finetuned))))
        weights = select_changed_weights(detector, finetuned.net.state_dict(), layers, cfg.other_layers, cfg.finetuned)
    else:
        weights, evidence = _learn_shots(cfg, recipe, detector, layers, dataset, vocabulary, log_directory)
        metadata |= evidence
    if unlabelled:
        student_recipe = merge_configs(recipe, fit_cfg.distillation)
        with detector.use_weights(weights):
            weights, metadata['objects'] = distill_teacher(
                fit_cfg, student_recipe, detector, vocabulary, unlabelled, log_directory, support
            )
        images += sample_image_files(unlabelled, MAX_STATISTICS_IMAGES)
    # The merge keeps a change only on the keys that it is given, and those of a few images span too little.
    with seed_random_state(cfg.seed, 'statistics'):
        extra_count = 0 if cfg.finetuned else recipe.min_statistics_views - len(images)
        extra_views = [dataset[index % len(dataset)][0] for index in range(extra_count)]
    return write_tuned_task(detector, weights, images, vocabulary, out, cfg.load_from, layers, extra_views, **metadata)


def _learn_shots(
    cfg: Config,
    recipe: ConfigDict,
    detector: OpenVocabularyDetector,
    layers: Sequence[str],
    dataset: ShotDataset,
    vocabulary: Vocabulary,
    log_directory: Path,
) -> tuple[Weights, dict[str, float | None]]:
    """The fine-tuned weights after shrinkage, and the metadata of that shrinkage."""
    support, importance = dataset.data, None
    require(recipe.shrinkage >= 0, f'finetune.shrinkage must be >= 0; got {recipe.shrinkage}.')
    if recipe.ewc:
        require(cfg.retain, f'finetune.ewc={recipe.ewc} needs generic images. Pass them with --retain.')
        fisher = compute_fisher_information(detector, layers, prepare_generic_views(cfg, detector)[0])
        importance = {name: recipe.ewc * value for name, value in fisher.items()}
    detector.set_classes(vocabulary.texts)
    weights = fine_tune(detector, layers, dataset, recipe, cfg.seed, log_directory, importance=importance)
    if not recipe.shrinkage:
        return weights, {}
    views = iterate_views(detector, [image.file for image in support.images], 'base model')
    evidence = measure_evidence(detector, support, views)
    scale = compute_change_scale(evidence, recipe.shrinkage)
    weights = {name: detector.net.get_parameter(name).lerp(weight, scale) for name, weight in weights.items()}
    return weights, dict(base_mAP=100 * evidence.base_map, diversity=evidence.diversity, change_scale=scale)


def write_tuned_task(
    detector: OpenVocabularyDetector,
    weights: Weights,
    images: Sequence[ImageInput],
    vocabulary: Vocabulary,
    out: Path,
    checkpoint: PathLike | None = None,
    layers: Sequence[str] | None = None,
    extra_views: Sequence[Tensor] = (),
    **metadata: Any,
) -> TaskMetadata:
    """Gather the key statistics of a tuned model, write its task file, and return the task's metadata.

    Args:
        detector: The base model.
        weights: The tuned weights, by parameter name.
        images: The task's images: files or (H, W, 3) uint8 RGB arrays.
        vocabulary: The task's classes.
        out: The task file.
        checkpoint: Where the base weights were loaded from, if they are not the detector's default.
        layers: The layers that are merged by their statistics. By default all FFN output projections.
            Other tuned weights are averaged.
        extra_views: Augmented (3, H, W) views of `images`, whose keys join the statistics.
        metadata: More JSON values for the task's metadata.
    """
    layers = [layer for layer in layers or detector.get_ffn_outputs() if f'{layer}.weight' in weights]
    detector.set_classes(vocabulary.texts)
    with detector.use_weights(weights):
        views = chain(iterate_views(detector, images, 'statistics'), extra_views)
        keys = gather_statistics(detector, views, len(images), layers, len(images) + len(extra_views))
    changes = {name: weight - detector.net.get_parameter(name) for name, weight in weights.items()}
    if checkpoint and Path(checkpoint).exists():
        checkpoint = Path(checkpoint).resolve()
    base = BaseModelIdentity(detector.name, detector.fingerprint, str(checkpoint) if checkpoint else None)
    classes = dict(zip(vocabulary.names, vocabulary.texts, strict=True))
    return write_task(out, base, changes, keys, name=out.stem, images=len(images), classes=classes, **metadata)


def merge(
    tasks: Sequence[PathLike],
    out: PathLike,
    solver: str | None = None,
    *,
    checkpoint: PathLike | None = None,
    config: str | Config = DEFAULT_CONFIG,
    **fields: Any,
) -> list[TaskMetadata]:
    """Merge tasks into one checkpoint, and return their metadata.

    Args:
        tasks: Task files or totals.
        out: A `.safetensors` checkpoint, or a `.pth` one that stock mmdet loads.
        solver: `auto`, `abme`, `ridge` or `average`. By default `auto`, or the solver of a total.
        checkpoint: The base weights, if they are no longer where the tasks recorded them.
        config: An editing config or its path.
        fields: Config fields, such as `retain`, `ridge` or `overwrite`.
    """
    cfg, out = override_config(config, dict(fields, solver=solver, load_from=checkpoint)), Path(out)
    require(out.suffix in ('.safetensors', '.pth'), f'--out must end in .safetensors or .pth; got {out}.')
    check_overwritable(out, lambda path: read_merged_metadata(path) is not None)
    _prepare_output(out, cfg.overwrite)
    task_set = TaskSet(tasks, cfg.solver)
    merge_solver = Solver(task_set.solver, cfg.ridge, cfg.retention)
    require(
        not cfg.retain or task_set.solver == 'auto', f'--retain needs the auto solver; got solver={task_set.solver}.'
    )
    cfg.detector = cfg.detector or check_stored_detector_name(task_set.base.detector, task_set.files[0].path)
    cfg.load_from = cfg.load_from or task_set.base.checkpoint
    require(
        not cfg.load_from or Path(cfg.load_from).resolve() != out.resolve(),
        f'{out} is the base model of these tasks, and merging them again needs it. Choose another --out.',
    )
    detector = build_editable_detector(cfg)
    task_set.files[0].check_base_model(BaseModelIdentity(detector.name, detector.fingerprint, None), 'the loaded one')
    retained = (
        compute_retained_statistics(cfg, detector, task_set.get_weight_names())
        if task_set.solver == 'auto'
        else ({}, 0)
    )
    state_dict = detector.net.state_dict() | solve_merged_weights(detector, task_set, merge_solver, retained)
    base_tasks = (read_merged_metadata(cfg.load_from) or {}).get('tasks', [])
    write_merged_checkpoint(
        out,
        {name: value.cpu() for name, value in state_dict.items()},
        [*base_tasks, *task_set.tasks.values()],
        detector=detector.name,
        base=detector.fingerprint,
        solver=task_set.solver,
    )
    return list(task_set.tasks.values())


def compute_retained_statistics(
    cfg: Config, detector: OpenVocabularyDetector, weight_names: Sequence[str]
) -> RetainedStatistics:
    """The base model's key statistics on the generic images."""
    layers = [layer for layer in detector.get_ffn_outputs() if f'{layer}.weight' in weight_names]
    if not layers or not cfg.retention:
        return {}, 0
    views, image_count = prepare_generic_views(cfg, detector)
    return gather_statistics(detector, views, image_count, layers), image_count


def solve_merged_weights(
    detector: OpenVocabularyDetector, task_set: TaskSet, solver: Solver, retained: RetainedStatistics
) -> Weights:
    """Solve one layer at a time, so that memory does not grow with the number of tasks."""
    (keys, image_count), weights = retained, {}
    with Progress('solving', len(task_set.get_weight_names())) as progress:
        for name in task_set.get_weight_names():
            base_weight = detector.net.get_parameter(name)
            retained_gram = to_gram_matrix(keys[name]) / image_count if name in keys else None
            change = solver.solve(task_set.compute_sums(name), len(task_set.tasks), retained_gram)
            weights[name] = (base_weight.cpu().double() + change).to(base_weight)
            progress.update(len(weights))
    return weights


def prepare_generic_views(cfg: Config, detector: OpenVocabularyDetector) -> tuple[Iterator[Tensor], int]:
    """Set the detector's classes to `cfg.retain_classes`, and return the generic views and their count."""
    detector.set_classes(Vocabulary.from_names(cfg.retain_classes or coco_classes()).texts)
    images: Sequence[ImageInput]
    if cfg.retain:
        files = find_image_files(cfg.retain if isinstance(cfg.retain, list | tuple) else [cfg.retain])
        images = files[:: max(len(files) // cfg.max_retained, 1)][: cfg.max_retained]
    else:
        images = load_bundled_photos_within(_MAX_BUNDLED_PIXELS, View([detector.resize]))
    return iterate_views(detector, images, 'generic images'), len(images)


def iterate_views(detector: OpenVocabularyDetector, images: Sequence[ImageInput], label: str) -> Iterator[Tensor]:
    view = View([detector.resize])
    with Progress(label, len(images)) as progress:
        for count, image in enumerate(images, 1):
            if not isinstance(image, np.ndarray):
                image = read_image(image) if isinstance(image, Path) else read_image(*image)
            yield view(image)
            progress.update(count)
