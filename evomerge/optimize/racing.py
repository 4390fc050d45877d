"""Spending documents where they can change a ranking."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from evomerge.fitness.evaluator import Evaluator
from evomerge.fitness.objective import Objective
from evomerge.fitness.results import DocumentBatch, Evaluation
from evomerge.merge.lazy import LazyModel

_FOLDS = 8
_CLEARLY = 1.5  # standard errors


class RaceResult(NamedTuple):
    """Holds a model's scores over the rounds that it survived."""

    place: int  # in the population
    rounds: int
    evaluation: Evaluation


def race(
    evaluator: Evaluator, objective: Objective, models: Sequence[LazyModel], rounds: Sequence[Sequence[DocumentBatch]]
) -> Iterator[RaceResult]:
    """Scores the models round by round. One that is clearly outside the better half goes no further."""
    results: dict[int, Evaluation] = {}
    running = list(range(len(models)))
    for number, batches in enumerate(rounds, 1):
        for place, result in zip(
            running, evaluator.evaluate([models[place] for place in running], batches, are_candidates=True), strict=True
        ):
            results[place] = results[place] + result if place in results else result
            if number == len(rounds):
                yield RaceResult(place, number, results[place])
        if number < len(rounds):
            behind = _clearly_behind(objective, {place: results[place] for place in running}, len(models) // 2)
            yield from (RaceResult(place, number, results[place]) for place in behind)
            running = [place for place in running if place not in behind]


def is_mostly_noise(objective: Objective, results: Sequence[Evaluation]) -> bool:
    """Returns whether the choice of documents explains most of the differences between these candidates."""
    folds = np.array([_by_fold(objective, result) for result in results])
    folds = folds[np.isfinite(folds).all(1)]
    if min(folds.shape) < 2:
        return False
    paired = folds - folds.mean(0)
    return bool(paired.mean(1).var() <= 1.5 * paired.var(1, ddof=1).mean() / folds.shape[1])


def is_clearly_ahead(objective: Objective, first: Evaluation, second: Evaluation) -> bool:
    """Returns whether the first evaluation beats the second, on the same documents, by more than chance."""
    if not math.isfinite(objective.fitness(second)):
        return math.isfinite(objective.fitness(first))
    with np.errstate(invalid="ignore"):
        gaps = _by_fold(objective, first) - _by_fold(objective, second)
        return bool(len(gaps) > 1 and gaps.mean() > _CLEARLY * gaps.std(ddof=1) / math.sqrt(len(gaps)))


def _clearly_behind(objective: Objective, results: dict[int, Evaluation], parents: int) -> list[int]:
    order = sorted(results, key=lambda place: -objective.fitness(results[place]))
    last_parent = results[order[parents - 1]]
    return sorted(place for place in order[parents:] if is_clearly_ahead(objective, last_parent, results[place]))


def _by_fold(objective: Objective, result: Evaluation) -> np.ndarray:
    """Returns the fitness on disjoint parts of the documents, whose scatter measures the noise of any metric."""
    count = min(_FOLDS, max(len(task_result.values) for task_result in result.tasks))
    return np.array([objective.fitness(result.take(slice(fold, None, count))) for fold in range(count)])
