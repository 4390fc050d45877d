"""Scores models on batches of documents."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from lm_eval.models.utils import postprocess_generated_text

from evomerge.engine.requests import (
    RESPONSE_TYPES,
    Completion,
    FitRequest,
    FitResult,
    Gradient,
    GradientRequest,
    LoglikelihoodRequest,
    ModelOutput,
    Request,
    Tokens,
)
from evomerge.errors import InputError
from evomerge.fitness.lm_eval_task import NOT_APPLICABLE, LmEvalTask
from evomerge.fitness.references import Reference, likelihood_score
from evomerge.fitness.results import DocumentBatch, Evaluation, TaskResult
from evomerge.fitness.reward import in_background
from evomerge.fitness.tokenization import RequestTokenizer
from evomerge.merge.lazy import LazyModel
from evomerge.runtime.result_cache import ResultCache
from evomerge.runtime.sqlite_cache import SqliteCache

_ENOUGH_TO_TELL = 8  # answers
Respond = Callable[[Request], Any]  # one model's response to a request


class Baseline(NamedTuple):
    """Holds a source model as it was published, with the request tokenizer to evaluate it with."""

    model: LazyModel
    tokenizer: RequestTokenizer | None  # None if the merged model's request tokenizer serves


class Evaluator:
    """Turns documents into requests, runs them through the result cache, and grades the responses."""

    def __init__(
        self, results: ResultCache, rewards: SqliteCache, teachers: Mapping[str, Baseline] | None = None
    ) -> None:
        """Takes as `teachers` the sources that tasks of prompts alone may name."""
        self._results, self._rewards, self._teachers = results, rewards, teachers or {}

    def generate(self, model: LazyModel, requests: Sequence[Request]) -> list[Completion | None]:
        """Returns the model's completion of each generation request, or None where it gave NaN."""
        if not (distinct := list(dict.fromkeys(requests))):
            return []
        (output,) = self._results.outputs([model], distinct)
        completions = dict(zip(distinct, output.responses, strict=True))
        return [each if isinstance(each := completions[request], Completion) else None for request in requests]

    def tokens_per_second(self, model: LazyModel, prompts: Sequence[Tokens]) -> float:
        """Returns how fast the model reads these prompts, without the time that it takes to merge."""
        requests = [LoglikelihoodRequest(prompt, 1) for prompt in dict.fromkeys(prompts)]
        (output,) = self._results.outputs([model], requests)
        return sum(each.length for each in requests) / (output.seconds - (output.merge_seconds or 0))

    def ask_teacher(self, batch: DocumentBatch) -> None:
        """Has the teacher of a task of prompts alone answer those of the documents that it has not answered yet."""
        settings = batch.task.settings
        asked = [each for each in batch.documents if not each.teachers_answer] if settings.is_prompts_only else []
        if not asked:
            return
        model, tokenizer = self._teachers[str(settings.teacher)]
        answers = self.generate(model, requests := [document.requests(tokenizer)[0][0] for document in asked])
        for document, answer in zip(asked, answers, strict=True):
            if answer is None:
                raise InputError(f"the teacher '{settings.teacher}' gives NaN on {document.place}")
            document.teachers_answer = answer
        stops = list(getattr(requests[0], "stops", ()))
        texts = (postprocess_generated_text(each.text, stops, None) for each in answers if each)
        if len(asked) >= _ENOUGH_TO_TELL and not any(map(str.strip, texts)):
            raise InputError(
                f"on {batch.task.name}, the teacher '{settings.teacher}' writes nothing before it stops. Word the "
                "prompt as it was trained or, for answers of several lines, set `generation: {until: []}`"
            )

    def fit(self, model: LazyModel, teachers: Sequence[LazyModel], request: FitRequest) -> FitResult:
        """Returns corrections that bring the model closer to the teacher of each of the request's tasks."""
        return self._results.fit(model, teachers, request)

    def evaluate(
        self,
        models: Sequence[LazyModel],
        batches: Sequence[DocumentBatch],
        tokenizer: RequestTokenizer | None = None,
        are_candidates: bool = False,
    ) -> Iterator[Evaluation]:
        """Yields each model's evaluation, in order.

        `tokenizer` is a source model's own request tokenizer, for when that differs from the merged model's.
        With `are_candidates`, earlier candidates' answers are drafts for speculative decoding.
        """
        requested, distinct = self._requests(batches, tokenizer)
        indices = {request: index for index, request in enumerate(distinct)}
        # Keyed by id(), because hashing a request reads all its tokens, and the lookup is repeated for each model.
        index_by_id = {id(request): indices[request] for request in requested}
        has_reward = any(batch.task.settings.reward and batch.by == "metric" for batch in batches)

        # A reward may wait long on an LLM judge, so it runs in a background thread during the next model's inference.
        # Other metrics stay on this thread, because some use signals for their timeouts.
        waiting: list[Callable[[], Evaluation]] = []
        for output in self._results.outputs(models, distinct, are_candidates):
            parts: list[Callable[[], TaskResult]] = []
            for batch in batches:
                grade = partial(self._grade, batch, partial(_response, output, index_by_id), tokenizer)
                parts.append(in_background(grade).result if batch.task.settings.reward else grade)
            waiting.append(partial(_evaluation, parts, output))
            if len(waiting) > (1 if has_reward else 0):
                yield waiting.pop(0)()
        yield from (finish() for finish in waiting)

    def anticipate(
        self, groups: Mapping[RequestTokenizer | None, Sequence[LazyModel]], batches: Sequence[DocumentBatch]
    ) -> None:
        """Lets idle workers run these models ahead of time. The responses wait in the cache until `evaluate` asks."""
        self._results.anticipate((models, self._requests(batches, own)[1]) for own, models in groups.items())

    def _requests(
        self, batches: Sequence[DocumentBatch], tokenizer: RequestTokenizer | None
    ) -> tuple[list[Request], list[Request]]:
        """Returns all the batches' requests, and the distinct ones by kind."""
        for batch in batches:
            self.ask_teacher(batch)
        requested = [request for batch in batches for request in _requests(batch, tokenizer)]
        return requested, [each for kind in RESPONSE_TYPES for each in dict.fromkeys(requested) if type(each) is kind]

    def gradient(self, model: LazyModel, references: Sequence[tuple[Reference, float]], planned_steps: int) -> Gradient:
        """Returns the gradient of a weighted sum of the references' log-likelihoods."""
        requests = [request for reference, _ in references for request in reference.requests]
        return self._results.gradient(
            model, GradientRequest(requests, partial(_weighted_sum, references), planned_steps)
        )

    def _grade(self, batch: DocumentBatch, respond: Respond, tokenizer: RequestTokenizer | None) -> TaskResult:
        documents = batch.documents
        values: list[Any] = [None] * len(documents)
        written: list[Completion | None] = [None] * len(documents)
        if batch.by == "likelihood":
            values = [_closeness(batch.reference(document), respond) for document in documents]
            return TaskResult(batch, values, written, [[]] * len(documents))
        try:
            if batch.task.settings.is_prompts_only:
                requests = (batch.task.teachers_request(document, tokenizer) for document in documents)
                return TaskResult(
                    batch, [1 - respond(each).misses / each.scored for each in requests], written, [[]] * len(documents)
                )
            responses = [document.respond(respond, tokenizer) for document in documents]
        except FloatingPointError:
            return TaskResult(batch, values, written, [[]] * len(documents))
        by_lm_task: dict[LmEvalTask, list[int]] = {}
        for index, document in enumerate(documents):
            by_lm_task.setdefault(lm_task := document.lm_task, []).append(index)
            if isinstance(text := responses[index][0][0], str):
                completion, think_end = respond(document.requests(tokenizer)[0][0]), lm_task.settings.think_end
                written[index] = _up_to_the_stop(completion, text, think_end)
                if lm_task.is_from_file and _is_still_thinking(completion, think_end):
                    responses[index] = [[""]]
        for lm_task, indices in by_lm_task.items():
            instances = [documents[index].instances for index in indices]
            graded = lm_task.grade(instances, [responses[index] for index in indices], self._rewards)
            for index, value in zip(indices, graded, strict=True):
                values[index] = value
        return TaskResult(batch, values, written, responses)


def _requests(batch: DocumentBatch, tokenizer: RequestTokenizer | None) -> Iterator[Request]:
    for document in batch.documents:
        if batch.by == "metric" and batch.task.settings.is_prompts_only:
            yield batch.task.teachers_request(document, tokenizer)
        elif batch.by == "metric":
            yield from (request for requests in document.requests(tokenizer) for request in requests)
        elif reference := batch.reference(document):
            yield from reference.requests


def _response(output: ModelOutput, index_by_id: dict[int, int], request: Request) -> Any:
    if (response := output.responses[index_by_id[id(request)]]) is None:
        raise FloatingPointError  # the model gave NaN
    return response


def _evaluation(parts: Sequence[Callable[[], TaskResult]], output: ModelOutput) -> Evaluation:
    return Evaluation(tuple(part() for part in parts), output.seconds, output.merge_seconds)


def _closeness(reference: Reference | None, respond: Respond) -> Any:
    """Returns a document's likelihood score: NOT_APPLICABLE without a reference, None if it is not finite."""
    if reference is None:
        return NOT_APPLICABLE
    try:
        values = [respond(request).value for request in reference.requests]
    except FloatingPointError:
        return None
    return likelihood_score(reference, np.array(values)) if all(map(math.isfinite, values)) else None


def _weighted_sum(references: Sequence[tuple[Reference, float]], values: np.ndarray) -> tuple[float, np.ndarray]:
    """Returns the weighted sum of the references' values, and its gradient in the requests' log-likelihoods."""
    parts = np.split(values, np.cumsum([len(reference.requests) for reference, _ in references])[:-1])
    with np.errstate(invalid="ignore"):
        measured = [(weight, *each.measure(part)) for (each, weight), part in zip(references, parts, strict=True)]
    total = sum(weight * value for weight, value, _ in measured)
    return total, np.concatenate([weight * grads for weight, _, grads in measured])


def _is_still_thinking(completion: Completion, think_end: str | None) -> bool:
    """Returns whether the token limit fell inside the reasoning, which is no answer whatever it ends in."""
    return completion.cut_off and think_end is not None and think_end not in completion.text


def _up_to_the_stop(completion: Completion, answer: str, think_end: str | None) -> Completion:
    """Returns the completion with its reasoning, but without the text that follows the answer."""
    after_thought = completion.text.rpartition(think_end)[2] if think_end else completion.text
    start = len(completion.text) - len(after_thought) + after_thought.index(answer)
    return completion._replace(text=completion.text[: start + len(answer)])
