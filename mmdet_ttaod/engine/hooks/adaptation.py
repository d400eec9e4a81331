"""The two hooks that adapt an `Adapter` after each test batch, under our runner or a stock one."""

from typing import Any

from mmdet.registry import HOOKS
from mmengine.hooks import Hook
from mmengine.model import is_model_wrapper

from ...models.adapter import Adapter
from ...utils.errors import require


class AdaptationHook(Hook):
    """Runs one stage of `Adapter.adapt_step`."""

    stage: str

    def _get_adapter(self, runner: Any) -> Adapter:
        model = runner.model.module if is_model_wrapper(runner.model) else runner.model
        require(
            isinstance(model, Adapter),
            f"{type(self).__name__} needs model=dict(type='Adapter', detector=...); got {type(model).__name__}.",
        )
        return model

    def before_test_epoch(self, runner: Any) -> None:
        dataset = getattr(runner.test_loop.dataloader, 'dataset', None)
        self._get_adapter(runner).dataset_meta = getattr(dataset, 'metainfo', {})

    def after_test_iter(self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        counts = self._get_adapter(runner).adapt_step(outputs, self.stage)
        runner.message_hub.update_info(f'adaptation/{self.stage}', counts)


@HOOKS.register_module()
class InstanceMemoryHook(AdaptationHook):
    """Computes the batch's pseudo-labels, and updates every component's memories and statistics."""

    priority = 'HIGH'
    stage = 'update_state'


@HOOKS.register_module()
class MeanTeacherStepHook(AdaptationHook):
    """Runs one optimizer step on the student and updates the teacher. mmdet's `MeanTeacherHook` needs training."""

    priority = 'ABOVE_NORMAL'
    stage = 'optimize'
