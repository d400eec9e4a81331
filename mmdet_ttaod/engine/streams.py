"""Resolves a config into domains, and groups those into streams. All data is checked before a model is loaded."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from mmengine import Config

from ..datasets.class_prompts import resolve_class_prompts
from ..datasets.formats.image_locator import map_image_paths
from ..datasets.labelled_source import LabelledSource
from ..datasets.scored_dataset import ScoredDataset
from ..datasets.transforms import corruptions
from ..datasets.transforms.loading import CorruptImage
from ..datasets.vocabulary import Vocabulary, normalize_class_name
from ..models.stock_samples import convert_caption_prompts
from ..utils.errors import format_truncated_list, require, require_choice

PROTOCOLS = ('reset', 'continual', 'mixed')


@dataclass(eq=False)
class Domain:
    """One data set under one corruption, severity and seed.

    Attributes:
        directory: Its output directory, relative to the work directory.
        vocabulary: The classes that the detector predicts, which are matched to the data set's by name.
        transform: The corruption to apply on loading: none if the files are already corrupted.
    """

    name: str
    directory: str
    dataset: ScoredDataset
    vocabulary: Vocabulary
    corruption: str = corruptions.CLEAN
    severity: int = 0
    seed: int = 0
    transform: CorruptImage = CorruptImage(corruptions.CLEAN)  # noqa: RUF009
    is_matched_by_index: bool = False

    def use_detector_classes(self, class_names: Sequence[str]) -> None:
        """Predicts all classes of a closed-set detector. Those that the data set lacks are not scored."""
        metainfo = self.dataset.metainfo
        self.vocabulary = Vocabulary.from_names(class_names, allow_commas=True)
        # A model trained on this data set's config has its labels, even if the config lists their names out of order.
        self.is_matched_by_index = tuple(class_names) == metainfo.get('configured_classes') and (
            len(class_names) == len(metainfo['classes'])
        )
        require(
            (self.get_label_map() >= 0).any(),
            f'No class of the data ({format_truncated_list(metainfo["classes"])}) is a class of the detector '
            f'({format_truncated_list(class_names)}). Map them with --prompt NAME=CLASS.',
        )

    def get_label_map(self) -> np.ndarray:
        """For each class of `vocabulary`, its label in the data set, or -1."""
        names = self.dataset.metainfo['classes']
        if self.is_matched_by_index or names == self.vocabulary.names:
            return np.arange(len(names))
        labels = {normalize_class_name(name): label for label, name in enumerate(names)}
        return np.array([labels.get(normalize_class_name(name), -1) for name in self.vocabulary.names])

    def get_notes(self) -> list[str]:
        known_labels = set(self.get_label_map().tolist())
        unknown_names = [
            name for label, name in enumerate(self.dataset.metainfo['classes']) if label not in known_labels
        ]
        note = (
            f'The detector has no class {format_truncated_list(unknown_names, 8)}, so those boxes count as missed. '
            'Map a name with --prompt NAME=CLASS, or score fewer classes with --classes.'
        )
        return [note] if unknown_names else []


class StreamPlan(NamedTuple):
    name: str
    domains: list[Domain]
    shuffle: bool = False


def as_list(value: Any) -> list[Any]:
    """The distinct items of a config field that takes one value or several."""
    return list(dict.fromkeys(value)) if isinstance(value, list | tuple) else [value]


def get_dataset_settings(cfg: Config) -> dict[str, dict[str, Any]]:
    """The `data` settings of each data set by name. A single one is named ''. A suite lies below `data.path`."""
    if not cfg.get('suite'):
        return {'': cfg.data}
    root = Path(cfg.data.path)
    return {name: {**member, 'path': root / member['path']} for name, member in cfg.suite.items() if member}


def get_corrupted_directory(root: str | Path, corruption: str, severity: int) -> Path:
    return Path(root, corruption, str(severity))


def get_corruption_levels(cfg: Config) -> list[tuple[str, int]]:
    """Each (corruption, severity) of the config. Clean images come once, with severity 0."""
    severities = as_list(cfg.severity)
    for severity in severities:
        corruptions.check_severity(severity)
    pairs = product(corruptions.expand_corruptions(cfg.corruption), severities)
    return list(dict.fromkeys((name, 0 if name == corruptions.CLEAN else severity) for name, severity in pairs))


def plan_streams(cfg: Config) -> list[StreamPlan]:
    require_choice('protocol', cfg.protocol, PROTOCOLS)
    require(cfg.limit is None or cfg.limit >= 1, f'limit must be >= 1; got {cfg.limit}.')
    seeds, jpeg_quality = as_list(cfg.seed), cfg.get('corruption_jpeg_quality')
    require(
        all(isinstance(seed, int) and 0 <= seed < 2**32 for seed in seeds),
        f'Each seed must be an integer in [0, 2**32); got {cfg.seed}.',
    )
    corruptions.check_jpeg_quality(jpeg_quality)
    variants, plans = list(_load_variants(cfg)), []
    for seed in seeds:
        prefix, domains = f'seed-{seed}/' if len(seeds) > 1 else '', []
        for name, dataset, vocabulary, corruption, severity in variants:
            applied = corruptions.CLEAN if cfg.data.get('corrupted') else corruption
            transform = CorruptImage(applied, severity, seed, jpeg_quality)
            domains.append(Domain(name, prefix + name, dataset, vocabulary, corruption, severity, seed, transform))
        if cfg.protocol == 'reset':
            plans += [StreamPlan(domain.directory, [domain]) for domain in domains]
        else:
            require(
                len({domain.vocabulary for domain in domains}) == 1,
                f"protocol={cfg.protocol!r} needs the same classes in every domain. Use 'reset'.",
            )
            plans.append(StreamPlan(prefix + cfg.protocol, domains, shuffle=cfg.protocol == 'mixed'))
    return plans


def _load_variants(cfg: Config) -> Iterator[tuple[str, ScoredDataset, Vocabulary, str, int]]:
    """Each domain's name, data set, vocabulary, corruption and severity."""
    levels, has_severities = get_corruption_levels(cfg), len(as_list(cfg.severity)) > 1
    for dataset_name, settings in get_dataset_settings(cfg).items():
        load_dataset, vocabulary = _read_labels(cfg, settings)
        datasets: dict[Path | None, ScoredDataset] = {}
        for corruption, severity in levels:
            is_clean, directory = corruption == corruptions.CLEAN, None
            if cfg.data.get('corrupted') and not is_clean:
                directory = get_corrupted_directory(Path(cfg.data.corrupted, dataset_name), corruption, severity)
                if not has_severities and not any(path.is_dir() for path in directory.parent.glob('[1-5]')):
                    directory = directory.parent
            if directory not in datasets:
                datasets[directory] = load_dataset(directory)
            parts = (dataset_name, '' if is_clean and dataset_name else corruption, has_severities and severity)
            yield '-'.join(str(part) for part in parts if part), datasets[directory], vocabulary, corruption, severity


def _read_labels(cfg: Config, settings: dict[str, Any]) -> tuple[Any, Vocabulary]:
    """Returns a function from a directory of replacement images, or None, to the data set; and the vocabulary."""
    config = dict(cfg.test_dataloader.get('dataset') or {})
    if 'type' not in config:
        require(
            config.keys() <= {'pipeline'},
            f'test_dataloader.dataset needs a type, unless it only sets the pipeline of `data`; got {list(config)}.',
        )
        source = LabelledSource({**settings, 'checkpoint': cfg.load_from})
        convert = partial(ScoredDataset.from_labelled_set, pipeline=config.get('pipeline'))
        return lambda directory: convert(source.load(cfg.limit, directory)), source.vocabulary
    conflicts = [f'data.{key}' for key in ('classes', 'split') if settings.get(key)] + ['suite'] * bool(
        cfg.get('suite')
    )
    require(not conflicts, f'test_dataloader.dataset defines the data, so {" and ".join(conflicts)} must not be set.')
    dataset = ScoredDataset.from_config(config, cfg.limit)
    names = dataset.metainfo['classes']
    prompts = convert_caption_prompts(dataset.get_data_info(0).get('caption_prompt'), names)
    prompts = resolve_class_prompts(cfg.load_from, names, prompts | dict(settings.get('prompts') or {}))

    def load_dataset(directory: Path | None) -> ScoredDataset:
        directory = directory or settings.get('images')
        return dataset.map_image_paths(partial(map_image_paths, directory=Path(directory))) if directory else dataset

    return load_dataset, Vocabulary.from_names(names, prompts, allow_commas=True)
