"""Scoring models on samples of documents."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from evomerge.engine.engine import Engine
from evomerge.engine.requests import Answers, Generate, Likelihood
from evomerge.errors import InputError
from evomerge.fitness.references import Reference, closeness, given_reference
from evomerge.fitness.subject import UNMARKED, Document, Subject
from evomerge.fitness.task import Task
from evomerge.merge.terms import Model

RankBy = Literal["metric", "likelihood"]


class Sample(NamedTuple):
    task: Task
    documents: tuple[Document, ...]
    by: RankBy = "metric"

    def take(self, part: slice) -> "Sample":
        return self._replace(documents=self.documents[part])


@dataclass(frozen=True)
class Marks:
    """One model's value on each document of a sample; None where it gave NaN."""

    sample: Sample
    values: list[Any]
    texts: list[str | None]  # what it wrote, where it wrote anything

    @cached_property
    def score(self) -> float:
        if self.sample.by == "metric":
            return self.sample.task.score(self.sample.documents, self.values)
        values = [math.nan if value is None else value for value in self.values if value is not UNMARKED]
        return sum(values) / len(values) if values else math.nan

    @property
    def is_marked(self) -> bool:
        return any(value is not UNMARKED for value in self.values)

    def take(self, part: slice) -> "Marks":
        return Marks(self.sample.take(part), self.values[part], self.texts[part])

    def __add__(self, more: "Marks") -> "Marks":
        sample = self.sample._replace(documents=self.sample.documents + more.sample.documents)
        return Marks(sample, self.values + more.values, self.texts + more.texts)


@dataclass(frozen=True)
class Result:
    marks: tuple[Marks, ...]
    seconds: float
    merge_seconds: float | None

    @property
    def scores(self) -> dict[str, float]:
        return {marks.sample.task.name: marks.score for marks in self.marks}

    @property
    def documents(self) -> int:
        return sum(len(marks.values) for marks in self.marks)

    def take(self, part: slice) -> "Result":
        return replace(self, marks=tuple(marks.take(part) for marks in self.marks))

    def __add__(self, more: "Result") -> "Result":
        marks = tuple(first + second for first, second in zip(self.marks, more.marks, strict=True))
        merging = self.merge_seconds and self.merge_seconds + (more.merge_seconds or 0)
        return Result(marks, self.seconds + more.seconds, merging)


def reference(task: Task, document: Document) -> Reference | None:
    if document not in task.references:
        task.references[document] = given_reference(document)
    return task.references[document]


class Evaluator:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._remembered: dict[tuple[Model, tuple[Sample, ...]], Result] = {}

    def run(self, models: Sequence[Model], samples: Sequence[Sample]) -> Iterator[Result]:
        requests = dict.fromkeys(request for sample in samples for request in _requests(sample))
        likelihoods = [request for request in requests if isinstance(request, Likelihood)]
        generations = [request for request in requests if isinstance(request, Generate)]
        # By identity, because hashing a request means reading all its tokens, and this is done for each candidate.
        places = {request: index for kind in (likelihoods, generations) for index, request in enumerate(kind)}
        place = {id(request): places[request] for sample in samples for request in _requests(sample)}
        for answers in self.engine.answer(models, likelihoods, generations):
            marks = tuple(_mark(sample, answers, place) for sample in samples)
            yield Result(marks, answers.seconds, answers.merge_seconds)

    def recall(self, models: Sequence[Model], samples: Sequence[Sample]) -> list[Result]:
        """As `run`, for the few models that are asked about again and again."""
        key = tuple(samples)
        new = [model for model in dict.fromkeys(models) if (model, key) not in self._remembered]
        for model, result in zip(new, self.run(new, samples) if new else [], strict=True):
            self._remembered[model, key] = result
            for marks in result.marks:
                if not marks.is_marked and marks.sample.by == "metric":
                    raise InputError(f"{marks.sample.task.name} reports no {marks.sample.task.metric} for any document")
        return [self._remembered[model, key] for model in models]


def _requests(sample: Sample) -> Iterator[Likelihood | Generate]:
    for document in sample.documents:
        if sample.by == "metric":
            yield from (request for requests in document.requests for request in requests)
        elif answer := reference(sample.task, document):
            yield from answer.requests


def _mark(sample: Sample, answers: Answers, place: dict[int, int]) -> Marks:
    count = len(sample.documents)
    values: list[Any] = [None] * count
    texts: list[str | None] = [None] * count
    if sample.by == "likelihood":
        for index, document in enumerate(sample.documents):
            answer = reference(sample.task, document)
            found = answers.log_likelihoods[[place[id(request)] for request in answer.requests]] if answer else None
            if answer is None or found is None:
                values[index] = UNMARKED
            elif np.isfinite(found).all():
                values[index] = closeness(answer, found)
        return Marks(sample, values, texts)

    scored = list(zip(answers.log_likelihoods.tolist(), answers.greedy.tolist(), strict=True))

    def answer_to(request: Likelihood | Generate) -> Any:
        answer = (answers.texts if isinstance(request, Generate) else scored)[place[id(request)]]
        if answer is None or (isinstance(answer, tuple) and math.isnan(answer[0])):
            raise FloatingPointError
        return answer

    try:
        responses = [document.respond(answer_to) for document in sample.documents]
    except FloatingPointError:
        return Marks(sample, values, texts)
    by_subject: dict[Subject, list[int]] = {}
    for index, document in enumerate(sample.documents):
        by_subject.setdefault(document.subject, []).append(index)
    for subject, indices in by_subject.items():
        graded = subject.grade([sample.documents[i] for i in indices], [responses[i] for i in indices])
        for index, value in zip(indices, graded, strict=True):
            first = responses[index][0][0]
            values[index], texts[index] = value, first if isinstance(first, str) else None
    return Marks(sample, values, texts)
