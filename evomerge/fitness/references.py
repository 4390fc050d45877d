"""Builds reference answers for documents, so that models can be ranked by the likelihood that they give them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from evomerge.engine.requests import Completion, GenerateRequest, LoglikelihoodRequest
from evomerge.fitness.document import Document
from evomerge.fitness.lm_eval_task import NOT_APPLICABLE, Responses
from evomerge.fitness.tokenization import RequestTokenizer

# Log-likelihood is averaged per token, so that long answers do not outweigh short ones, but over at least this many.
_MIN_TOKENS = 4


class TextReference(NamedTuple):
    """Holds the requests that score a reference text by its log-likelihood per token."""

    requests: tuple[LoglikelihoodRequest, ...]

    def measure(self, log_likelihoods: np.ndarray) -> tuple[float, np.ndarray]:
        """Returns the log-likelihood per token, and its gradient with respect to each request's log-likelihood."""
        tokens = max(_MIN_TOKENS, sum(request.scored for request in self.requests))
        return float(log_likelihoods.sum()) / tokens, np.full(len(self.requests), 1 / tokens)


class ChoiceReference(NamedTuple):
    """Holds the requests that score the probability of a correct choice, normalised over all the choices."""

    requests: tuple[LoglikelihoodRequest, ...]
    right: np.ndarray  # mask of the correct choices
    factors: np.ndarray  # length normalisation of each choice, for metrics such as acc_norm

    def measure(self, log_likelihoods: np.ndarray) -> tuple[float, np.ndarray]:
        """Returns the correct choices' scaled log-probability, and its gradient in each choice's log-likelihood."""
        every = log_likelihoods * self.factors
        right = np.where(self.right, every, -np.inf)
        every_total, right_total = np.logaddexp.reduce(every), np.logaddexp.reduce(right)
        grads = (np.exp(right - right_total) - np.exp(every - every_total)) * self.factors
        return float(right_total - every_total) / _MIN_TOKENS, grads / _MIN_TOKENS


class ScoreReference(NamedTuple):
    """Wraps a reference so that its gradient is that of `likelihood_score`, which gives up on hopeless documents."""

    inner: "Reference"

    @property
    def requests(self) -> tuple[LoglikelihoodRequest, ...]:
        """Returns the requests of the reference that is wrapped."""
        return self.inner.requests

    def measure(self, log_likelihoods: np.ndarray) -> tuple[float, np.ndarray]:
        """Returns the wrapped reference's value, and a gradient that is proportional to that of its score."""
        value, grads = self.inner.measure(log_likelihoods)
        return value, grads * likelihood_score(self.inner, log_likelihoods)


Reference = TextReference | ChoiceReference | ScoreReference


def likelihood_score(reference: Reference, log_likelihoods: np.ndarray) -> float:
    """Returns a likelihood score from 0 to 1, which for a short answer is the square root of its probability.

    Candidates are ranked by this, because a few very unlikely documents would dominate a mean of log-likelihoods.
    """
    return math.exp(reference.measure(log_likelihoods)[0] * _MIN_TOKENS / 2)


def target_reference(document: Document) -> Reference | None:
    """Returns the reference built from the task's own label for the document, or None if there is no usable one."""
    if document.lm_task.settings.is_prompts_only:
        return document.teachers_answer and TextReference((answer_request(document, document.teachers_answer),))
    if document.lm_task.output_type == "multiple_choice":
        return _choices(document)
    if document.lm_task.output_type == "generate_until":
        target = target_text(document)
        if target is None:
            return None
        context, task = document.instances[0].args[0], document.lm_task.task
        delimiter = document.row.get("delimiter", "") if document.lm_task.is_from_file else task.config.target_delimiter
        return generated_reference(document, ("" if context[-1:].isspace() else delimiter) + target)
    return TextReference(_likelihoods(document))


def chosen_index(document: Document, responses: Responses) -> int:
    """Returns the index of the choice that a model's responses to a multiple-choice document prefer."""
    lengths = document.lm_task.choice_lengths(document.lm_task.task.doc_to_choice(document.row))
    return int(np.argmax([each[0][0] / length for each, length in zip(responses, lengths, strict=False)]))


def target_text(document: Document) -> str | None:
    """Returns the document's target as text (the first, if there are several), or None if it has none."""
    task = document.lm_task.task
    if document.teachers_answer:
        return document.teachers_answer.text.strip() or None
    if task.config.doc_to_target is None:
        return None
    target = task.doc_to_target(document.row)
    target = target[0] if isinstance(target, list) and target else target
    if isinstance(target, int) and task.config.doc_to_choice is not None:
        target = task.doc_to_choice(document.row)[target]
    return str(target).strip() or None


def answer_request(
    document: Document,
    answer: Completion,
    request_tokenizer: RequestTokenizer | None = None,
    keeps_tokens: bool = False,
) -> LoglikelihoodRequest:
    """Returns the request that scores a model's generated answer after the document's prompt.

    The answer keeps its own tokens if they spell the same text for this tokenizer, or with `keeps_tokens`. It is
    otherwise tokenised again.
    """
    request, tokenizer = (
        document.requests(request_tokenizer)[0][0],
        (request_tokenizer or document.lm_task.request_tokenizer).tokenizer,
    )
    assert isinstance(request, GenerateRequest)
    tokens = tuple(answer.tokens)
    is_known = tokens and max(tokens) < len(tokenizer)
    if not is_known or not (keeps_tokens or tokenizer.decode(tokens, skip_special_tokens=True) == answer.text):
        has_stopped = answer.cut_off or any(stop in answer.text for stop in request.stops)
        tokens = (
            *tokenizer.encode(answer.text, add_special_tokens=False),
            *([] if has_stopped else [tokenizer.eos_token_id]),
        )
        tokens = tokens[: request.max_tokens] or (tokenizer.eos_token_id,)
    return LoglikelihoodRequest(request.prompt + tokens, len(tokens))


def generated_reference(document: Document, answer: str, cut_off: bool = False) -> TextReference | None:
    """Returns a reference for a generated answer, or None if it has no tokens to score.

    Unless the answer was `cut_off`, the line break or EOS token that ends it is scored too, because a model must also
    know when to stop.
    """
    request, request_tokenizer = document.requests()[0][0], document.lm_task.request_tokenizer
    assert isinstance(request, GenerateRequest)
    ending = next((stop for stop in request.stops if stop.isspace()), "")
    if document.lm_task.settings.uses_chat or not request.stops:
        ending = request_tokenizer.tokenizer.eos_token
    ending = "" if cut_off else ending
    likelihood = request_tokenizer.likelihood(
        document.instances[0].args[0], answer + ending, "left", not document.lm_task.is_from_file
    )
    return TextReference((likelihood,)) if likelihood.scored else None


def _likelihoods(document: Document) -> tuple[LoglikelihoodRequest, ...]:
    return tuple(
        request for requests in document.requests() for request in requests if isinstance(request, LoglikelihoodRequest)
    )


def _choices(document: Document) -> ChoiceReference | None:
    lm_task, task = document.lm_task, document.lm_task.task
    texts = task.doc_to_choice(document.row)
    if task.config.process_results is None:
        gold = task.doc_to_text(document.row) if task.multiple_input else task.doc_to_target(document.row)
        golds = gold if isinstance(gold, list) else [gold]
        right = np.array([index in golds or text in golds for index, text in enumerate(texts)])
    else:
        right = _preferred_by_metric(document, len(texts))
    if right.all() or not right.any():
        return None
    lengths = lm_task.choice_lengths(texts)
    return ChoiceReference(_likelihoods(document)[: len(texts)], right, lengths.mean() / lengths)


def _preferred_by_metric(document: Document, count: int) -> np.ndarray:
    """Returns a mask of the correct choices, found by grading a confident prediction of each in turn.

    A task with its own `process_results` may have a dummy target, so the target cannot be used.
    """
    lm_task, instances = document.lm_task, range(len(document.instances))
    predictions: Sequence[list[list[tuple[float, bool]]]] = [
        [[(-0.01, True) if index == choice else (-20.0, False)] for index in instances] for choice in range(count)
    ]
    values = lm_task.grade([document.instances] * count, predictions)
    scores = np.array([0.0 if value is NOT_APPLICABLE else lm_task.aggregate([value]) for value in values])
    scores = scores if lm_task.higher_is_better else -scores
    return scores > (scores.max() + scores.min()) / 2
