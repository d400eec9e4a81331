"""Keeps upstream warnings off the terminal and in the run's log file."""

import logging
import os
from logging.handlers import MemoryHandler

_buffer = MemoryHandler(capacity=1)  # Without a target it keeps every record.


def buffer_warnings() -> None:
    """Buffers the process's warnings until `set_log_handler`. Call it before importing the libraries."""
    os.environ.setdefault('TRANSFORMERS_VERBOSITY', 'error')
    os.environ.setdefault('HF_HUB_VERBOSITY', 'error')
    os.environ.setdefault('TOKENIZERS_PARALLELISM', 'false')
    logging.raiseExceptions = False  # On a full disk, each lost record would print a traceback.
    logging.captureWarnings(True)
    logger = logging.getLogger('py.warnings')
    logger.addHandler(_buffer)
    logger.propagate = False


def set_log_handler(handler: logging.Handler) -> None:
    _buffer.setTarget(handler)
    _buffer.flush()
