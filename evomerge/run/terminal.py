"""Prints the progress of a search, and tables of scores, to the terminal."""

import logging
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Table

from evomerge.optimize.callbacks import Callback
from evomerge.run.time_estimate import duration

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 10
_LEAST_COLUMN = 24  # characters
Row = Mapping[str, Any]  # a `ModelScores`, as JSON


class ProgressBar(Callback):
    """Shows progress as a live bar on a terminal, and as plain lines elsewhere."""

    def __init__(self, bar: Progress | None = None) -> None:
        self._bar, self._started = bar, time.monotonic()

    def on_phase_begin(self, title: str, total: int | None = None, unit: str = "", seconds: float = math.inf) -> None:
        self._title, self._total, self._unit, self._deadline = title, total, unit, time.monotonic() + seconds
        self._began = self._last_line = time.monotonic()
        self._done = 0
        if self._bar is None:
            return log.info("%s", title)
        log.info("[%s] %s", timedelta(seconds=int(self._began - self._started)), title)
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
    columns = SpinnerColumn(), BarColumn(20), TimeElapsedColumn(), TextColumn("{task.fields[status]}", markup=False)
    with Progress(*columns, console=console, transient=True) as bar:
        yield ProgressBar(bar)


def print_summary(summary: dict[str, Any]) -> None:
    """Prints the verdict and the table of holdout scores from the content of result.json."""
    console = _console()
    console.print(summary["summary"], soft_wrap=True)
    if holdout := summary["holdout"]:
        rows = [holdout["winner"], *holdout["rivals"]]
        _print_table(console, "holdout", rows, holdout["metrics"], holdout["documents"], with_intervals=False)
        console.print("Under each score: the merge's score less that one, as a paired 95% interval.", soft_wrap=True)


def print_comparison(rows: Sequence[Row], metrics: Mapping[str, str], documents: Mapping[str, int]) -> None:
    """Prints each model's scores with their intervals, and the first model's lead over each of the others."""
    _print_table(console := _console(), "model", rows, metrics, documents, with_intervals=True)
    lead = f", and under it the score of {rows[0]['name']} less that one, as a paired interval" * (len(rows) > 1)
    console.print(f"Beside each score: its 95% interval{lead}.", soft_wrap=True)


def print_answers(prompt: str, answers: Mapping[str, str]) -> None:
    """Prints a prompt, and the models' answers in columns or, where those would be too narrow, in rows."""
    console, table = _console(), Table(box=box.SIMPLE_HEAD)
    console.print(_printable_lines(prompt), style="bold", soft_wrap=True)
    if console.is_terminal and console.width >= _LEAST_COLUMN * len(answers):
        for name in answers:
            table.add_column(printable(name), overflow="fold")
        table.add_row(*map(_printable_lines, answers.values()))
        console.print(table)
        return
    width = max(map(len, answers)) + 4
    for name, answer in answers.items():
        lines = _printable_lines(answer).replace("\n", "\n" + " " * width)
        console.print(f"  {printable(name)}".ljust(width) + lines, soft_wrap=True)
    console.print()


def printable(line: str) -> str:
    """Returns the line with control characters spelt out, so that no text can send commands to the terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in line)


def _printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.expandtabs().split("\n")))


def _print_table(
    console: Console, corner: str, rows: Sequence[Row], metrics: Mapping[str, str], documents: Mapping[str, int],
    with_intervals: bool,
) -> None:  # fmt: skip
    table = _table(corner, *(f"{task}\n{metric}, n={documents[task]}" for task, metric in metrics.items()), "fitness")
    for row in rows:
        cells = [(score, row["intervals"][task], row["differences"].get(task)) for task, score in row["scores"].items()]
        cells.append((row["fitness"], row["fitness_interval"], row["overall"]))
        table.add_row(row["name"], *(_cell(score, own if with_intervals else None, lead) for score, own, lead in cells))
    console.print(table, crop=False)


def _console() -> Console:
    plain = Console(markup=False, emoji=False, highlight=False)
    return plain if plain.is_terminal else Console(markup=False, emoji=False, highlight=False, width=1000)


def _table(first: str, *headings: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD)
    for heading in (first, *headings):
        table.add_column(heading, justify="left" if heading is first else "right", overflow="fold")
    return table


def _cell(score: float | None, interval: Sequence[float | None] | None, lead: Mapping[str, float | None] | None) -> str:
    if score is None:
        return "NaN"
    text = f"{score:.3f}"
    if interval and None not in interval:
        text += f" ({interval[0]:.3f}..{interval[1]:.3f})"
    return f"{text}\n{lead['low']:+.3f}..{lead['high']:+.3f}" if lead and lead["low"] is not None else text
