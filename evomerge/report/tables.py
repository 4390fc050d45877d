"""Scores as tables on a terminal."""

from collections.abc import Mapping
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table


def print_summary(summary: dict[str, Any]) -> None:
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


def _cell(score: float | None, lead: Mapping[str, float | None] | None = None) -> str:
    if score is None:
        return "NaN"
    return f"{score:.3f}" + (f"\n{lead['low']:+.3f}..{lead['high']:+.3f}" if lead and lead["low"] is not None else "")
