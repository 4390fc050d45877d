"""Holds a model's results, document by document."""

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
    """Holds some documents of one task, to be scored by its metric or by the likelihood of reference answers."""

    task: Task
    documents: tuple[Document, ...]
    by: Literal["metric", "likelihood"] = "metric"
    pseudo_labels: Mapping[Document, Reference | None] | None = None  # if given, used instead of the task's labels

    def reference(self, document: Document) -> Reference | None:
        """Returns the document's reference answer, if any, from the pseudo-labels when the batch has them."""
        return self.task.reference(document) if self.pseudo_labels is None else self.pseudo_labels[document]

    def take(self, part: slice) -> "DocumentBatch":
        """Returns the batch with only a slice of its documents."""
        return self._replace(documents=self.documents[part])


@dataclass(frozen=True)
class TaskResult:
    """Holds one model's value on each document of a batch; a value is None where the model gave NaN."""

    batch: DocumentBatch
    values: list[Any]
    written: list[Completion | None]  # generated text up to the stop string, reasoning included
    responses: list[Responses]  # as passed to the metric; empty for a document that it did not grade

    @cached_property
    def score(self) -> float:
        """Returns the task's metric over the batch or, for a likelihood batch, the mean of the values."""
        if self.batch.by == "metric":
            return self.batch.task.score(self.batch.documents, self.values)
        values = [math.nan if value is None else value for value in self.values if value is not NOT_APPLICABLE]
        return sum(values) / len(values) if values else math.nan

    @property
    def by_document(self) -> np.ndarray:
        """Returns the score of each document on its own."""
        return np.array([self.take(slice(index, index + 1)).score for index in range(len(self.values))])

    @property
    def has_values(self) -> bool:
        """Returns whether the metric applies to at least one document."""
        return any(value is not NOT_APPLICABLE for value in self.values)

    def take(self, part: slice) -> "TaskResult":
        """Returns the result for a slice of the documents."""
        return TaskResult(self.batch.take(part), self.values[part], self.written[part], self.responses[part])

    def __add__(self, more: "TaskResult") -> "TaskResult":
        batch = self.batch._replace(documents=self.batch.documents + more.batch.documents)
        return TaskResult(
            batch, self.values + more.values, self.written + more.written, self.responses + more.responses
        )


@dataclass(frozen=True)
class Evaluation:
    """Holds one model's result on each task, and the time that it took."""

    tasks: tuple[TaskResult, ...]
    seconds: float
    merge_seconds: float | None

    @property
    def scores(self) -> dict[str, float]:
        """Returns each task's score by its name."""
        return {result.batch.task.name: result.score for result in self.tasks}

    @property
    def cut_off(self) -> dict[str, float]:
        """Returns, for each generation task, the fraction of completions that reached the token limit."""
        written = {result.batch.task.name: list(filter(None, result.written)) for result in self.tasks}
        return {task: sum(each.cut_off for each in texts) / len(texts) for task, texts in written.items() if texts}

    @property
    def documents(self) -> int:
        """Returns the number of documents over all tasks."""
        return sum(len(result.values) for result in self.tasks)

    def of(self, task: Task) -> TaskResult:
        """Returns the result for the given task."""
        return next(result for result in self.tasks if result.batch.task is task)

    def take(self, part: slice) -> "Evaluation":
        """Returns the evaluation for the same slice of each task's documents, with its timings unchanged."""
        return replace(self, tasks=tuple(result.take(part) for result in self.tasks))

    def __add__(self, more: "Evaluation") -> "Evaluation":
        tasks = tuple(first + second for first, second in zip(self.tasks, more.tasks, strict=True))
        merge_seconds = self.merge_seconds and self.merge_seconds + (more.merge_seconds or 0)
        return Evaluation(tasks, self.seconds + more.seconds, merge_seconds)
