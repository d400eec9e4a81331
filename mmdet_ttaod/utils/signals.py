"""Turns SIGINT and SIGTERM into `KeyboardInterrupt` at points where a run's state is consistent."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class InterruptHandler:
    """Within this context both signals raise `KeyboardInterrupt(signal_number)`, which `defer` can delay.

    Attributes:
        is_deferring: Stays True if an exception, such as that of a second signal, left `defer` early.
    """

    def __init__(self) -> None:
        self.is_deferring = False
        self._pending_signal: int | None = None
        self._previous_handlers: dict[int, Any] = {}

    def __enter__(self) -> 'InterruptHandler':
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self._previous_handlers[number] = signal.signal(number, self._handle_signal)
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._previous_handlers.items():
            signal.signal(number, handler)

    def _handle_signal(self, number: int, frame: Any) -> None:
        if self._pending_signal or not self.is_deferring:
            raise KeyboardInterrupt(number)
        self._pending_signal = number
        os.write(2, b'\nStopping after the current batch. A second signal stops at once.\n')

    @contextmanager
    def defer(self) -> Iterator[None]:
        """Delays the first signal until the end of the block."""
        self.is_deferring = True
        yield
        self.is_deferring = False
        if self._pending_signal:
            raise KeyboardInterrupt(self._pending_signal)
