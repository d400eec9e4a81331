"""The editing benchmark: AP on each task, AP on the old data, and the two ratios AGR and RR."""

import shutil
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

from mmengine import Config
from safetensors.torch import load_file

from ..datasets.labelled import LabelledSet
from ..datasets.labelled_source import load_labelled_data
from ..datasets.scored_dataset import ScoredDataset
from ..datasets.vocabulary import Vocabulary
from ..engine.config import override_config, resolve_frozen_config
from ..engine.loop import PROGRESS
from ..engine.scored_stream import ScoredStream
from ..engine.stream_runner import StreamRunner, copy_config
from ..engine.streams import Domain, as_list
from ..engine.work_dir import WorkDirectory
from ..evaluation.summary import RESULTS, compute_mean, compute_std
from ..evaluation.tables import Row, Table
from ..models.editing.continual import BASELINES
from ..models.editing.finetuning import Weights
from ..models.editing.solvers import Solver
from ..models.editing.total import TaskSet
from ..utils.errors import require, require_choice
from ..utils.storage import CHECKPOINT_KIND, FORMAT_VERSION, read_json, write_json, write_tensors
from .continual_baselines import ContinualBaselines, draw_task_orders
from .editing import compute_retained_statistics, learn_task, load_support_set, resolve_recipe, solve_merged_weights

OLD_DATA = 'old data'
_TASK_FIELDS = ('train', 'test', 'shot_files', 'unlabelled')
_RECORDED_FIELDS = ('tasks', 'old_data', 'retain', 'retain_classes', 'retention', 'max_retained', 'max_detections')


class EditingBenchmark:
    """Every task file and every score is stored as soon as it is computed, and reused on `resume`."""

    def __init__(self, cfg: Config) -> None:
        tasks = {name: task for name, task in cfg.tasks.items() if task}
        require(tasks, 'The config has no tasks. docs/editing.md shows how to write them.')
        for name in tasks:
            require(name == Path(name).name != OLD_DATA, f'The task name {name!r} is reserved or not a file name.')
        self.cfg = cfg = copy_config(cfg)
        self.solvers = {str(entry): _parse_solver(str(entry), cfg.retention) for entry in as_list(cfg.solvers)}
        self.baselines = {entry: _parse_baseline(entry, cfg.retention) for entry in as_list(cfg.baselines)}
        self.orders = {seed: draw_task_orders(list(tasks), cfg.orders, seed) for seed in as_list(cfg.seed)}
        test_settings = {name: self._resolve_data(task, task['test']) for name, task in tasks.items()}
        test_settings[OLD_DATA] = self._resolve_data(cfg.old_data, {}, Path())
        self.domains = {}
        for name, settings in test_settings.items():
            data, vocabulary = load_labelled_data(settings, limit=cfg.limit)
            self.domains[name] = Domain(name, name, ScoredDataset.from_labelled_set(data), vocabulary)
        self.support_sets = {
            (shots, seed): {name: self._load_support_set(task, shots, seed) for name, task in tasks.items()}
            for shots in as_list(cfg.benchmark_shots)
            for seed in as_list(cfg.seed)
        }
        recipe, model = resolve_recipe(cfg), resolve_frozen_config(cfg) | dict(batch_size=1)
        outputs = ('scores', 'tasks', PROGRESS)
        directory = WorkDirectory(Path(cfg.work_dir), cfg.resume, 'digests', RESULTS, ['scores/*'], outputs)
        cfg.custom_hooks, cfg.baseline = [], False
        hooks = ('InstanceMemoryHook', 'MeanTeacherStepHook', 'PictureHook')
        self.runner = StreamRunner(cfg, model, directory, as_list(cfg.seed)[0], excluded_hooks=hooks)
        self.directory, self.detector = directory.path, self.runner.model.detector
        self.runner.settings |= {key: cfg[key] for key in _RECORDED_FIELDS} | dict(
            detector=self.runner.settings.pop('model')['detector'],
            finetune=recipe,
            continual=cfg.continual,
            digests={name: domain.dataset.digest for name, domain in self.domains.items()},
        )
        self._get_retained_statistics = cache(partial(compute_retained_statistics, cfg, self.detector))
        self.continual = ContinualBaselines(cfg, self.detector)
        for name, solver in self.baselines.values():
            self.continual.build_learner(name, solver is not None)  # Invalid settings fail before anything is scored.

    def _resolve_data(self, task: dict[str, Any], split: dict[str, Any], root: Path | None = None) -> dict[str, Any]:
        """The `data` settings of a task's split, with paths below `root`, which defaults to `data.path`."""
        settings = {key: value for key, value in {**task, **split}.items() if key not in _TASK_FIELDS}
        root = Path(self.cfg.data.path or '') if root is None else root
        return settings | {key: root / settings[key] for key in ('path', 'images') if settings.get(key)}

    def _load_support_set(self, task: dict[str, Any], shots: int, seed: int) -> tuple[LabelledSet, Vocabulary]:
        """A task's own shot file where it has one, else a random sample."""
        shot_file = task.get('shot_files', {}).get(str(shots))
        cfg = override_config(self.cfg, dict(seed=seed))
        cfg.shots = None if shot_file else shots
        split = {**task['train'], **({'path': shot_file} if shot_file else {})}
        return load_support_set(cfg, self._resolve_data(task, split))

    def run(self) -> dict[str, Any]:
        with self.runner.open_session():
            base = {name: self._compute_score(f'base/{name}', name, dict) for name in self.domains}
            runs = [self._run_trial(shots, seed, base) for shots, seed in self.support_sets]
            results = dict(format_version=FORMAT_VERSION, detector=self.detector.name, base=base, runs=runs)
            write_json(self.directory / RESULTS, results)
            self.runner.remove_progress()
        return results

    def _run_trial(self, shots: int, seed: int, base: Mapping[str, float | None]) -> dict[str, Any]:
        """Learns every task from one support set, and scores each alone, all merged, and the baselines."""
        trial, support_sets = f'{shots}-shot-seed-{seed}', self.support_sets[shots, seed]
        files = {name: self.directory / 'tasks' / trial / f'{name}.safetensors' for name in support_sets}
        for name, file in files.items():
            if not file.exists():
                unlabelled = self.cfg.tasks[name].get('unlabelled')
                unlabelled = unlabelled and Path(self.cfg.data.path or '', unlabelled)
                cfg = override_config(self.cfg, dict(shots=shots, seed=seed, unlabelled=unlabelled))
                learn_task(cfg, self.detector, *support_sets[name], file)
        fine_tuned = {
            name: self._compute_score(
                f'{trial}/alone/{name}', name, partial(self._merge_tasks, [file], Solver('average'))
            )
            for name, file in files.items()
        }

        def score_model(prefix: str, get_weights: Callable[[], Weights]) -> dict[str, Any]:
            get_weights = cache(get_weights)
            scores = {name: self._compute_score(f'{prefix}/{name}', name, get_weights) for name in self.domains}
            return dict(
                scores=scores,
                AGR=_compute_percentage(
                    compute_mean(scores[name] for name in files), compute_mean(fine_tuned.values())
                ),
                RR=_compute_percentage(scores[OLD_DATA], base[OLD_DATA]),
            )

        merged = {
            label: score_model(
                f'{trial}/{label.replace(":", "-")}', partial(self._merge_tasks, list(files.values()), solver)
            )
            for label, solver in self.solvers.items()
        }
        baselines: dict[str, list[dict[str, Any]]] = {label: [] for label in self.baselines}
        for label, by_order in baselines.items():
            for index, order in enumerate(self.orders[seed]):
                prefix = f'{trial}/{label.replace(":", "-")}/order-{index}'
                directory = self.directory / PROGRESS / 'baselines' / prefix
                tasks = {name: support_sets[name] for name in order}
                scores = score_model(prefix, partial(self._train_baseline, label, tasks, seed, directory))
                by_order.append(dict(scores, order=list(order)))
                shutil.rmtree(directory, ignore_errors=True)
        return dict(shots=shots, seed=seed, fine_tuned=fine_tuned, merged=merged, baselines=baselines)

    def _train_baseline(
        self, label: str, tasks: Mapping[str, tuple[LabelledSet, Vocabulary]], seed: int, directory: Path
    ) -> Weights:
        """The baseline's final weights, which stay in `directory` so that a resumed run scores the same model."""
        path, (name, solver) = directory / 'weights.safetensors', self.baselines[label]
        if not path.exists():
            merge_tasks = partial(self._merge_tasks, solver=solver) if solver else None
            weights = self.continual.learn_tasks(name, tasks, seed, directory / 'tasks', merge_tasks)
            write_tensors(path, weights, CHECKPOINT_KIND)
        return {name: weight.to(self.detector.device, copy=True) for name, weight in load_file(path).items()}

    def _merge_tasks(self, paths: list[Path], solver: Solver) -> Weights:
        task_set = TaskSet(paths, solver.name)
        retained: Any = (
            self._get_retained_statistics(tuple(task_set.get_weight_names())) if solver.name == 'auto' else ({}, 0)
        )
        return solve_merged_weights(self.detector, task_set, solver, retained)

    def _compute_score(self, key: str, domain_name: str, get_weights: Callable[[], Weights]) -> float | None:
        """The mAP of the detector with these weights on a test set, stored under `key`."""
        path = self.directory / 'scores' / f'{key}.json'
        if not path.exists():
            stream = ScoredStream(key, [self.domains[domain_name]], max_detections=self.cfg.max_detections)
            with self.detector.use_weights(get_weights()):
                write_json(path, self.runner.test_loop.run_stream(stream)[domain_name])
        return read_json(path)['mAP']

    def build_tables(self, results: dict[str, Any]) -> list[Table]:
        """For each number of shots, the scores and their change from the base model.

        Values are means over the seeds. A baseline has the mean and the standard deviation over its task orders.
        """
        tasks, tables = [name for name in self.domains if name != OLD_DATA], []
        columns = [*tasks, 'Avg', OLD_DATA, 'RR', 'AGR']

        def average_seeds(models: Sequence[dict[str, Any]]) -> list[float | None]:
            scores = [model | model.get('scores', {}) for model in models]
            cells = [
                [*map(run.get, tasks), compute_mean(map(run.get, tasks)), *map(run.get, columns[-3:])] for run in scores
            ]
            return [compute_mean(column) for column in zip(*cells, strict=True)]

        base = Row('base', average_seeds([dict(scores=results['base'])]))
        for shots in as_list(self.cfg.benchmark_shots):
            runs = [run for run in results['runs'] if run['shots'] == shots]
            rows = [Row('fine-tuned, a model each', average_seeds([dict(scores=run['fine_tuned']) for run in runs]))]
            rows += [Row(label, average_seeds([run['merged'][label] for run in runs])) for label in self.solvers]
            for label in self.baselines:
                by_order = map(average_seeds, zip(*(run['baselines'][label] for run in runs), strict=True))
                by_column = list(zip(*by_order, strict=True))
                rows.append(Row(label, list(map(compute_mean, by_column)), list(map(compute_std, by_column))))
            title = f'{shots}-shot, COCO mAP, {results["detector"]}'
            changes = [Row(row.name, list(map(_subtract_scores, row.values[:-2], base.values))) for row in rows]
            tables.append(Table(title, columns, [base, *rows, *self._build_published_rows(tasks, shots)]))
            tables.append(Table(f'{shots}-shot, change from the base', columns[:-2], changes))
        return tables

    def _build_published_rows(self, tasks: Sequence[str], shots: int) -> list[Row]:
        paper = self.cfg.get('published')
        if not paper or set(tasks) != set(paper.tasks):
            return []
        rows = {'abme': paper.rows.get(str(shots)), **paper.get('baseline_rows', {}).get(str(shots), {})}
        return [
            Row(f'{name} (published, {paper.detector})', [None] * len(tasks) + list(values))
            for name, values in rows.items()
            if values
        ]


def _parse_baseline(text: str, retention: float) -> tuple[str, Solver | None]:
    """The baseline's name, and the solver that follows a `+`."""
    name, plus, solver = text.partition('+')
    require_choice('baseline', name, BASELINES)
    return name, _parse_solver(solver, retention) if plus else None


def _subtract_scores(value: float | None, reference: float | None) -> float | None:
    return None if value is None or reference is None else value - reference


def _parse_solver(text: str, retention: float) -> Solver:
    name, _, ridge = text.partition(':')
    require(
        name != 'ridge' or ridge.replace('.', '', 1).isdigit(),
        f'The ridge solver needs its lambda, as in ridge:10; got {text}.',
    )
    return Solver(name, float(ridge) if name == 'ridge' else None, retention)


def _compute_percentage(value: float | None, reference: float | None) -> float | None:
    return 100 * value / reference if value is not None and reference else None
