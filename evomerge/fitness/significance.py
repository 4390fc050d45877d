"""Computes confidence intervals for any metric, by a jackknife that leaves out whole families of documents."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from evomerge.fitness.lm_eval_task import NOT_APPLICABLE
from evomerge.fitness.results import Evaluation, TaskResult
from evomerge.fitness.task import Task

MIN_FAMILIES = 6  # with fewer, even winning on all of them has a two-sided p above 0.05
_MAX_BLOCKS, _MAX_SLOW_BLOCKS = 200, 50
_POWER = 0.8

Scale = Callable[[float], float]


class Estimate(NamedTuple):
    """Holds a value with its standard error, which is infinite where there is too little data to estimate it."""

    mean: float
    error: float
    degrees_of_freedom: float = math.inf
    bounds: tuple[float, float] = (-math.inf, math.inf)  # the least and the most that the value can be

    def interval(self, comparisons: int = 1) -> tuple[float, float]:
        """Returns the 95% t interval, Bonferroni-corrected for this many comparisons."""
        margin = _quantile(self.degrees_of_freedom, 1 - 0.025 / comparisons) * self.error
        low, high = np.clip([self.mean - margin, self.mean + margin], *self.bounds).tolist()
        return round(low, 12), round(high, 12)

    def shifted_to(self, mean: float) -> "Estimate":
        """Returns the same uncertainty around another value, whose bounds are unknown."""
        return Estimate(mean, self.error, self.degrees_of_freedom)


class Jackknife:
    """Estimates weighted sums of the tasks' scores, or of two models' differences, on one set of documents.

    Families are assigned round-robin to at most 200 blocks, so that the time is linear in the number of documents.
    """

    def __init__(self, result: Evaluation) -> None:
        # Corpus metrics such as BLEU process all the text again for each block, so they get fewer blocks.
        is_slow = any(
            isinstance(each.values[0], tuple) and isinstance(each.values[0][-1], str) for each in result.tasks
        )
        families = dict.fromkeys(
            document.family for task_result in result.tasks for document in task_result.batch.documents
        )
        self._count = min(len(families), _MAX_SLOW_BLOCKS if is_slow else _MAX_BLOCKS)
        self._block_of = {family: number % self._count for number, family in enumerate(families)}
        self._known: dict[int, tuple[TaskResult, dict[int, float]]] = {}

    def estimate(self, scales: Mapping[Task, Scale], result: Evaluation, less: Evaluation | None = None) -> Estimate:
        """Estimates the sum of the tasks' scaled scores, minus the same sum for `less` on the same documents."""
        if result is less:
            return Estimate(0.0, 0.0)
        signed = [(1, result)] if less is None else [(1, result), (-1, less)]
        mean, total, unseen, parts, used = 0.0, np.zeros(self._count), 0.0, [], set[int]()
        for task, scale in scales.items():
            task_results = [(sign, each.of(task)) for sign, each in signed]
            mean += sum(sign * scale(each.score) for sign, each in task_results)
            without = [(sign, each.score, self._scores_without_each_block(each)) for sign, each in task_results]
            blocks = sorted({block for *_, scores in without for block in scores})
            values = np.array([sum(s * scale(scores.get(b, whole)) for s, whole, scores in without) for b in blocks])
            if len(blocks) < 2 or not np.isfinite(values).all():
                parts.append((math.inf, 1))
                continue
            deviations = (values - values.mean()) * math.sqrt(1 - 1 / len(blocks))
            total[blocks] += deviations
            # A small holdout may lack rare cases, so add the variance of one more block like the most extreme one,
            # and of two documents at the metric's bounds.
            step = _weight_of_one_document([each for _, each in task_results])
            allowance = (deviations**2).max() + 2 * (
                scale(task_results[0][1].score + step) - scale(task_results[0][1].score)
            ) ** 2
            unseen += allowance
            parts.append(((deviations**2).sum() + allowance, len(blocks) - 1))
            used.update(blocks)
        if len(used) < MIN_FAMILIES or not all(math.isfinite(variance) for variance, _ in parts):
            return Estimate(mean, math.inf)
        freedom = min(_welch(parts), len(used) - 1)
        return Estimate(mean, math.sqrt((total**2).sum() + unseen), freedom, _bounds(scales, signed))

    def _scores_without_each_block(self, task_result: TaskResult) -> dict[int, float]:
        if id(task_result) not in self._known:
            task, documents, *_ = task_result.batch
            blocks = np.array([self._block_of[document.family] for document in documents])
            scored = blocks[[value is not NOT_APPLICABLE for value in task_result.values]]
            scores = task.scores_of_subsets(
                documents, task_result.values, (blocks != each for each in np.unique(scored))
            )
            self._known[id(task_result)] = task_result, dict(zip(np.unique(scored).tolist(), scores, strict=True))
        return self._known[id(task_result)][1]


def has_enough_holdout(tasks: Sequence[Task]) -> bool:
    """Returns whether the holdout has enough independent documents for an interval of the tasks' mean."""
    families = [{document.family for document in task.holdout} for task in tasks]
    return min(map(len, families)) >= 2 and len(set().union(*families)) >= MIN_FAMILIES


def detectable_gain(tasks: Sequence[Task]) -> float:
    """Returns the smallest gain in the tasks' mean that their holdout detects with 80% power.

    The unit is the standard deviation of the per-document difference.
    """
    weights = np.array([task.settings.weight for task in tasks]) if len(tasks) > 1 else np.ones(1)
    families = np.array([len({document.family for document in task.holdout}) for task in tasks])
    variances = (weights / weights.sum()) ** 2 / families
    freedom = _welch(list(zip(variances, families - 1, strict=True)))
    return (_quantile(freedom, 0.975) + _quantile(freedom, _POWER)) * math.sqrt(variances.sum())


def is_proportion(task_result: TaskResult) -> bool:
    """Returns whether every document's value lies between 0 and 1, as under an accuracy."""
    values = (value for value in task_result.values if value is not NOT_APPLICABLE)
    return all(isinstance(value, int | float | np.number | np.bool_) and 0 <= value <= 1 for value in values)


def _bounds(scales: Mapping[Task, Scale], signed: Sequence[tuple[int, Evaluation]]) -> tuple[float, float]:
    """Returns the least and the most that the signed sum of scaled scores can be, if they are all proportions."""
    terms = [(sign, scale, each.of(task)) for task, scale in scales.items() for sign, each in signed]
    if not all(is_proportion(result) and 0 <= result.score <= 1 for *_, result in terms):
        return -math.inf, math.inf
    ends = [(sign * scale(0), sign * scale(1)) for sign, scale, _ in terms]
    return sum(map(min, ends)), sum(map(max, ends))


def _weight_of_one_document(task_results: Sequence[TaskResult]) -> float:
    """Returns how far one document can move a score between 0 and 1, or 0 for a metric without such bounds."""
    if not all(map(is_proportion, task_results)):
        return 0.0
    values = [value for each in task_results for value in each.values if value is not NOT_APPLICABLE]
    return (float(max(values)) - float(min(values)) or 1.0) * len(task_results) / len(values)


def _welch(parts: Sequence[tuple[float, int]]) -> float:
    """Returns the Welch-Satterthwaite degrees of freedom for a sum of (variance, degrees of freedom) parts."""
    spread = sum(variance**2 / freedom for variance, freedom in parts)
    return sum(variance for variance, _ in parts) ** 2 / spread if spread else math.inf


def _quantile(degrees_of_freedom: float, share: float) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(min(degrees_of_freedom, 1e9), share))
