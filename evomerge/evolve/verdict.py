"""Whether the winner is better than what the user had without searching, judged on the holdout."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from evomerge.evolve.examples import Duel, duel
from evomerge.fitness.marks import Marks, Result
from evomerge.fitness.objective import Objective
from evomerge.fitness.task import Task

_RESAMPLES, _FEW_RESAMPLES = 1000, 200
_DETECTABLE = 2.8  # standard errors, for a 95% interval to leave out zero four times in five
USUAL_DISAGREEMENT = 0.2  # the share of documents that just one of two similar models gets right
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
    intervals: dict[str, tuple[float, float]]  # 95%, of each score by itself
    fitness_interval: tuple[float, float]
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
    best_rival: str
    duels: dict[str, Duel]  # with that rival, by task
    plain_on_selection: dict[str, dict[str, float]]  # the scores by which the best plain merge was chosen


def detectable_gain(tasks: Sequence[Task]) -> float:
    """The least gain in these tasks' mean that their holdout would show, in standard deviations of one document's."""
    weights = np.array([task.settings.weight for task in tasks]) if len(tasks) > 1 else np.ones(1)
    families = np.array([len({document.family for document in task.holdout}) for task in tasks])
    return _DETECTABLE * math.sqrt((weights**2 / families).sum()) / weights.sum()


def judge(
    winner: Result,
    rivals: Mapping[str, Result],
    plain: Mapping[str, Result],
    objective: Objective,
    floors: Objective,
    seed: int,
) -> Verdict:
    """`plain` holds results on the selection documents, and `floors` the floors as they stand on the holdout."""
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

    def row(name: str, result: Result) -> Row:
        theirs, their_fitness = (ours, our_fitness) if result is winner else resample(result)
        intervals = {task.name: _interval(theirs[index]) for index, task in enumerate(tasks)}
        own = Row(
            name, result.scores, result.cut_off, objective.mean(result), intervals, _interval(their_fitness), {}, None
        )
        with np.errstate(invalid="ignore"):
            differences = {
                task.name: Difference(
                    winner.scores[task.name] - result.scores[task.name], *_interval(ours[i] - theirs[i])
                )
                for i, task in enumerate(tasks)
            }
            overall = Difference(objective.mean(winner) - own.fitness, *_interval(our_fitness - their_fitness))
        return replace(own, differences=differences, overall=overall)

    merge = replace(row("merge", winner), differences={}, overall=None)
    rows, checked = [row(name, result) for name, result in rivals.items()], []
    for task, floor in floors.floors.items():
        low, high = merge.intervals[task.name]
        holds = high >= floor if task.sign > 0 else low <= floor
        checked.append(Floor(task.name, floor, merge.scores[task.name], low, high, holds))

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
    duels = {marks.sample.task.name: duel(marks, rivals[best.name].of(marks.sample.task)) for marks in winner.marks}
    tried = {name: result.scores for name, result in plain.items()}
    return Verdict(word, sentence, merge, rows, checked, metrics, documents, best.name, duels, tried)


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


def _interval(draws: np.ndarray) -> tuple[float, float]:
    finite = draws[np.isfinite(draws)]
    low, high = np.percentile(finite, [2.5, 97.5]).round(12) if len(finite) else (math.nan, math.nan)
    return float(low), float(high)
