"""What a model scored, document by document."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from evomerge.engine.requests import Completion
from evomerge.fitness.document import Document
from evomerge.fitness.subject import UNMARKED, Responses
from evomerge.fitness.task import Task


class Sample(NamedTuple):
    task: Task
    documents: tuple[Document, ...]
    by: Literal["metric", "likelihood"] = "metric"

    def take(self, part: slice) -> "Sample":
        return self._replace(documents=self.documents[part])


@dataclass(frozen=True)
class Marks:
    """One model's value on each document of a sample; None where it gave NaN."""

    sample: Sample
    values: list[Any]
    written: list[Completion | None]  # up to the stop string, thinking included
    responses: list[Responses]  # as the metric got them; empty for a document that it did not grade

    @cached_property
    def score(self) -> float:
        if self.sample.by == "metric":
            return self.sample.task.score(self.sample.documents, self.values)
        values = [math.nan if value is None else value for value in self.values if value is not UNMARKED]
        return sum(values) / len(values) if values else math.nan

    @property
    def by_document(self) -> np.ndarray:
        return np.array([self.take(slice(index, index + 1)).score for index in range(len(self.values))])

    @property
    def is_marked(self) -> bool:
        return any(value is not UNMARKED for value in self.values)

    def take(self, part: slice) -> "Marks":
        return Marks(self.sample.take(part), self.values[part], self.written[part], self.responses[part])

    def __add__(self, more: "Marks") -> "Marks":
        sample = self.sample._replace(documents=self.sample.documents + more.sample.documents)
        return Marks(sample, self.values + more.values, self.written + more.written, self.responses + more.responses)


@dataclass(frozen=True)
class Result:
    marks: tuple[Marks, ...]
    seconds: float
    merge_seconds: float | None

    @property
    def scores(self) -> dict[str, float]:
        return {marks.sample.task.name: marks.score for marks in self.marks}

    @property
    def cut_off(self) -> dict[str, float]:
        """For each task with written answers, the share that reached the token limit."""
        written = {marks.sample.task.name: list(filter(None, marks.written)) for marks in self.marks}
        return {task: sum(each.cut_off for each in texts) / len(texts) for task, texts in written.items() if texts}

    @property
    def documents(self) -> int:
        return sum(len(marks.values) for marks in self.marks)

    def of(self, task: Task) -> Marks:
        return next(marks for marks in self.marks if marks.sample.task is task)

    def take(self, part: slice) -> "Result":
        return replace(self, marks=tuple(marks.take(part) for marks in self.marks))

    def __add__(self, more: "Result") -> "Result":
        marks = tuple(first + second for first, second in zip(self.marks, more.marks, strict=True))
        merging = self.merge_seconds and self.merge_seconds + (more.merge_seconds or 0)
        return Result(marks, self.seconds + more.seconds, merging)
