"""Decides on the holdout whether the winning merge beats every model that the user could ship instead."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import starmap
from typing import Literal, NamedTuple

from evomerge.errors import InputError
from evomerge.fitness.examples import Comparison, compare_documents
from evomerge.fitness.objective import Objective
from evomerge.fitness.results import Evaluation
from evomerge.fitness.settings import SourceFloor
from evomerge.fitness.significance import Estimate, Jackknife
from evomerge.fitness.task import Task

EQUIVALENCE = 0.05  # "no different" needs the whole interval to lie within this much fitness of zero
Outcome = Literal["better", "no different", "worse", "inconclusive"]
Status = Literal["held", "missed", "cannot tell"]


class NotFinite(InputError):
    """Signals that the model to be judged has a score that is NaN or infinite."""


class Difference(NamedTuple):
    """Holds the winner's score minus a rival's, with a paired 95% confidence interval."""

    mean: float
    low: float
    high: float


@dataclass(frozen=True)
class ModelScores:
    """Holds one model's row in the table of holdout results."""

    name: str
    scores: dict[str, float]
    cut_off: dict[str, float]
    fitness: float
    intervals: dict[str, tuple[float, float]]  # unpaired 95% interval of each task's score
    fitness_interval: tuple[float, float]
    differences: dict[str, Difference]  # by task; empty in the winner's own row
    overall: Difference | None
    missed_floors: list[str]  # the tasks on which it is significantly worse than the floor


@dataclass(frozen=True)
class Floor:
    """Holds the winner's score on a task that has a floor (`at_least`), and whether it meets that floor."""

    task: str
    floor: float
    score: float
    low: float
    high: float
    status: Status
    holds: bool


@dataclass(frozen=True)
class Verdict:
    """Holds the outcome of the holdout comparison, as a label and in sentences, with the scores behind it."""

    word: Outcome
    sentence: str
    winner: ModelScores
    rivals: list[ModelScores]
    floors: list[Floor]
    metrics: dict[str, str]
    documents: dict[str, int]
    truncated: dict[str, int]  # number of prompts truncated to fit the context, by task
    best_rival: str
    duels: dict[str, Comparison]  # per-document comparison with the best rival, by task
    plain_on_selection: dict[str, dict[str, float]]  # the scores by which the best plain merge was chosen


def compute_verdict(
    winner: Evaluation, rivals: Mapping[str, Evaluation], plain: Mapping[str, Evaluation], objective: Objective
) -> Verdict:
    """Compares the winner with its rivals on the holdout, and raises if a score of the winner is not finite.

    `plain` holds the results of the plain (unsearched) merges on the selection documents.
    """
    for task, score in winner.scores.items():
        if not math.isfinite(score):
            raise NotFinite(
                f"the search failed: its winner scores {score} on the held-out documents of {task}, so no model is "
                "written. A source may hold NaN or infinity, or overflow in the output's dtype"
            )
    evidence = _Evidence(winner, rivals, objective)
    merge = replace(evidence.row("merge", winner), differences={}, overall=None)
    rows = [evidence.row(name, result) for name, result in rivals.items()]
    floors = [evidence.floor(task) for task in objective.floors]
    finite = [row for row in rows if math.isfinite(row.fitness)]
    alternatives = [row for row in finite if not row.missed_floors]
    best = max(alternatives or rows, key=lambda row: row.fitness)
    word, headline = evidence.conclusion(merge, alternatives, best)
    sentences = [
        headline,
        *evidence.losses(rivals.keys() - plain.keys()),
        *map(_about_floor, floors),
        *(
            f"{row.name} is no alternative, because it misses the floor on {' and '.join(row.missed_floors)}."
            for row in finite
            if row.missed_floors and (row.fitness > best.fitness or not alternatives)
        ),
    ]
    batches = [task_result.batch for task_result in winner.tasks]
    return Verdict(
        word, " ".join(sentences), merge, rows, floors,
        metrics={each.task.name: each.task.metric for each in batches},
        documents={each.task.name: len(each.documents) for each in batches},
        truncated={each.task.name: sum(document.is_truncated for document in each.documents) for each in batches},
        best_rival=best.name,
        duels={
            each.task.name: compare_documents(winner.of(each.task), rivals[best.name].of(each.task)) for each in batches
        },
        plain_on_selection={name: result.scores for name, result in plain.items()},
    )  # fmt: skip


def compare_models(evaluations: Mapping[str, Evaluation]) -> list[ModelScores]:
    """Returns a row for each model, with the first one's lead over each of the others on the same documents."""
    first, *_ = evaluations.values()
    objective = Objective([result.batch.task for result in first.tasks], evaluations, has_floors=False)
    head, *rest = starmap(_Evidence(first, evaluations, objective).row, evaluations.items())
    return [replace(head, differences={}, overall=None), *rest]


class _Evidence:
    """Computes the jackknife estimates behind a verdict, and draws the conclusion from them."""

    def __init__(self, winner: Evaluation, rivals: Mapping[str, Evaluation], objective: Objective) -> None:
        self._winner, self._rivals, self._objective = winner, rivals, objective
        self._tasks, self._jackknife = [task_result.batch.task for task_result in winner.tasks], Jackknife(winner)
        total = sum(task.settings.weight for task in self._tasks)

        def share_of_fitness(task: Task, score: float) -> float:
            return task.settings.weight / total * objective.utility(task, score)

        self._fitness = {task: partial(share_of_fitness, task) for task in self._tasks if task.settings.weight}

    def row(self, name: str, result: Evaluation) -> ModelScores:
        """Returns one model's scores and intervals, with the winner's lead over it."""
        return ModelScores(
            name, result.scores, result.cut_off, self._objective.mean(result),
            intervals={task.name: self._score(task, result).interval() for task in self._tasks},
            fitness_interval=self._jackknife.estimate(self._fitness, result).interval(),
            differences={task.name: _difference(self._score(task, self._winner, result)) for task in self._tasks},
            overall=_difference(self._lead(result)),
            missed_floors=[task.name for task in self._objective.floors if self._status(task, result) == "missed"],
        )  # fmt: skip

    def floor(self, task: Task) -> Floor:
        """Returns how the winner's score compares with the task's floor."""
        score, status = self._score(task, self._winner), self._status(task, self._winner)
        floor = self._winner.scores[task.name] - task.sign * self._margin(task, self._winner).mean
        return Floor(task.name, round(floor, 12), score.mean, *score.interval(), status, status == "held")

    def conclusion(self, merge: ModelScores, alternatives: list[ModelScores], best: ModelScores) -> tuple[Outcome, str]:
        """Returns the verdict's label and first sentence. `alternatives` are the rivals that miss no floor."""
        floors = self._objective.floors
        if merge.missed_floors:
            missed = f"misses the floor on {' and '.join(merge.missed_floors)}"
            for row in sorted(alternatives, key=lambda row: -row.fitness):
                if all(self._status(task, self._rivals[row.name]) == "held" for task in floors):
                    return (
                        "worse",
                        f"On the holdout, the merge is worse than {row.name}: unlike that model, it {missed}.",
                    )
            return "inconclusive", f"The holdout is inconclusive: the merge {missed}, and no model is shown to keep it."
        is_under = any(self._margin(task, self._winner).mean < 0 for task in floors)
        if not alternatives and not is_under and math.isfinite(best.fitness):
            return "better", "On the holdout, the merge is better: every other model misses a floor."

        # "Better" must hold against every alternative. "Worse" needs only one, so it gets a Bonferroni correction.
        leads = {row.name: self._lead(self._rivals[row.name]) for row in alternatives or [best]}
        ahead = [row for row in alternatives if leads[row.name].interval(len(leads))[1] < 0]
        unbeaten = [row for row in alternatives or [best] if not leads[row.name].interval()[0] > 0]
        unknown = [row for row in unbeaten if not math.isfinite(leads[row.name].error)]
        rival = max(ahead or unknown or unbeaten or [best], key=lambda row: row.fitness)
        lead, (low, high) = leads[rival.name], leads[rival.name].interval()
        named = f"the best alternative ({rival.name})" if rival is best else rival.name
        figures = f"fitness {merge.fitness:.3f} against {rival.fitness:.3f}"
        if not math.isfinite(lead.error):
            return (
                "inconclusive",
                f"The holdout is inconclusive: it has too little to compare the merge with {named} by: {figures}.",
            )
        figures += f", a difference of {lead.mean:+.3f} (95% interval {low:+.3f} to {high:+.3f})."
        if ahead:
            return "worse", f"On the holdout, the merge is worse than {named}: {figures}"
        if is_under:
            return "inconclusive", f"The holdout is inconclusive: the merge is under a floor. Beside {named}, {figures}"
        if not unbeaten:
            return "better", f"On the holdout, the merge is better than {named}: {figures}"
        if rival is best and max(-low, high) <= EQUIVALENCE:
            return "no different", f"On the holdout, the merge is no different from {named}: {figures}"
        return "inconclusive", f"The holdout is inconclusive: it cannot tell the merge from {named}: {figures}"

    def losses(self, sources: Collection[str]) -> Iterator[str]:
        """Yields a sentence for each task on which the winner is significantly behind that task's best source."""
        for task in self._tasks:
            scores = {name: each.scores[task.name] for name, each in self._rivals.items() if name in sources}
            normalized_scores = {name: task.sign * score for name, score in scores.items() if math.isfinite(score)}
            best = max(normalized_scores, key=normalized_scores.__getitem__, default=None)
            if best and all(
                task.sign * end < 0 for end in self._score(task, self._winner, self._rivals[best]).interval()
            ):
                ours = self._winner.scores[task.name]
                yield f"On {task.name} it is clearly behind {best}: {ours:.3f} against {scores[best]:.3f}."

    def _score(self, task: Task, result: Evaluation, less: Evaluation | None = None) -> Estimate:
        return self._jackknife.estimate({task: float}, result, less)

    def _lead(self, rival: Evaluation) -> Estimate:
        return self._jackknife.estimate(self._fitness, self._winner, rival)

    def _margin(self, task: Task, result: Evaluation) -> Estimate:
        """Estimates by how much the score clears its floor, as a paired difference if the floor is a source's score."""
        floor = task.settings.at_least
        if isinstance(floor, SourceFloor):
            lead = self._score(task, result, self._rivals[floor.source])
            return lead.shifted_to(round(task.sign * lead.mean + floor.minus, 12))
        score = self._score(task, result)
        return score.shifted_to(round(task.sign * (score.mean - self._objective.floors[task]), 12))

    def _status(self, task: Task, result: Evaluation) -> Status:
        low, high = self._margin(task, result).interval()
        return "held" if low >= 0 else "missed" if high < 0 else "cannot tell"


def _difference(estimate: Estimate) -> Difference:
    return Difference(estimate.mean, *estimate.interval())


def _about_floor(floor: Floor) -> str:
    named = f"floor of {floor.floor:.3f} on {floor.task}"
    said = {
        "held": f"The {named} holds",
        "missed": f"The {named} is missed",
        "cannot tell": f"The holdout cannot tell whether the {named} is kept",
    }
    interval = f" (95% interval {floor.low:.3f} to {floor.high:.3f})" if math.isfinite(floor.low) else ""
    return f"{said[floor.status]}: {floor.score:.3f}{interval}."
