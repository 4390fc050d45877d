"""Several tasks' scores as one number to maximise."""

import math
from collections.abc import Mapping, Sequence

from evomerge.fitness.results import Evaluation, TaskResult
from evomerge.fitness.settings import SourceFloor
from evomerge.fitness.task import Task

_PRICE_OF_SHORTFALL = 2.0


class Objective:
    def __init__(self, tasks: Sequence[Task], baselines: Mapping[str, Evaluation]) -> None:
        """`baselines` are the sources' results by the metric. The best of them sets each task's scale."""
        self._anchors: dict[Task, float] = {}
        self.floors: dict[Task, float] = {}
        for task in tasks:
            scores = {name: result.scores[task.name] for name, result in baselines.items()}
            finite = [score for score in scores.values() if math.isfinite(score)]
            self._anchors[task] = max(finite, key=lambda score: task.sign * score, default=1.0)
            floor = task.settings.at_least
            if floor is not None:
                relative = isinstance(floor, SourceFloor)
                self.floors[task] = scores[floor.source] - task.sign * floor.minus if relative else floor  # type: ignore[union-attr,assignment]

    def utility(self, task: Task, score: float) -> float:
        """A score on a scale like that of an accuracy, which stays as it is."""
        anchor = self._anchors[task]
        if task.sign < 0 and anchor > 0:
            return 2 * anchor / (anchor + max(score, 0))  # 1 at the best source, and 0 however large a perplexity gets
        return task.sign * score / max(1.0, abs(anchor))

    def merit(self, task_result: TaskResult) -> float:
        return (
            task_result.score
            if task_result.batch.by == "likelihood"
            else self.utility(task_result.batch.task, task_result.score)
        )

    def merits(self, evaluation: Evaluation) -> list[float]:
        """Returns the merit of each task that has a weight, which is what a Pareto front is drawn over."""
        return [self.merit(result) for result in evaluation.tasks if result.batch.task.settings.weight]

    def shortfall(self, result: Evaluation) -> float:
        """How far below their floors the scores are, added up."""
        floored = [
            task_result
            for task_result in result.tasks
            if task_result.batch.task in self.floors and task_result.batch.by == "metric"
        ]
        return sum(max(0.0, -self.margin(task_result)) for task_result in floored)

    def margin(self, task_result: TaskResult) -> float:
        task = task_result.batch.task
        return round(self.merit(task_result) - self.utility(task, self.floors[task]), 12)

    def mean(self, result: Evaluation) -> float:
        """The weighted mean of the tasks' merits; −∞ for a model that gave NaN."""
        marked = [task_result for task_result in result.tasks if task_result.has_values]
        total = sum(task_result.batch.task.settings.weight * self.merit(task_result) for task_result in marked)
        mean = total / (sum(task_result.batch.task.settings.weight for task_result in marked) or 1)
        return mean if math.isfinite(mean) else -math.inf

    def fitness(self, result: Evaluation) -> float:
        return self.mean(result) - _PRICE_OF_SHORTFALL * self.shortfall(result)

    def standing(self, result: Evaluation) -> tuple[bool, float]:
        """What finalists are ordered by: meeting every floor comes first."""
        fitness = self.fitness(result)
        return math.isfinite(fitness) and not self.shortfall(result), fitness
