"""A progress bar in a terminal, and a line at intervals in a redirected log."""

import time

from rich.console import Console
from rich.markup import escape
from rich.progress import BarColumn, MofNCompleteColumn, TextColumn, TimeElapsedColumn, TimeRemainingColumn
from rich.progress import Progress as RichProgress

_LINE_INTERVAL_SECONDS = 30


class Progress:
    def __init__(self, label: str, total: int | None, completed: int = 0) -> None:
        self.console, self.label, self.total = Console(stderr=True), label, total
        columns = (
            TextColumn('{task.description}'),
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            TimeRemainingColumn(),
        )
        self.bar = RichProgress(
            *columns,
            console=self.console,
            disable=not self.console.is_terminal,
            auto_refresh=False,
            speed_estimate_period=600,
        )
        self.task = self.bar.add_task(escape(label), total=total, completed=completed)
        self.printed_at = float('-inf')
        self.bar.start()
        self.update(completed)

    def update(self, completed: int) -> None:
        self.bar.update(self.task, completed=completed, refresh=True)
        if self.bar.disable and (
            completed == self.total or time.monotonic() - self.printed_at > _LINE_INTERVAL_SECONDS
        ):
            self.console.out(f'{self.label}: {completed}/{self.total or "?"}', highlight=False)
            self.printed_at = time.monotonic()

    def close(self) -> None:
        if not self.bar.disable:
            self.bar.stop()

    def __enter__(self) -> 'Progress':
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
