"""Combines several tasks' scores into one number to maximise."""

import math
from collections.abc import Mapping, Sequence

from evomerge.fitness.results import Evaluation, TaskResult
from evomerge.fitness.settings import SourceFloor
from evomerge.fitness.significance import is_proportion
from evomerge.fitness.task import Task

_SHORTFALL_PENALTY = 2.0


class Objective:
    """Turns an evaluation into a fitness: the weighted mean of normalised scores, less a penalty for missed floors."""

    def __init__(self, tasks: Sequence[Task], baselines: Mapping[str, Evaluation], has_floors: bool = True) -> None:
        """Takes the source models' metric results as `baselines`. The best of them sets each task's scale."""
        self._anchors: dict[Task, float] = {}
        self.floors: dict[Task, float] = {}
        for task in tasks:
            scores = {name: result.scores[task.name] for name, result in baselines.items()}
            finite = [score for score in scores.values() if math.isfinite(score)]
            self._anchors[task] = max(finite, key=lambda score: task.sign * score, default=1.0)
            floor = task.settings.at_least
            if floor is not None and has_floors:
                relative = isinstance(floor, SourceFloor)
                self.floors[task] = scores[floor.source] - task.sign * floor.minus if relative else floor  # type: ignore[union-attr,assignment]

    def utility(self, task: Task, score: float) -> float:
        """Returns the score normalised to a scale like an accuracy's, higher being better. An accuracy is unchanged."""
        anchor = self._anchors[task]
        if task.sign < 0 and anchor > 0:
            return 2 * anchor / (anchor + max(score, 0))  # 1 at the best source, and 0 however large a perplexity gets
        return task.sign * score / max(1.0, abs(anchor))

    def normalized_score(self, task_result: TaskResult) -> float:
        """Returns a task result's normalised score: its utility, or the score itself for a likelihood batch."""
        return (
            task_result.score
            if task_result.batch.by == "likelihood"
            else self.utility(task_result.batch.task, task_result.score)
        )

    def normalized_scores(self, evaluation: Evaluation) -> list[float]:
        """Returns the normalised score of each task that has a weight; these are the axes of the Pareto front."""
        return [self.normalized_score(result) for result in evaluation.tasks if result.batch.task.settings.weight]

    def shortfall(self, result: Evaluation) -> float:
        """Returns the total by which the normalised metric scores fall below their floors."""
        floored = [
            task_result
            for task_result in result.tasks
            if task_result.batch.task in self.floors and task_result.batch.by == "metric"
        ]
        return sum(max(0.0, -self.margin(task_result)) for task_result in floored)

    def margin(self, task_result: TaskResult) -> float:
        """Returns the normalised score minus the normalised floor, which is negative if the floor is missed."""
        task = task_result.batch.task
        return round(self.normalized_score(task_result) - self.utility(task, self.floors[task]), 12)

    def mean(self, result: Evaluation) -> float:
        """Returns the weighted mean of the tasks' normalised scores, or −∞ for a model that gave NaN."""
        scored = [task_result for task_result in result.tasks if task_result.has_values]
        total = sum(
            task_result.batch.task.settings.weight * self.normalized_score(task_result) for task_result in scored
        )
        mean = total / (sum(task_result.batch.task.settings.weight for task_result in scored) or 1)
        return mean if math.isfinite(mean) else -math.inf

    def fitness(self, result: Evaluation) -> float:
        """Returns the weighted mean minus the penalty for missed floors, which is what the search maximises."""
        return self.mean(result) - _SHORTFALL_PENALTY * self.shortfall(result)

    def headroom(self, result: Evaluation) -> float:
        """Returns the most that any model could gain on these documents, which is infinite if a score has no top."""
        is_bounded = all(
            each.batch.task.sign > 0 and not each.batch.task.settings.reward and is_proportion(each) and each.score <= 1
            for each in result.tasks
        )
        return 1 - self.fitness(result) if is_bounded and not self.shortfall(result) else math.inf

    def rank_key(self, result: Evaluation) -> tuple[bool, float]:
        """Returns the sort key for finalists: first whether every floor is met, then the fitness."""
        fitness = self.fitness(result)
        return math.isfinite(fitness) and not self.shortfall(result), fitness
