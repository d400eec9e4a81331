"""Several tasks as one: a list of task files, or a running total whose size does not grow."""

from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock

from ...utils.errors import require, require_choice
from ...utils.storage import TASK_KIND, TOTAL_KIND, PathLike
from .solvers import SOLVERS, Sums, compute_task_terms, sum_terms
from .statistics import pack_lower_triangle, to_gram_matrix
from .task_file import TaskMetadata, TensorFile, get_archive_path, write_edit_file


def _get_sums_solver(solver: str) -> str:
    return 'abme' if solver == 'ridge' else solver  # The two have the same sums and differ only in Γ².


class TaskSet:
    """The sums over task files and totals of one base model.

    No task may occur twice. A task file replaces its earlier versions in the totals.

    Args:
        paths: Task files and totals.
        solver: The solver that the sums are for. By default that of the first total, or `auto`.
    """

    def __init__(self, paths: Sequence[PathLike], solver: str | None) -> None:
        require(paths, 'Name at least one task file or total.')
        self.files = [TensorFile(path, TASK_KIND, TOTAL_KIND) for path in paths]
        self.base = self.files[0].base
        totals = [file for file in self.files if file.kind == TOTAL_KIND]
        self.solver = solver or (totals[0].description['solver'] if totals else 'auto')
        require_choice('solver', self.solver, SOLVERS)
        self.tasks: dict[str, TaskMetadata] = {}
        self._subtracted: list[TensorFile] = []
        for file in self.files:
            file.check_base_model(self.base, self.files[0].path)
            for task in file.tasks:
                require(task['id'] not in self.tasks, f'The task {task["name"]} ({file.path}) is there already.')
                self.tasks[task['id']] = task
        for total in totals:
            require(
                _get_sums_solver(total.description['solver']) == _get_sums_solver(self.solver),
                f'{total.path} keeps the sums of the {total.description["solver"]} solver. '
                f'For {self.solver}, start from the task files.',
            )
        ids_in_totals = {task['id'] for total in totals for task in total.tasks}
        for file in self.files:
            for task_id in file.description.get('replaces', ()):
                if task_id in ids_in_totals and task_id in self.tasks:
                    self.subtract_task(file, task_id)
        # A fixed order of addition makes the rounding independent of the order of `paths`.
        self.files.sort(key=lambda file: file.description.get('id', ''))

    def subtract_task(self, file: TensorFile, task_id: str) -> None:
        """Take out the task `task_id`, which is that of `file` or one of its earlier versions."""
        if task_id != file.description['id']:
            path = get_archive_path(file.path, task_id)
            require(
                path.is_file() and TensorFile(path, TASK_KIND).description['id'] == task_id,
                f'The total has an earlier version of {file.path}, and subtracting it needs {path}, which is missing '
                'or has changed. Restore that file, or add the task files to a new total.',
            )
            file = TensorFile(path, TASK_KIND)
        del self.tasks[task_id]
        self._subtracted.append(file)

    def get_weight_names(self) -> list[str]:
        """The names of the edited weights. Without tasks there are none, so no rounding error is left behind."""
        return sorted(set().union(*(file.get_weight_names() for file in self.files))) if self.tasks else []

    def compute_sums(self, weight_name: str) -> Sums:
        sums = sum_terms(
            _read_sums(file, weight_name)
            if file.kind == TOTAL_KIND
            else compute_task_terms(file, weight_name, self.solver)
            for file in self.files
        )
        for file in self._subtracted:
            for name, term in compute_task_terms(file, weight_name, self.solver).items():
                sums[name] -= term
        return sums


def _read_sums(total: TensorFile, weight_name: str) -> Sums:
    stored = {name: total.get(name, weight_name) for name in ('gram', 'target', 'balance', 'change')}
    return {
        name: to_gram_matrix(value) if name == 'gram' else value.clone()
        for name, value in stored.items()
        if value is not None
    }


def add(total: PathLike, tasks: Sequence[PathLike], solver: str | None = None) -> list[TaskMetadata]:
    """Add task files to a running total, which is created if it is missing. Returns the tasks in the total.

    A task that was learned again with `overwrite` replaces its earlier version.
    """
    with _lock_total(total):
        existing = [TensorFile(total, TOTAL_KIND).path] if Path(total).exists() else []
        return _write_total(total, TaskSet([*existing, *tasks], solver))


def remove(total: PathLike, tasks: Sequence[PathLike]) -> list[TaskMetadata]:
    """Subtract task files, or the earlier version of each that the total has. Returns the remaining tasks."""
    with _lock_total(total):
        task_set = TaskSet([TensorFile(total, TOTAL_KIND).path], None)
        for file in (TensorFile(path, TASK_KIND) for path in tasks):
            versions = [
                key for key in (file.description['id'], *file.description.get('replaces', ())) if key in task_set.tasks
            ]
            require(versions, f'The task {file.description["name"]} ({file.path}) is not in {total}.')
            task_set.subtract_task(file, versions[0])
        return _write_total(total, task_set)


def _lock_total(total: PathLike) -> FileLock:
    path = Path(total).resolve()
    return FileLock(path.with_name(f'.{path.name}.lock'))


def _write_total(path: PathLike, task_set: TaskSet) -> list[TaskMetadata]:
    tensors = {
        f'{name}/{weight_name}': pack_lower_triangle(value) if name == 'gram' else value
        for weight_name in task_set.get_weight_names()
        for name, value in task_set.compute_sums(weight_name).items()
    }
    tasks = list(task_set.tasks.values())
    write_edit_file(
        path, TOTAL_KIND, task_set.base, dict(solver=_get_sums_solver(task_set.solver), tasks=tasks), tensors
    )
    return tasks
