"""What a model scored, document by document."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from evomerge.engine.requests import Completion
from evomerge.fitness.document import Document
from evomerge.fitness.lm_eval_task import NOT_APPLICABLE, Responses
from evomerge.fitness.references import Reference
from evomerge.fitness.task import Task


class DocumentBatch(NamedTuple):
    task: Task
    documents: tuple[Document, ...]
    by: Literal["metric", "likelihood"] = "metric"
    pseudo_labels: Mapping[Document, Reference | None] | None = None  # these take the place of the task's references

    def reference(self, document: Document) -> Reference | None:
        """Returns the answer whose likelihood stands for the document, if it has one."""
        return self.task.reference(document) if self.pseudo_labels is None else self.pseudo_labels[document]

    def take(self, part: slice) -> "DocumentBatch":
        return self._replace(documents=self.documents[part])


@dataclass(frozen=True)
class TaskResult:
    """One model's value on each document of a sample; None where it gave NaN."""

    batch: DocumentBatch
    values: list[Any]
    written: list[Completion | None]  # up to the stop string, thinking included
    responses: list[Responses]  # as the metric got them; empty for a document that it did not grade

    @cached_property
    def score(self) -> float:
        if self.batch.by == "metric":
            return self.batch.task.score(self.batch.documents, self.values)
        values = [math.nan if value is None else value for value in self.values if value is not NOT_APPLICABLE]
        return sum(values) / len(values) if values else math.nan

    @property
    def by_document(self) -> np.ndarray:
        return np.array([self.take(slice(index, index + 1)).score for index in range(len(self.values))])

    @property
    def has_values(self) -> bool:
        return any(value is not NOT_APPLICABLE for value in self.values)

    def take(self, part: slice) -> "TaskResult":
        return TaskResult(self.batch.take(part), self.values[part], self.written[part], self.responses[part])

    def __add__(self, more: "TaskResult") -> "TaskResult":
        batch = self.batch._replace(documents=self.batch.documents + more.batch.documents)
        return TaskResult(
            batch, self.values + more.values, self.written + more.written, self.responses + more.responses
        )


@dataclass(frozen=True)
class Evaluation:
    tasks: tuple[TaskResult, ...]
    seconds: float
    merge_seconds: float | None

    @property
    def scores(self) -> dict[str, float]:
        return {result.batch.task.name: result.score for result in self.tasks}

    @property
    def cut_off(self) -> dict[str, float]:
        """For each task with written answers, the share that reached the token limit."""
        written = {result.batch.task.name: list(filter(None, result.written)) for result in self.tasks}
        return {task: sum(each.cut_off for each in texts) / len(texts) for task, texts in written.items() if texts}

    @property
    def documents(self) -> int:
        return sum(len(result.values) for result in self.tasks)

    def of(self, task: Task) -> TaskResult:
        return next(result for result in self.tasks if result.batch.task is task)

    def take(self, part: slice) -> "Evaluation":
        return replace(self, tasks=tuple(result.take(part) for result in self.tasks))

    def __add__(self, more: "Evaluation") -> "Evaluation":
        result = tuple(first + second for first, second in zip(self.tasks, more.tasks, strict=True))
        merging = self.merge_seconds and self.merge_seconds + (more.merge_seconds or 0)
        return Evaluation(result, self.seconds + more.seconds, merging)
