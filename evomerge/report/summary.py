"""What a search found: as `result.json`, and as the closing table."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from evomerge.evolve.pipeline import Findings
from evomerge.evolve.run_folder import FORMAT
from evomerge.evolve.stage import Finalist, StageOutcome


def summarise(findings: Findings, seconds: float) -> dict[str, Any]:
    verdict = findings.verdict
    sentences = [
        verdict.sentence if verdict else "Nothing was held out, so there is no telling whether the merge is better."
    ]
    for name, outcome in findings.stages.items():
        if not outcome.objective.standing(outcome.winner.result)[0]:
            sentences.append(f"No finalist of stage '{name}' met every floor; the closest trade-off was kept.")
    for task, share in verdict.winner.cut_off.items() if verdict else []:
        if share:
            sentences.append(f"On {task}, {share:.1%} of its answers were cut off at the token limit.")
    for floor in verdict.floors if verdict else []:
        sentences.append(
            f"The floor of {floor.floor:.3f} on {floor.task} {'holds' if floor.holds else 'is missed'}: "
            f"{floor.score:.3f} (95% interval {floor.low:.3f} to {floor.high:.3f})."
        )
    return {
        "format": FORMAT,
        "verdict": verdict.word if verdict else None,
        "summary": " ".join(sentences),
        "holdout": verdict and {k: v for k, v in asdict(verdict).items() if k not in ("word", "sentence")},
        "stages": [_stage(name, outcome) for name, outcome in findings.stages.items()],
        "seconds": round(seconds, 1),
    }


def front_file(stage: str, place: int) -> str:
    return f"pareto/{stage}-{place + 1}.yaml"


def _stage(name: str, outcome: StageOutcome) -> dict[str, Any]:
    def entry(finalist: Finalist) -> dict[str, Any]:
        meets_floors, fitness = outcome.objective.standing(finalist.result)
        return {
            "origin": finalist.origin,
            "fitness": fitness,
            "scores": finalist.result.scores,
            "meets_floors": meets_floors,
        }

    return {
        "name": name,
        "candidates": outcome.candidates,
        "winner": entry(outcome.winner),
        "finalists": [entry(finalist) for finalist in outcome.finalists],
        "pareto": [entry(point) | {"merge": front_file(name, place)} for place, point in enumerate(outcome.front)],
    }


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


def _cell(score: float, difference: tuple[float, float, float] | None = None) -> str:
    return f"{score:.3f}" + (f"\n{difference[1]:+.3f}..{difference[2]:+.3f}" if difference else "")
