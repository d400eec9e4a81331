"""Labels images with a frozen teacher, and trains the edited layers on those labels."""

from collections.abc import Sequence
from functools import partial
from math import ceil
from pathlib import Path

import torch.nn.functional as F
from mmdet.registry import MODELS
from mmengine import Config, ConfigDict
from mmengine.dataset import pseudo_collate

from ..datasets.images import read_image
from ..datasets.labelled import ImageFile, LabelledSet
from ..datasets.sources import find_image_files
from ..datasets.transforms.views import View
from ..datasets.vocabulary import Vocabulary
from ..engine.config import resolve_adapter_config
from ..engine.finetuning import fine_tune
from ..models.adapter import Adapter
from ..models.components.rescoring import NeighborRescoring
from ..models.detectors.open_vocabulary import OpenVocabularyDetector
from ..models.editing.distillation import (
    DistillationDataset,
    SoftTargets,
    compute_distillation_loss,
    compute_soft_targets,
)
from ..models.editing.finetuning import Weights, select_edited_layers
from ..models.editing.shots import get_targets
from ..structures.detections import Queries
from ..structures.samples import pack_image
from ..utils.errors import require
from ..utils.progress import Progress
from ..utils.storage import PathLike

MAX_STATISTICS_IMAGES = 32
_UNLABELLED_IMAGES_PER_SHOT = 2  # Shots are repeated until they make up a third of the student's data.


def sample_image_files(sources: PathLike | Sequence[PathLike], max_images: int) -> list[Path]:
    """Up to `max_images` files, evenly spaced over the images of `sources`."""
    require(max_images >= 1, f'max_images must be >= 1; got {max_images}.')
    files = find_image_files(sources if isinstance(sources, list | tuple) else [sources])  # type: ignore[list-item]
    count = min(max_images, len(files))
    return [files[index * len(files) // count] for index in range(count)]


def distill_teacher(
    cfg: Config,
    recipe: ConfigDict,
    detector: OpenVocabularyDetector,
    vocabulary: Vocabulary,
    files: Sequence[Path],
    log_directory: Path,
    support: LabelledSet | None = None,
) -> tuple[Weights, int]:
    """Returns the student's weights, and the number of objects that the teacher found.

    Args:
        cfg: Gives the teacher's `method` and `model`, and the `seed`.
        recipe: The `finetune` settings, overridden by `distillation`.
        detector: Teacher and student start from the weights that it has in use.
        files: The unlabelled images.
        support: Labelled images that the student trains on too.
    """
    layers = select_edited_layers(detector, recipe.layers)
    teacher = MODELS.build(dict(resolve_adapter_config(cfg), detector=detector))
    teacher.reset_state(vocabulary, cfg.seed)
    targets = compute_soft_targets(_predict_teacher(teacher, files), recipe.threshold_ratio)
    object_count = sum(int((target.scores > 0.5).sum()) for target in targets)
    images = [ImageFile(file, upright=True) for file in files]
    if support:
        for image in support.images * ceil(len(files) / _UNLABELLED_IMAGES_PER_SHOT / len(support.images)):
            labelled = get_targets(image, support)
            images.append(image.file)
            targets.append(SoftTargets(labelled.boxes, F.one_hot(labelled.labels, len(vocabulary.names)).float()))
    dataset = DistillationDataset(images, targets, View([*recipe.augmentation, detector.resize]), recipe.zoom)
    epoch_steps = ceil(recipe.epochs * len(images) / recipe.batch_size)
    recipe = ConfigDict(recipe, steps=recipe.steps or min(max(epoch_steps, recipe.min_steps), recipe.max_steps))
    compute_loss = partial(compute_distillation_loss, detector)
    return fine_tune(detector, layers, dataset, recipe, cfg.seed, log_directory, compute_loss), object_count


def _predict_teacher(teacher: Adapter, files: Sequence[Path]) -> list[Queries]:
    """The teacher's queries on the CPU. Rescoring runs after the stream, so every image profits from all others."""
    outputs = []
    with Progress('labelling', len(files)) as progress:
        for file in files:
            samples = teacher.test_step(pseudo_collate([pack_image(read_image(file), teacher.test_view)]))
            teacher.adapt_step(samples)
            outputs.append(samples[0].get('unrescored_queries', samples[0].queries))
            progress.update(len(outputs))
    if rescoring := teacher.find_component(NeighborRescoring):
        outputs = [rescoring.rescore_queries(queries, image_index=index) for index, queries in enumerate(outputs)]
    return [Queries(*(tensor.cpu() for tensor in queries)) for queries in outputs]
