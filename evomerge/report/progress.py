"""Progress: a live bar on a terminal, and plain lines elsewhere."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn

from evomerge.evolve.forecast import duration

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 10


class Meter:
    def __init__(self, bar: Progress | None = None) -> None:
        self._bar = bar

    def begin(self, title: str, total: int | None = None, unit: str = "", seconds: float = math.inf) -> None:
        self._title, self._total, self._unit, self._deadline = title, total, unit, time.monotonic() + seconds
        self._began = self._last_line = time.monotonic()
        self._done = 0
        if self._bar is None:
            return log.info("%s", title)
        for task in self._bar.task_ids:
            self._bar.remove_task(task)
        self._task = self._bar.add_task(title, total=total, status="")

    def advance(self, best: float | None = None) -> None:
        self._done += 1
        now = time.monotonic()
        rate = self._done / max(now - self._began, 1e-9)
        parts = [f"{self._done}{f'/{self._total}' if self._total else ''} {self._unit}", f"{rate:.2f}/s"]
        if best is not None and math.isfinite(best):
            parts.insert(1, f"{'likelihood' if self._unit == 'steps' else 'best'} {best:.4f}")
        left = min((self._total - self._done) / rate if self._total else math.inf, self._deadline - now)
        parts.append(f"{duration(max(0, left))} left" if math.isfinite(left) else "until it stops improving")
        if self._bar is not None:
            self._bar.update(self._task, completed=self._done, status=", ".join(parts))
        elif now - self._last_line >= _SECONDS_BETWEEN_LINES or self._done in (1, self._total):
            self._last_line = now
            log.info("%s: %s", self._title, ", ".join(parts))


@contextmanager
def showing_progress(quiet: bool) -> Iterator[Meter]:
    console = Console(stderr=True)
    if quiet or not console.is_terminal:
        yield Meter()
        return
    title, status = (TextColumn(text, markup=False) for text in ("{task.description}", "{task.fields[status]}"))
    with Progress(SpinnerColumn(), title, BarColumn(20), status, console=console, transient=True) as bar:
        yield Meter(bar)
