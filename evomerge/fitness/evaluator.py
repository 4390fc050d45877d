"""Scoring models on samples of documents."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from evomerge.engine.journal import Journal
from evomerge.engine.requests import Answers, Completion, Generate, Likelihood
from evomerge.errors import InputError
from evomerge.fitness.encoding import Encoder
from evomerge.fitness.marks import Marks, Result, Sample
from evomerge.fitness.references import closeness
from evomerge.fitness.reward import in_background
from evomerge.fitness.subject import UNMARKED, Subject
from evomerge.merge.terms import Model

Request = Likelihood | Generate


class Evaluator:
    def __init__(self, journal: Journal) -> None:
        self.journal = journal
        self._remembered: dict[tuple[Model, tuple[Sample, ...], Encoder | None], Result] = {}

    def run(
        self, models: Sequence[Model], samples: Sequence[Sample], encoder: Encoder | None = None
    ) -> Iterator[Result]:
        """`encoder` is a source's own, where that differs from the result's."""
        asked = [request for sample in samples for request in _requests(sample, encoder)]
        likelihoods = [request for request in dict.fromkeys(asked) if isinstance(request, Likelihood)]
        generations = [request for request in dict.fromkeys(asked) if isinstance(request, Generate)]
        places = {request: index for kind in (likelihoods, generations) for index, request in enumerate(kind)}
        # By identity, because hashing a request means reading all its tokens, and this is done for each candidate.
        place = {id(request): places[request] for request in asked}
        has_reward = any(sample.task.settings.reward and sample.by == "metric" for sample in samples)

        # A reward may wait long on a judge, so it works in a thread while the next model answers. Other metrics stay
        # on this one, because some use signals for their time limits.
        waiting: list[Callable[[], Result]] = []
        for answers in self.journal.answer(models, likelihoods, generations):
            parts: list[Callable[[], Marks]] = []
            for sample in samples:
                mark = partial(self._mark, sample, answers, place, encoder)
                parts.append(in_background(mark).result if sample.task.settings.reward else mark)
            waiting.append(partial(_result, parts, answers))
            if len(waiting) > has_reward:
                yield waiting.pop(0)()
        yield from (finish() for finish in waiting)

    def recall(
        self, models: Sequence[Model], samples: Sequence[Sample], encoder: Encoder | None = None
    ) -> list[Result]:
        """As `run`, for the few models that are asked about again and again."""
        key = tuple(samples), encoder
        new = [model for model in dict.fromkeys(models) if (model, *key) not in self._remembered]
        for model, result in zip(new, self.run(new, samples, encoder) if new else [], strict=True):
            self._remembered[model, *key] = result
            for marks in result.marks:
                if not marks.is_marked and marks.sample.by == "metric":
                    raise InputError(f"{marks.sample.task.name} reports no {marks.sample.task.metric} for any document")
        return [self._remembered[model, *key] for model in models]

    def _mark(self, sample: Sample, answers: Answers, place: dict[int, int], encoder: Encoder | None) -> Marks:
        documents = sample.documents
        values: list[Any] = [None] * len(documents)
        written: list[Completion | None] = [None] * len(documents)
        if sample.by == "likelihood":
            values = [_closeness(sample.task.reference(each), answers, place) for each in documents]
            return Marks(sample, values, written, [[]] * len(documents))
        scored = list(zip(answers.log_likelihoods.tolist(), answers.greedy.tolist(), strict=True))
        texts = answers.texts

        def answer_to(request: Request) -> Any:
            answer = (texts if isinstance(request, Generate) else scored)[place[id(request)]]
            if answer is None or (isinstance(answer, tuple) and math.isnan(answer[0])):
                raise FloatingPointError
            return answer

        try:
            responses = [document.respond(answer_to, encoder) for document in documents]
        except FloatingPointError:
            return Marks(sample, values, written, [[]] * len(documents))
        by_subject: dict[Subject, list[int]] = {}
        for index, document in enumerate(documents):
            by_subject.setdefault(document.subject, []).append(index)
            if isinstance(response := responses[index][0][0], str):
                request = document.requests(encoder)[0][0]
                completion, think_end = answers.completions[place[id(request)]], document.subject.settings.think_end
                written[index] = _up_to(completion, response, think_end)
                if document.subject.is_own and completion and _is_still_thinking(completion, think_end):
                    responses[index] = [[""]]
        for subject, indices in by_subject.items():
            instances = [documents[index].instances for index in indices]
            graded = subject.grade(instances, [responses[index] for index in indices], self.journal.memo)
            for index, value in zip(indices, graded, strict=True):
                values[index] = value
        return Marks(sample, values, written, responses)


def _requests(sample: Sample, encoder: Encoder | None) -> Iterator[Request]:
    for document in sample.documents:
        if sample.by == "metric":
            yield from (request for requests in document.requests(encoder) for request in requests)
        elif reference := sample.task.reference(document):
            yield from reference.requests


def _result(parts: Sequence[Callable[[], Marks]], answers: Answers) -> Result:
    return Result(tuple(part() for part in parts), answers.seconds, answers.merge_seconds)


def _closeness(reference: Any, answers: Answers, place: dict[int, int]) -> Any:
    if reference is None:
        return UNMARKED
    found = answers.log_likelihoods[[place[id(request)] for request in reference.requests]]
    return closeness(reference, found) if np.isfinite(found).all() else None


def _is_still_thinking(completion: Completion, think_end: str | None) -> bool:
    """Such a model gave no answer, even if its thoughts end in the right number."""
    return completion.cut_off and think_end is not None and think_end not in completion.text


def _up_to(completion: Completion | None, response: str, think_end: str | None) -> Completion | None:
    if completion is None:
        return None
    after_thought = completion.text.rpartition(think_end)[2] if think_end else completion.text
    start = len(completion.text) - len(after_thought) + after_thought.index(response)
    return completion._replace(text=completion.text[: start + len(response)])
