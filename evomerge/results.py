"""Defines the values that the Python interface returns."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal


@dataclass(frozen=True)
class Generation:
    """Summarises one generation of candidates for the `on_generation` callback."""

    stage: str
    number: int  # within its stage, from 0
    best: float | None  # fitness; None if every candidate gave NaN
    median: float | None
    scores: dict[str, float]  # the best candidate's score on each task
    elapsed: float  # seconds of work so far
    candidates: list[dict[str, Any]] = field(repr=False)  # their lines of history.jsonl


@dataclass(frozen=True)
class Run:
    """Holds the outcome of a finished search: where its files are, and how the merge did on the holdout."""

    folder: Path
    model: Path
    merge: Path
    report: Path
    verdict: Literal["better", "no different", "worse", "inconclusive"] | None  # None if nothing was held out
    summary: str
    scores: dict[str, float]  # the merge's holdout score on each task
    result: dict[str, Any] = field(repr=False)  # all that result.json holds


@dataclass(frozen=True)
class Applied:
    """Holds the outcome of `apply`: the folder that was written and, for an adapter, its approximation error."""

    folder: Path
    # For an adapter: the norm of what it leaves out, relative to the norm of the merge's change to the base.
    error: float | None = None
    worst_error: tuple[str, float] | None = None  # the same, for the module where it is largest
