"""Learns a task from unlabelled images, by self-distillation from a frozen teacher."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mmengine import Config

from ..datasets.class_prompts import resolve_class_prompts
from ..datasets.vocabulary import Vocabulary
from ..engine.config import override_config
from ..models.editing.task_file import TaskMetadata
from ..utils.config import merge_configs
from ..utils.errors import require
from ..utils.storage import PathLike
from .editing import FIT_CONFIG, build_editable_detector, check_task_output, resolve_recipe, write_tuned_task
from .self_distillation import MAX_STATISTICS_IMAGES, distill_teacher, sample_image_files


def fit(
    sources: PathLike | Sequence[PathLike],
    out: PathLike,
    classes: Sequence[str] | None = None,
    *,
    prompts: Mapping[str, str] | None = None,
    checkpoint: PathLike | None = None,
    config: str | Config = FIT_CONFIG,
    **fields: Any,
) -> TaskMetadata:
    """Writes a task file, as `editing.learn` does, and returns its metadata.

    Args:
        sources: Directories, globs, image files or list files.
        out: The task file.
        classes: The class names. None takes the config's.
        prompts: The text for a class name, where it is not the name itself.
        checkpoint: The base weights. By default the detector's own.
        fields: Config fields, such as `detector`, `seed` or `overwrite`.
    """
    cfg = override_config(config, fields | {'data.classes': classes, 'data.prompts': prompts, 'load_from': checkpoint})
    require('distillation' in cfg, f'{cfg.filename} has no distillation settings. Inherit abme/fit.py.')
    out, recipe = Path(out), merge_configs(resolve_recipe(cfg), cfg.distillation, cfg.finetune)
    check_task_output(out, cfg.overwrite)
    files, names = sample_image_files(sources, cfg.max_images), cfg.data.classes or ()
    vocabulary = Vocabulary.from_names(names, resolve_class_prompts(cfg.load_from, names, cfg.data.prompts))
    detector = build_editable_detector(cfg)
    weights, object_count = distill_teacher(cfg, recipe, detector, vocabulary, files, out.parent / f'{out.stem}_log')
    images = sample_image_files(files, MAX_STATISTICS_IMAGES)
    return write_tuned_task(
        detector, weights, images, vocabulary, out, cfg.load_from, seed=cfg.seed, objects=object_count
    )
