"""The runner that `ttaod test`, `ttaod run` and the editing benchmark share."""

import shutil
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from copy import deepcopy
from typing import Any
from uuid import uuid4

from mmengine import Config
from mmengine.dist import barrier

from .loop import PROGRESS, BaseStream
from .quiet_runner import QuietRunner
from .work_dir import WorkDirectory


def copy_config(cfg: Config) -> Config:
    """A copy whose text is not formatted by yapf, which would take seconds."""
    return Config(deepcopy(cfg.to_dict()), filename=cfg.filename, cfg_text=cfg.text, format_python_code=False)


class StreamRunner(QuietRunner):
    """Builds an adapter, and runs streams through `AdaptationLoop` in a locked work directory.

    Args:
        model: The adapter's resolved config.
        excluded_hooks: The types of hooks in `cfg` to leave out.

    Attributes:
        settings: Everything that the results depend on. Subclasses add their own, and `--resume` compares them.
    """

    def __init__(
        self,
        cfg: Config,
        model: dict[str, Any],
        directory: WorkDirectory,
        seed: int,
        excluded_hooks: Collection[str] = (),
    ) -> None:
        self.directory = directory
        recorded_model = deepcopy(model)
        del recorded_model['detector']['device']
        custom_hooks = [hook for hook in cfg.get('custom_hooks') or () if hook['type'] not in excluded_hooks]
        # A config for a stock runner lists the two adaptation hooks, which must not run twice.
        replaced_types = {*excluded_hooks, *(hook['type'] for hook in custom_hooks)}
        super().__init__(
            model=model,
            work_dir=str(directory.path),
            launcher=cfg.launcher,
            env_cfg=cfg.env_cfg,
            default_scope='mmdet',
            randomness=dict(seed=seed, deterministic=cfg.deterministic),
            experiment_name=f'{directory.path.name}_{uuid4().hex[:6]}',
            cfg=cfg,
            test_dataloader=cfg.test_dataloader,
            test_cfg=cfg.test_cfg,
            test_evaluator=[],
            default_hooks={
                name: hook for name, hook in cfg.default_hooks.items() if hook and hook['type'] not in replaced_types
            },
            custom_hooks=custom_hooks,
            visualizer=cfg.get('visualizer'),
        )
        self.settings: dict[str, Any] = dict(model=recorded_model, fingerprint=self.model.detector.fingerprint)

    def get_pending_streams(self) -> Sequence[BaseStream]:
        """The unfinished streams of this rank."""
        raise NotImplementedError

    def collect_results(self) -> dict[str, Any]:
        """The results of all streams, on rank 0."""
        raise NotImplementedError

    def open_session(self) -> ExitStack:
        """Locks the work directory. Leaving the returned context releases it and closes the outputs."""
        with ExitStack() as stack:
            stack.callback(self.visualizer.close)
            for hook in self.hooks:
                stack.callback(getattr(hook, 'close', lambda: None))
            barrier()  # Every rank has checked the work directory before rank 0 writes to it.
            if self.rank == 0:
                stack.enter_context(self.directory.lock(self.settings))
            barrier()
            return stack.pop_all()

    def remove_progress(self) -> None:
        shutil.rmtree(self.directory.path / PROGRESS, ignore_errors=True)

    def test(self) -> dict[str, Any]:
        with self.open_session():
            results = super().test()
            if self.rank == 0:
                self.remove_progress()
        return results
