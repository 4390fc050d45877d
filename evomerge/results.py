"""What the Python interface hands back."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal


@dataclass(frozen=True)
class Generation:
    stage: str
    number: int  # within its stage, from 0
    best: float | None  # fitness; None if every candidate gave NaN
    median: float | None
    scores: dict[str, float]  # the best candidate's, by task
    elapsed: float  # seconds of work so far
    candidates: list[dict[str, Any]] = field(repr=False)  # their lines of history.jsonl


@dataclass(frozen=True)
class Run:
    folder: Path
    model: Path
    merge: Path
    report: Path
    verdict: Literal["better", "no different", "worse", "inconclusive"] | None  # None if nothing was held out
    summary: str
    scores: dict[str, float]  # the merge's on the holdout, by task
    result: dict[str, Any] = field(repr=False)  # all that result.json holds


@dataclass(frozen=True)
class Applied:
    folder: Path
    # For an adapter: the size of what it leaves out, as a share of the size of the merge's change to the base.
    error: float | None = None
    worst_error: tuple[str, float] | None = None  # the same, for the module where it is largest
