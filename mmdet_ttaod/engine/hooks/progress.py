"""Shows a stream's progress, and logs its scalars."""

from typing import Any

import torch
from mmdet.registry import HOOKS
from mmengine.hooks import Hook

from ...ops.hardware import PRECISIONS, is_int8_supported
from ...utils.progress import Progress
from ..loop import BaseStream, Step

_INT8_HINT_SECONDS = 60


@HOOKS.register_module()
class StreamProgressHook(Hook):
    """Sends the loss, the pseudo-label count and the scores to the visualizer's back ends."""

    priority = 'LOW'
    progress: Progress | None = None
    detector_seconds = 0.0  # summed over the run's streams

    def before_stream(self, runner: Any, stream: BaseStream) -> None:
        if runner.model.communicator.rank == 0:
            self.progress = Progress(stream.name, stream.image_count, stream.position)

    def after_step(self, runner: Any, stream: BaseStream, step: Step) -> None:
        scalars = {f'{stream.name}/{key}': step.counts[key] for key in ('loss', 'pseudo_labels') if key in step.counts}
        if scalars:
            runner.visualizer.add_scalars(scalars, step=stream.position)
        if self.progress:
            self.progress.update(stream.position)
            previous_seconds, self.detector_seconds = self.detector_seconds, self.detector_seconds + step.seconds
            if previous_seconds < _INT8_HINT_SECONDS <= self.detector_seconds and _can_use_int8(runner.model):
                self.progress.console.out(
                    '--precision int8 predicts faster on most CPUs, with slightly different results.', highlight=False
                )

    def after_test_epoch(self, runner: Any, metrics: dict[str, float] | None = None) -> None:
        self.close()
        if metrics:
            runner.visualizer.add_scalars(metrics, step=runner.test_dataloader.position)
            runner.logger.info(metrics)

    def close(self) -> None:
        if self.progress:
            self.progress.close()
            self.progress = None


def _can_use_int8(adapter: Any) -> bool:
    """Whether `adapter` predicts in fp32 on a CPU only because of precision='auto', and takes no gradient steps."""
    detector = adapter.detector
    return (
        (detector.device.type, detector.precision, detector.dtype) == ('cpu', 'auto', torch.float32)
        and 'int8' in getattr(detector, 'precisions', PRECISIONS)
        and is_int8_supported()
        and not adapter.get_trainable_components()
    )
