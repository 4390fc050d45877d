"""Whether the winner is better than what the user had without searching, judged on the holdout."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from evomerge.fitness.marks import Marks, Result
from evomerge.fitness.objective import Objective

_RESAMPLES, _FEW_RESAMPLES = 1000, 200
Word = Literal["better", "no different", "worse"]


class Difference(NamedTuple):
    """The winner's score less a rival's, with a paired 95% interval."""

    mean: float
    low: float
    high: float

    def word(self, sign: int = 1) -> Word:
        if self.low > 0 or self.high < 0:
            return "better" if (self.low > 0) == (sign > 0) else "worse"
        return "no different"


@dataclass(frozen=True)
class Row:
    name: str
    scores: dict[str, float]
    cut_off: dict[str, float]
    fitness: float
    differences: dict[str, Difference]  # by task; empty in the winner's own row
    overall: Difference | None


@dataclass(frozen=True)
class Floor:
    task: str
    floor: float
    score: float
    low: float
    high: float
    holds: bool  # within the interval


@dataclass(frozen=True)
class Verdict:
    word: Word
    sentence: str
    winner: Row
    rivals: list[Row]
    floors: list[Floor]
    metrics: dict[str, str]
    documents: dict[str, int]


def judge(winner: Result, rivals: Mapping[str, Result], objective: Objective, floors: Objective, seed: int) -> Verdict:
    """`floors` holds the floors as they stand on these documents."""
    rng = np.random.default_rng(seed)
    # Metrics such as BLEU work through all the text again for each resample.
    is_slow = any(isinstance(marks.values[0], tuple) and isinstance(marks.values[0][-1], str) for marks in winner.marks)
    resamples = _FEW_RESAMPLES if is_slow else _RESAMPLES
    draws = [_draws(marks, resamples, rng) for marks in winner.marks]
    tasks = [marks.sample.task for marks in winner.marks]
    shares = np.array([task.settings.weight for task in tasks]) / sum(task.settings.weight for task in tasks)

    def resample(result: Result) -> tuple[np.ndarray, np.ndarray]:
        """Scores by task and draw, and fitness by draw. All models share the draws, which pairs them."""
        scores = np.array([_resampled(marks, drawn) for marks, drawn in zip(result.marks, draws, strict=True)])
        utilities = [[objective.utility(task, score) for score in row] for task, row in zip(tasks, scores, strict=True)]
        return scores, shares @ utilities

    ours, our_fitness = resample(winner)
    rows = []
    for name, result in rivals.items():
        theirs, their_fitness = resample(result)
        differences = {
            task.name: _difference(winner.scores[task.name] - result.scores[task.name], ours[index], theirs[index])
            for index, task in enumerate(tasks)
        }
        overall = _difference(objective.mean(winner) - objective.mean(result), our_fitness, their_fitness)
        rows.append(Row(name, result.scores, result.cut_off, objective.mean(result), differences, overall))

    checked = []
    for index, task in enumerate(tasks):
        if task in floors.floors:
            score, low, high = _difference(winner.scores[task.name], ours[index], np.zeros(resamples))
            floor = floors.floors[task]
            checked.append(Floor(task.name, floor, score, low, high, high >= floor if task.sign > 0 else low <= floor))

    best = max(rows, key=lambda row: row.fitness)
    assert best.overall is not None
    word = best.overall.word()
    sentence = (
        f"On the holdout, the merge is {word} {'from' if word == 'no different' else 'than'} the best alternative "
        f"({best.name}): fitness {objective.mean(winner):.3f} against {best.fitness:.3f}, a difference of "
        f"{best.overall.mean:+.3f} (95% interval {best.overall.low:+.3f} to {best.overall.high:+.3f})."
    )
    metrics = {task.name: task.metric for task in tasks}
    documents = {marks.sample.task.name: len(marks.values) for marks in winner.marks}
    return Verdict(
        word,
        sentence,
        Row("merge", winner.scores, winner.cut_off, objective.mean(winner), {}, None),
        rows,
        checked,
        metrics,
        documents,
    )


def _draws(marks: Marks, resamples: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Documents are drawn by whole families, because those of one family are no separate evidence."""
    families, family_of = np.unique(
        np.array([each.family for each in marks.sample.documents], np.uint64), return_inverse=True
    )
    counts = rng.multinomial(len(families), np.full(len(families), 1 / len(families)), resamples)
    return [np.repeat(np.arange(len(family_of)), drawn[family_of]) for drawn in counts]


def _resampled(marks: Marks, draws: list[np.ndarray]) -> list[float]:
    task, documents, _ = marks.sample
    return [
        task.score([documents[i] for i in draw], [marks.values[i] for i in draw])
        for draw in map(np.ndarray.tolist, draws)
    ]


def _difference(mean: float, ours: np.ndarray, theirs: np.ndarray) -> Difference:
    with np.errstate(invalid="ignore"):
        gaps = ours - theirs
    gaps = gaps[np.isfinite(gaps)]
    low, high = np.percentile(gaps, [2.5, 97.5]).round(12) if len(gaps) else (math.nan, math.nan)
    return Difference(mean, float(low), float(high))
