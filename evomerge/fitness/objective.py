"""Several tasks' scores as one number to maximise."""

import math
from collections.abc import Mapping, Sequence

from evomerge.fitness.marks import Marks, Result
from evomerge.fitness.settings import SourceFloor
from evomerge.fitness.task import Task

_PRICE_OF_SHORTFALL = 2.0


class Objective:
    def __init__(self, tasks: Sequence[Task], baselines: Mapping[str, Result]) -> None:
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

    def merit(self, marks: Marks) -> float:
        return marks.score if marks.sample.by == "likelihood" else self.utility(marks.sample.task, marks.score)

    def shortfall(self, result: Result) -> float:
        """How far below their floors the scores are, added up."""
        floored = [marks for marks in result.marks if marks.sample.task in self.floors and marks.sample.by == "metric"]
        return sum(max(0.0, -self.margin(marks)) for marks in floored)

    def margin(self, marks: Marks) -> float:
        task = marks.sample.task
        return round(self.merit(marks) - self.utility(task, self.floors[task]), 12)

    def mean(self, result: Result) -> float:
        """The weighted mean of the tasks' merits; −∞ for a model that gave NaN."""
        marked = [marks for marks in result.marks if marks.is_marked]
        total = sum(marks.sample.task.settings.weight * self.merit(marks) for marks in marked)
        mean = total / (sum(marks.sample.task.settings.weight for marks in marked) or 1)
        return mean if math.isfinite(mean) else -math.inf

    def fitness(self, result: Result) -> float:
        return self.mean(result) - _PRICE_OF_SHORTFALL * self.shortfall(result)

    def standing(self, result: Result) -> tuple[bool, float]:
        """What finalists are ordered by: meeting every floor comes first."""
        fitness = self.fitness(result)
        return math.isfinite(fitness) and not self.shortfall(result), fitness
