"""Prints the progress of a search, and tables of scores, to the terminal."""

import logging
import math
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn
from rich.table import Table

from evomerge.optimize.callbacks import Callback
from evomerge.run.time_estimate import duration

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 10


class ProgressBar(Callback):
    """Shows progress as a live bar on a terminal, and as plain lines elsewhere."""

    def __init__(self, bar: Progress | None = None) -> None:
        self._bar = bar

    def on_phase_begin(self, title: str, total: int | None = None, unit: str = "", seconds: float = math.inf) -> None:
        self._title, self._total, self._unit, self._deadline = title, total, unit, time.monotonic() + seconds
        self._began = self._last_line = time.monotonic()
        self._done = 0
        if self._bar is None:
            return log.info("%s", title)
        for task in self._bar.task_ids:
            self._bar.remove_task(task)
        self._task = self._bar.add_task(title, total=total, status="")

    def on_progress(self, best: float | None) -> None:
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
def showing_progress(quiet: bool) -> Iterator[ProgressBar]:
    """Yields a progress callback, which draws a live bar if stderr is a terminal and `quiet` is false."""
    console = Console(stderr=True)
    if quiet or not console.is_terminal:
        yield ProgressBar()
        return
    title, status = (TextColumn(text, markup=False) for text in ("{task.description}", "{task.fields[status]}"))
    with Progress(SpinnerColumn(), title, BarColumn(20), status, console=console, transient=True) as bar:
        yield ProgressBar(bar)


def print_summary(summary: dict[str, Any]) -> None:
    """Prints the verdict and the table of holdout scores from the content of result.json."""
    console = _console()
    console.print(summary["summary"], soft_wrap=True)
    if holdout := summary["holdout"]:
        headings = [f"{task}\n{metric}, n={holdout['documents'][task]}" for task, metric in holdout["metrics"].items()]
        table = _table("holdout", *headings, "fitness")
        for row in (holdout["winner"], *holdout["rivals"]):
            cells = [(score, row["differences"].get(task)) for task, score in row["scores"].items()]
            table.add_row(row["name"], *(_cell(*cell) for cell in (*cells, (row["fitness"], row["overall"]))))
        console.print(table, crop=False)
        console.print("Under each score: the merge's score less that one, as a paired 95% interval.", soft_wrap=True)


def print_scores(scores: Mapping[str, Mapping[str, float]]) -> None:
    """Prints a table with a row for each model and a column for each task."""
    table = _table("model", *next(iter(scores.values())))
    for model, row in scores.items():
        table.add_row(model, *map(_cell, row.values()))
    _console().print(table)


def _console() -> Console:
    plain = Console(markup=False, emoji=False, highlight=False)
    return plain if plain.is_terminal else Console(markup=False, emoji=False, highlight=False, width=1000)


def _table(first: str, *headings: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD)
    for heading in (first, *headings):
        table.add_column(heading, justify="left" if heading is first else "right", overflow="fold")
    return table


def _cell(score: float | None, difference: Mapping[str, float | None] | None = None) -> str:
    if score is None:
        return "NaN"
    return f"{score:.3f}" + (
        f"\n{difference['low']:+.3f}..{difference['high']:+.3f}" if difference and difference["low"] is not None else ""
    )
