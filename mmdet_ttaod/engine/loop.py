"""The loop of every run: predict a batch, record the predictions, and only then let the hooks adapt."""

import shutil
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from math import ceil
from pathlib import Path
from typing import Any

from mmdet.registry import LOOPS
from mmengine.evaluator import Evaluator
from mmengine.runner import BaseLoop

from ..datasets.vocabulary import Vocabulary
from ..models.adapter import Adapter
from ..structures.samples import AdaptationSample
from ..utils.signals import InterruptHandler
from .loading import get_default_worker_count

PROGRESS = 'progress'  # the directory of unfinished streams, within the work directory
SNAPSHOT = 'snapshot.safetensors'
_STAGES = ('update_state', 'optimize')


@dataclass
class Step:
    """One batch as it passes through the loop. Hooks find it at `runner.test_loop.step`."""

    data_batch: dict[str, list[Any]]
    outputs: list[AdaptationSample] = field(default_factory=list)
    frozen_outputs: list[AdaptationSample] = field(default_factory=list)  # with `baseline`
    counts: dict[str, float] = field(default_factory=dict)  # what `adapt_step` returned
    seconds: float = 0.0  # of prediction and adaptation
    frozen_seconds: float = 0.0


class BaseStream(ABC):
    """Images that one adapter sees in order, without a reset, and the files that record its predictions.

    While it runs, it is the loop's data loader: iterating it gives batches without ground truth.

    Attributes:
        image_count: None if the length is unknown.
        position: How many images are done, on all ranks.
        metrics: The scalar results, which hooks receive after `finish`.
        is_endless: Whether an interrupt is the stream's regular end.
        explore: The argument of `Adapter.test_step`.
    """

    name: str
    vocabulary: Vocabulary
    seed: int
    image_count: int | None
    position = 0
    dataset: Any = None
    metrics: Mapping[str, float] = {}
    is_endless = False
    explore = True
    adapter: Adapter
    num_workers: int

    def __len__(self) -> int:
        return ceil((self.image_count or 0) / self.adapter.batch_size / self.adapter.communicator.count)

    @abstractmethod
    def open(self, progress_directory: Path, state: dict[str, Any] | None) -> None:
        """Opens the output files. With the `state_dict` of an interrupted run, cuts off what was written after it."""

    @abstractmethod
    def __iter__(self) -> Iterator[dict[str, list[Any]]]:
        """The batches from `position` on."""

    @abstractmethod
    def record_predictions(self, step: Step) -> None: ...

    @abstractmethod
    def record_adaptation(self, step: Step) -> None:
        """Completes a batch after the hooks, and advances `position`."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """Flushes the output files, and returns the JSON values from which `open` continues."""

    @abstractmethod
    def finish(self) -> dict[str, Any]:
        """Writes and returns the results of the complete stream."""

    def after_snapshot(self, is_last: bool) -> None:  # noqa: B027
        """Called once a snapshot is on disk."""

    def close(self) -> None:  # noqa: B027
        """Releases files and connections, after an error too."""


@LOOPS.register_module()
class AdaptationLoop(BaseLoop):
    """Runs the runner's streams. Each is one test epoch, within the extra events `before_stream` and `after_stream`.

    Args:
        snapshot_interval: Seconds between the snapshots that `--resume` continues from.
    """

    def __init__(self, runner: Any, dataloader: dict[str, Any], evaluator: Any, snapshot_interval: float = 30) -> None:
        super().__init__(runner, None)
        num_workers = dataloader.get('num_workers')
        self.num_workers = get_default_worker_count() if num_workers is None else num_workers
        self.snapshot_interval = snapshot_interval
        self.evaluator = Evaluator([])  # takes the metric that mmdet's `--out` appends, which sees all domains

    def run(self) -> dict[str, Any]:
        runner = self.runner
        streams = runner.get_pending_streams()
        if streams:
            self._set_stream(streams[0])
        runner.call_hook('before_test')
        if any(not type(hook).__module__.startswith('mmdet_ttaod.') for hook in runner.hooks):
            runner.model.snapshot_detector()
        for stream in streams:
            self.run_stream(stream)
        results = runner.collect_results()
        runner.call_hook('after_test')
        return results

    def run_stream(self, stream: BaseStream) -> dict[str, Any]:
        """Runs a stream from its last snapshot, or else from a reset adapter. Rank 0 gets the stream's results."""
        runner, adapter = self.runner, self.runner.model
        directory = Path(runner.work_dir, PROGRESS, stream.name)
        adapter.reset_state(stream.vocabulary, stream.seed)
        state = adapter.load_state(directory / SNAPSHOT, resume=True) if (directory / SNAPSHOT).exists() else None
        adapter.communicator.gather(None)  # Every rank has read the snapshot before rank 0 replaces it.
        self._set_stream(stream)
        with closing(stream):
            stream.open(directory, state)
            runner.call_hook('before_stream', stream=stream)
            runner.call_hook('before_test_epoch')
            self._run_batches(stream, directory / SNAPSHOT)
            results = stream.finish() if adapter.communicator.rank == 0 else {}
        runner.call_hook('after_test_epoch', metrics=stream.metrics)
        if adapter.communicator.rank == 0:
            runner.call_hook('after_stream', stream=stream, results=results)
            shutil.rmtree(directory)
        return results

    def _set_stream(self, stream: BaseStream) -> None:
        self.dataloader, stream.adapter = stream, self.runner.model
        stream.num_workers = self.num_workers if len(stream) != 1 else 0
        self.runner.visualizer.dataset_meta = dict(classes=stream.vocabulary.names)

    def _run_batches(self, stream: BaseStream, snapshot_path: Path) -> None:
        adapter = self.runner.model

        def save_snapshot(is_last: bool) -> float:
            if adapter.communicator.rank == 0:
                adapter.save_state(snapshot_path, **stream.state_dict())
                stream.after_snapshot(is_last)
            return time.monotonic()

        saved_at = time.monotonic()
        first_index = stream.position // (adapter.batch_size * adapter.communicator.count)
        with InterruptHandler() as interrupts:
            try:
                for batch_index, data_batch in enumerate(stream, first_index):
                    with interrupts.defer():
                        self._run_step(stream, batch_index, data_batch)
                        if time.monotonic() - saved_at >= self.snapshot_interval:
                            saved_at = save_snapshot(is_last=False)
            except KeyboardInterrupt:
                if interrupts.is_deferring:  # The step is incomplete, so the previous snapshot stands.
                    raise
                if not stream.is_endless:
                    save_snapshot(is_last=True)
                    raise
            save_snapshot(is_last=True)

    def _run_step(self, stream: BaseStream, batch_index: int, data_batch: dict[str, list[Any]]) -> None:
        runner, adapter = self.runner, self.runner.model
        self.step = step = Step(data_batch)
        runner.call_hook('before_test_iter', batch_idx=batch_index, data_batch=data_batch)
        start_time = time.monotonic()
        if runner.cfg.baseline:
            step.frozen_outputs = adapter.predict_frozen(data_batch)
            step.frozen_seconds = time.monotonic() - start_time
        step.outputs = adapter.test_step(data_batch, stream.explore)
        step.seconds = time.monotonic() - start_time - step.frozen_seconds
        stream.record_predictions(step)
        start_time = time.monotonic()
        runner.call_hook('after_test_iter', batch_idx=batch_index, data_batch=data_batch, outputs=step.outputs)
        step.seconds += time.monotonic() - start_time
        counts: Any = Counter()
        for stage in _STAGES:
            counts.update(runner.message_hub.pop_info(f'adaptation/{stage}', {}))
        step.counts = dict(counts)
        stream.record_adaptation(step)
        runner.call_hook('after_step', stream=stream, step=step)
