"""A stream of labelled domains. The labels meet the recorded predictions after its last batch, and never earlier."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import redirect_stdout
from functools import partial
from io import StringIO
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmdet.evaluation import CocoMetric
from mmengine import MMLogger
from mmengine.evaluator import Evaluator

from ..evaluation.coco_results import round_detections, to_box_table, write_results
from ..evaluation.metrics import DetectionMetric, compute_metric_values, iterate_scored_samples
from ..evaluation.scores import COCO_MAX_DETECTIONS, IMAGE, LABEL, SCORE
from ..evaluation.summary import METRICS, SCORES
from ..models.components.memory.enhancement import MemoryEnhancement
from ..utils.errors import InputError
from ..utils.storage import write_json
from .loading import collate_samples, load_samples
from .loop import BaseStream, Step
from .prediction_log import BoxKind, PredictionLog
from .streams import Domain

PREDICTIONS = 'predictions.json'


class ScoredStream(BaseStream):
    """The images of `domains` in order, or shuffled together.

    Args:
        output_directory: Gets each domain's predictions and scores. With None, `finish` only returns the scores.
        baseline: Whether frozen predictions are scored too.
        max_detections: How many detections of each image and class the COCO scores count.
        build_evaluator: Builds the user's own metrics, which are run on each domain.
    """

    def __init__(
        self,
        name: str,
        domains: Sequence[Domain],
        shuffle: bool = False,
        output_directory: Path | None = None,
        baseline: bool = False,
        max_detections: int | None = None,
        build_evaluator: Callable[[], Evaluator] | None = None,
    ) -> None:
        self.name, self.domains, self.output_directory = name, list(domains), output_directory
        self.baseline, self.build_evaluator = baseline, build_evaluator
        self.max_detections = max_detections or COCO_MAX_DETECTIONS
        self.seed, self.dataset = domains[0].seed, domains[0].dataset
        # (domain index, image index) for each position in the stream
        self.indices = np.array(
            [(index, image) for index, domain in enumerate(domains) for image in range(len(domain.dataset))]
        )
        if shuffle:
            self.indices = self.indices[np.random.default_rng(self.seed).permutation(len(self.indices))]
        self.image_count: int = len(self.indices)
        self.metrics: dict[str, Any] = {}

    @property
    def vocabulary(self) -> Any:  # type: ignore[override]
        return self.domains[0].vocabulary

    def get_image_order(self, domain_index: int) -> np.ndarray:
        """The image indices of one domain, in stream order."""
        return self.indices[self.indices[:, 0] == domain_index, 1]

    def open(self, progress_directory: Path, state: dict[str, Any] | None) -> None:
        state = state or dict(position=0, seconds={}, sizes=None, version_1_rows=0)
        self.position, self.seconds = state['position'], state['seconds']
        if self.adapter.communicator.rank == 0:
            self.log = PredictionLog(progress_directory, state['sizes'])
            if 'version_1_rows' not in state:
                state['version_1_rows'] = len(self.log.read_table(BoxKind.PREDICTION))
            self._version_1_rows = state['version_1_rows']  # how many predictions version 0.1 logged
        self._clock = time.monotonic()

    def state_dict(self) -> dict[str, Any]:
        sizes = self.log.flush()
        return dict(position=self.position, seconds=self.seconds, sizes=sizes, version_1_rows=self._version_1_rows)

    def _get_positions(self, start: int) -> range:
        """This rank's part of the step that begins at `start`. The ranks take consecutive batches."""
        batch_size = self.adapter.batch_size
        return range(self.image_count)[start + self.adapter.communicator.rank * batch_size :][:batch_size]

    def __iter__(self) -> Iterator[dict[str, list[Any]]]:
        starts = range(self.position, self.image_count, self.adapter.batch_size * self.adapter.communicator.count)
        batches = [self._get_positions(start) for start in starts]
        indices = [self.indices[position].tolist() for batch in batches for position in batch]
        load_sample = partial(_load_sample, self.domains, self.adapter.test_view)
        samples = load_samples(load_sample, indices, self.adapter, min(self.num_workers, len(indices)))
        for batch in batches:
            loaded = list(islice(samples, len(batch)))
            for error in (sample for sample in loaded if isinstance(sample, InputError)):
                raise error  # Leaving the image out would make the scores wrong.
            yield collate_samples(loaded)

    def record_predictions(self, step: Step) -> None:
        self._tables = [
            (kind, to_box_table(position, instances.bboxes, instances.scores, instances.labels))
            for kind, outputs in ((BoxKind.PREDICTION, step.outputs), (BoxKind.FROZEN, step.frozen_outputs))
            for position, sample in zip(self._get_positions(self.position), outputs, strict=False)
            for instances in [sample.pred_instances]
        ]

    def record_adaptation(self, step: Step) -> None:
        communicator = self.adapter.communicator
        for position, sample in zip(self._get_positions(self.position), step.outputs, strict=True):
            if labels := sample.get('pseudo_labels'):
                boxes = labels.to_pixels(*sample.input_extent.tolist()).boxes
                self._tables.append((BoxKind.PSEUDO_LABEL, to_box_table(position, boxes, labels.scores, labels.labels)))
        for kind, table in communicator.concatenate(self._tables):
            if communicator.rank == 0:
                self.log.append(kind, table)
        done = self.indices[self.position :][: self.adapter.batch_size * communicator.count]
        seconds, self._clock = time.monotonic() - self._clock, time.monotonic()
        for domain_index, _ in done:
            name = self.domains[domain_index].name
            self.seconds[name] = self.seconds.get(name, 0) + seconds / len(done)
        self.position += len(done)

    def finish(self) -> dict[str, Any]:
        """The scores of each domain, by its directory."""
        tables = {kind: self.log.read_table(kind) for kind in BoxKind}
        if enhancement := self.adapter.find_component(MemoryEnhancement):
            # Version 0.1 logged an enhanced score s above 0.5 as 1 - 0.25 / s. All rows must be ranked on one scale.
            scores = torch.from_numpy(tables[BoxKind.PREDICTION])[: self._version_1_rows, SCORE]
            scores.copy_(enhancement.compress_scores(torch.where(scores > 0.5, 0.25 / (1 - scores), scores)))
        return {domain.directory: self._score_domain(index, tables) for index, domain in enumerate(self.domains)}

    def _score_domain(self, domain_index: int, tables: dict[BoxKind, np.ndarray]) -> dict[str, Any]:
        domain = self.domains[domain_index]
        dataset, order = domain.dataset, self.get_image_order(domain_index)

        def select_rows(kind: BoxKind) -> np.ndarray:
            """The domain's rows, with the data set's own image and class indices."""
            domains, images = self.indices[tables[kind][:, IMAGE].astype(int)].T
            rows = round_detections(tables[kind][domains == domain_index])
            rows[:, IMAGE] = images[domains == domain_index]
            rows[:, LABEL] = domain.get_label_map()[rows[:, LABEL].astype(int)]
            return rows[rows[:, LABEL] >= 0]

        predictions, pseudo_labels = select_rows(BoxKind.PREDICTION), select_rows(BoxKind.PSEUDO_LABEL)
        if self.output_directory:
            image_ids = [dataset.get_data_info(index)['img_id'] for index in range(len(dataset))]
            path = self.output_directory / domain.directory / PREDICTIONS
            write_results(path, predictions, image_ids, dataset.category_ids)
        scores = self._compute_scores(domain, predictions, order, pseudo_labels=pseudo_labels)
        scores.update(
            seconds=self.seconds[domain.name],
            corruption=domain.corruption,
            severity=domain.severity,
            seed=domain.seed,
            folder=domain.directory,
            digest=dataset.digest,
            pseudo_labels=len(pseudo_labels),
            adaptation=self.adapter.get_summary(),
        )
        scores['notes'] += domain.get_notes()
        if self.baseline:
            scores['frozen'] = self._compute_scores(domain, select_rows(BoxKind.FROZEN), order)
        if self.output_directory:
            write_json(self.output_directory / domain.directory / SCORES, scores)
        values = {name: scores[name] for name in METRICS} | scores.get('metrics', {})
        for name, value in values.items():
            if isinstance(value, int | float):
                self.metrics[f'{domain.directory}/{name}'] = value
        return scores

    def _compute_scores(self, domain: Domain, predictions: np.ndarray, order: Any, **options: Any) -> dict[str, Any]:
        dataset, metric = domain.dataset, DetectionMetric(self.max_detections)
        metric.dataset_meta = dataset.metainfo
        metric.process(None, list(iterate_scored_samples(dataset, predictions, torch.float64)))
        scores = metric.compute_scores(metric.results, order, **options)
        if self.build_evaluator:
            with redirect_stdout(StringIO()) as output:  # pycocotools prints its tables.
                scores['metrics'] = _run_evaluator(self.build_evaluator(), dataset, predictions)
            MMLogger.get_current_instance().info(output.getvalue())
        return scores


def _load_sample(domains: Sequence[Domain], view: Any, indices: Sequence[int]) -> dict[str, Any]:
    domain = domains[indices[0]]
    packed = domain.dataset.load_sample(indices[1], domain.transform, view)
    packed['data_samples'].set_metainfo(dict(domain=domain.directory, sample_idx=indices[1]))
    return packed


def _run_evaluator(evaluator: Evaluator, dataset: Any, predictions: np.ndarray) -> dict[str, Any]:
    evaluator.dataset_meta, image_ids = dataset.metainfo, []
    for sample in iterate_scored_samples(dataset, predictions):
        evaluator.process([sample])
        image_ids.append(sample['img_id'])
    for metric in evaluator.metrics:
        if isinstance(metric, CocoMetric) and metric._coco_api:
            # Otherwise it assumes all images of its annotation file, and that file's order of the classes.
            metric.img_ids, metric.cat_ids = image_ids, dataset.category_ids
    return {name: value for metric in evaluator.metrics for name, value in compute_metric_values(metric).items()}
