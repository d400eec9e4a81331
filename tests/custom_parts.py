"""Hooks and a metric as a user would write them. Configs in tests name this module in `custom_imports`."""

import os
import signal
from pathlib import Path

import torch
from mmdet.registry import HOOKS, METRICS
from mmengine.evaluator import BaseMetric
from mmengine.hooks import Hook


@METRICS.register_module()
class BoxCountMetric(BaseMetric):
    default_prefix = 'count'

    def process(self, data_batch, data_samples):
        for sample in data_samples:
            self.results.append((len(sample['gt_instances']['labels']), len(sample['pred_instances']['labels'])))

    def compute_metrics(self, results):
        return dict(zip(('labels', 'predictions'), torch.tensor(results).sum(0), strict=True))


@HOOKS.register_module()
class RecordingHook(Hook):
    samples = []

    def before_test(self, runner):
        self.batch_count = len(runner.test_dataloader)

    def after_test_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        assert batch_idx < self.batch_count
        self.samples += [*data_batch['data_samples'], *outputs]


@HOOKS.register_module()
class WeightDecayHook(Hook):
    """Changes the detector's weights in place."""

    def after_test_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        for parameter in runner.model.detector.parameters():
            parameter.data.mul_(0.98)


@HOOKS.register_module()
class SignalHook(Hook):
    """Sends a signal to its own process in the middle of a batch, if the environment has `TEST_SIGNAL=NAME:BATCH`."""

    priority = 'VERY_HIGH'

    def after_test_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        name, _, index = os.environ.get('TEST_SIGNAL', '').partition(':')
        if index == str(batch_idx):
            for children in Path(f'/proc/{os.getpid()}/task').glob('*/children'):
                print('children:', children.read_text(), flush=True)
            signal.raise_signal(signal.Signals[name])


@HOOKS.register_module()
class RankProbeHook(Hook):
    """Rank 1 finds no pseudo-label in its first batch, and may exit there. Each rank saves its final state."""

    priority = 'VERY_HIGH'

    def __init__(self, should_exit=False):
        self.should_exit = should_exit

    def before_test_iter(self, runner, batch_idx, data_batch):
        if runner.rank == 1 and self.should_exit:
            os._exit(3)
        runner.model.components['pseudo_labels'].threshold = 1.0 if (runner.rank, batch_idx) == (1, 0) else 0.3

    def after_test(self, runner):
        runner.model.save_state(Path(runner.work_dir, f'rank{runner.rank}.state'))
