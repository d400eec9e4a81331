"""The runner of `ttaod run`."""

import logging
import os
import sys
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

from mmengine import Config

from ..datasets.sources import UnlabelledSource
from ..utils.errors import require
from ..utils.log import set_log_handler
from ..utils.storage import read_json
from .config import resolve_adapter_config
from .loop import PROGRESS
from .scored_stream import PREDICTIONS
from .stream_runner import StreamRunner, copy_config
from .unlabelled_outputs import OutputOptions
from .unlabelled_stream import STATE, SUMMARY, UnlabelledStream
from .vocabulary import check_classes, resolve_vocabulary
from .work_dir import WorkDirectory, acquire_lock

_LOG = 'run.log'
_MAX_PRINTED_EXCLUSIONS = 10


class UnlabelledRunner(StreamRunner):
    """`test` returns the run's summary.

    Args:
        state_path: An adaptation state to start from, if it exists, and to keep up to date when learning.
        learn: If False, that state is applied unchanged.
    """

    def __init__(
        self,
        cfg: Config,
        source: UnlabelledSource,
        options: OutputOptions,
        state_path: Path | None = None,
        learn: bool = True,
    ) -> None:
        require(learn or not state_path or state_path.exists(), f'The state {state_path} does not exist.')
        cfg = copy_config(cfg)
        directory = WorkDirectory(
            Path(cfg.work_dir),
            cfg.resume,
            settings_key='sources',
            result_name=SUMMARY,
            progress_patterns=[PREDICTIONS],
            output_names=[*options.get_output_names(), PROGRESS, _LOG, *([] if state_path else [STATE])],
        )
        model = resolve_adapter_config(cfg)
        check_classes(cfg, cfg.data.classes, cfg.data.prompts, model.detector)
        adaptation_hooks = () if learn else ('InstanceMemoryHook', 'MeanTeacherStepHook')
        super().__init__(cfg, model, directory, cfg.seed, excluded_hooks=('PictureHook', *adaptation_hooks))
        vocabulary = resolve_vocabulary(cfg, cfg.data.classes, cfg.data.prompts, self.model.detector)
        self.model.detector.set_classes(vocabulary.texts)
        self.locked_state = Path(os.path.realpath(state_path)) if state_path and learn else None
        self.stream = UnlabelledStream(
            source, vocabulary, cfg.seed, cfg.method, directory.path, options, state_path, learn
        )
        self.settings |= dict(
            sources=source.description,
            source_digest=source.digest,
            stride=source.stride,
            method=cfg.method,
            classes=vocabulary.names,
            class_texts=vocabulary.texts,
            seed=cfg.seed,
            state=state_path and os.path.realpath(state_path),
            learn=learn,
            **asdict(options),
        )

    def open_session(self) -> ExitStack:
        with ExitStack() as stack:
            if state := self.locked_state:
                state.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(acquire_lock(state.with_name(f'.{state.name}.lock'), state))
            stack.enter_context(super().open_session())
            handler = logging.FileHandler(self.directory.path / _LOG, encoding='utf-8')
            stack.callback(handler.close)
            set_log_handler(handler)
            # Shallow paths first, so that an earlier run's directory does not displace the user's own files.
            excluded = sorted(self.stream.source.excluded, key=lambda message: message.count(os.sep))
            for message in excluded[:_MAX_PRINTED_EXCLUSIONS]:
                print(f'left out: {message}', file=sys.stderr)
            if excluded[_MAX_PRINTED_EXCLUSIONS:]:
                print(f'left out: {len(excluded)} in all, which {SUMMARY} will list', file=sys.stderr)
            return stack.pop_all()

    def get_pending_streams(self) -> list[UnlabelledStream]:
        return [] if self.directory.is_finished else [self.stream]

    def collect_results(self) -> dict[str, Any]:
        return read_json(self.directory.path / SUMMARY)
