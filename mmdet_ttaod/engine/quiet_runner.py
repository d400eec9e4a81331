"""What our runners change in MMEngine's."""

import logging
import multiprocessing
from typing import Any

import cv2
from mmengine.runner import Runner

from ..utils.log import set_log_handler


class QuietRunner(Runner):
    """Logs only to its file, has only the hooks that it is given, and leaves the model as it was built."""

    def setup_env(self, env_cfg: dict[str, Any]) -> None:
        """Keeps the program's start method and OpenCV's thread count unless `env_cfg.mp_cfg` sets them."""
        current = dict(
            mp_start_method=multiprocessing.get_start_method(allow_none=True), opencv_num_threads=cv2.getNumThreads()
        )
        configured = {key: value for key, value in env_cfg.get('mp_cfg', {}).items() if value is not None}
        super().setup_env({**env_cfg, 'mp_cfg': current | configured})

    def build_logger(self, *args: Any, **kwargs: Any) -> logging.Logger:
        logger = super().build_logger(*args, **kwargs)
        for handler in logger.handlers:
            if isinstance(handler, logging.FileHandler):
                set_log_handler(handler)
            else:
                handler.setLevel(logging.ERROR)
        return logger

    def wrap_model(self, model_wrapper_cfg: Any, model: Any) -> Any:
        return model

    def register_default_hooks(self, hooks: dict[str, Any] | None = None) -> None:
        for hook in filter(None, (hooks or {}).values()):
            self.register_hook(hook)

    def dump_config(self) -> None:
        """The log has the config. A copy in the work directory could overwrite the user's own file."""

    def load_or_resume(self) -> None:
        """A detector loads its checkpoint, strictly, when it is built."""
