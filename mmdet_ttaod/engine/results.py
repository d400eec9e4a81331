"""Combines the scores of all domains into `results.json`, and prints it."""

import pickle
from collections import defaultdict
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from mmengine import Config
from rich.console import Console

from ..datasets.transforms.corruptions import BENCHMARK
from ..evaluation.metrics import iterate_scored_samples
from ..evaluation.summary import RESULTS, SCORES, aggregate_domains, aggregate_seeds, group_notes
from ..evaluation.tables import build_domain_table, build_robustness_table
from ..models.detectors.base import BaseDetectorWrapper
from ..utils.storage import FORMAT_VERSION, read_json, write_atomically, write_json
from .config import read_detector_file
from .scored_stream import PREDICTIONS
from .streams import Domain

_RECORDED_MODULES = ('mmdet_ttaod', 'mmcv', 'mmdet', 'mmengine', 'torch', 'transformers', 'numpy')
_DUMPED_KEYS = ('img_id', 'domain', 'img_path', 'ori_shape', 'pred_instances')


def write_results_file(
    work_dir: Path, domains: Sequence[Domain], cfg: Config, settings: dict[str, Any], detector: BaseDetectorWrapper
) -> None:
    seed_scores = defaultdict(list)
    for domain in domains:
        seed_scores[domain.name].append(read_json(work_dir / domain.directory / SCORES))
    scores = {name: aggregate_seeds(runs) for name, runs in seed_scores.items()}
    versions = {name: import_module(name).__version__ for name in _RECORDED_MODULES}
    results = dict(
        format_version=FORMAT_VERSION,
        detector=detector.name,
        method=Path(cfg.method).stem,
        metric=cfg.metric,
        seed=cfg.seed,
        note=cfg.get('note'),
        **aggregate_domains(scores),
        domains=scores,
        published=_select_published_rows(cfg, detector, domains),
        settings=settings,
        hardware=dict(device=str(detector.device), precision=str(detector.dtype).removeprefix('torch.')),
        versions=versions | {'imagecorruptions-imaug': version('imagecorruptions-imaug')},
    )
    write_json(work_dir / RESULTS, results)


def _select_published_rows(
    cfg: Config, detector: BaseDetectorWrapper, domains: Sequence[Domain]
) -> dict[str, Any] | None:
    """The paper's rows, if the detector, its weights, the image counts and the protocol are the paper's.

    The rows in `published.other_weights` come from weights that we do not have. They suit any checkpoint, with a note.
    """
    paper = cfg.get('published')
    if not paper or cfg.protocol != 'reset':
        return None
    other_rows = paper.get('other_weights', {}).get(detector.name)
    official_names = {Path(value).name for value in read_detector_file(cfg).detector.values() if isinstance(value, str)}
    has_official_weights = not cfg.load_from or Path(cfg.load_from).name in official_names
    if not other_rows and not (detector.name in paper.detectors and has_official_weights):
        return None
    is_suite = isinstance(paper.images, dict)
    for domain in domains:
        expected_count = paper.images.get(domain.name) if is_suite else paper.images
        if len(domain.dataset) != expected_count or domain.severity not in (0, 5):
            return None
    if is_suite and {domain.name for domain in domains} != set(paper.images):
        return None
    columns = ['mean'] if is_suite else [*BENCHMARK, 'mean']
    rows = {
        method: dict(zip(columns, values, strict=True))
        for method, values in (other_rows or paper.rows).items()
        if method in ('frozen', 'ttaod', cfg.method)
    }
    return {paper.metric: rows} | (dict(note='other weights') if other_rows else {})


def dump_predictions(work_dir: Path, domains: Sequence[Domain], metric: Any) -> None:
    """Writes the predictions of all domains to the pickle of mmdet's `DumpDetResults`, which `--out` adds."""
    for domain in domains:
        dataset = domain.dataset
        images = {dataset.get_data_info(index)['img_id']: index for index in range(len(dataset))}
        labels = {category_id: label for label, category_id in enumerate(dataset.category_ids)}
        rows = [
            (images[entry['image_id']], *entry['bbox'], entry['score'], labels[entry['category_id']])
            for entry in read_json(work_dir / domain.directory / PREDICTIONS)
        ]
        for sample in iterate_scored_samples(dataset, np.array(rows, float).reshape(-1, 7)):
            metric.process(None, [{key: dict(sample, domain=domain.directory)[key] for key in _DUMPED_KEYS}])
    with write_atomically(metric.out_file_path) as scratch, scratch.open('wb') as file:
        pickle.dump(metric.results, file)


def is_prediction_dump(path: Path) -> bool:
    """Whether `dump_predictions` wrote the file, by the keys of its first sample. Nothing is unpickled."""
    with path.open('rb') as file:
        head = file.read(8192)
    return head.startswith(pickle.PROTO) and all(key.encode() in head for key in _DUMPED_KEYS)


def print_results(results: dict[str, Any], path: Path) -> None:
    console, runs = Console(highlight=False, soft_wrap=True, markup=False), {results['method']: results}
    for line in (*group_notes(results['domains']), *group_notes(results['domains'], 'scores')):
        console.print(line)
    metrics = dict.fromkeys([results['metric'], 'mAP', 'AP50'])
    tables = [build_domain_table(runs, metric) for metric in reversed(metrics)]
    for table in (*tables, build_robustness_table(runs, results['metric'])):
        if table.rows:
            table.show(console)
    for name, scores in results['domains'].items():
        if values := scores.get('metrics'):
            console.print(f'\n{name}:', *(f'{key}: {value}' for key, value in values.items()), sep='  ')
    if results['note']:
        console.print(f'\n{results["note"]}')
    console.print(f'\nDetector: {results["detector"]}. Results: {path}')
