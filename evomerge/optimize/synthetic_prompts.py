"""Has a model write more prompts like a task's own, as in Self-Instruct (Wang et al., 2023)."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from evomerge.engine.prefix_tree import common_prefix_length
from evomerge.engine.requests import GenerateRequest, LoglikelihoodRequest, Tokens
from evomerge.fitness.chat_task import SAMPLING
from evomerge.fitness.evaluator import Evaluator
from evomerge.merge.lazy import LazyModel
from evomerge.optimize.state import StageState, TaughtTask

_EXAMPLES, _SAMPLES_PER_CONTEXT = 4, 16
_MAX_PER_REAL_PROMPT = 8
_LABEL = "Example:"


def with_synthetic_prompts(evaluator: Evaluator, state: StageState, taught: TaughtTask, most_tokens: int) -> TaughtTask:
    """Returns the task with new prompts, which the base writes if there is one: a fine-tune tends to write answers."""
    base = state.graph.sources.base
    writer = state.graph.models[base] if base else taught.model
    return taught._replace(synthetic=_synthetic_requests(evaluator, writer, taught, most_tokens, state.rng))


def _synthetic_requests(
    evaluator: Evaluator, writer: LazyModel, taught: TaughtTask, most_tokens: int, rng: np.random.Generator
) -> tuple[LoglikelihoodRequest, ...]:
    """Returns new prompts with the teacher's answers, as many as bring the task to about `most_tokens`.

    The writer sees a few of the task's prompts without what all of them begin and end with, and writes the next.
    """
    real, first = list(taught.requests.values()), next(iter(taught.requests))
    request_tokenizer, used = first.lm_task.request_tokenizer, sum(each.length for each in real)
    tokenizer, count = request_tokenizer.tokenizer, int(len(real) * min(_MAX_PER_REAL_PROMPT, most_tokens / used - 1))
    texts = [tokenizer.decode(each.tokens[: -each.scored]) for each in real]
    opening = _common_start(texts).rstrip(" ")
    closing = _common_start([text[len(opening) :][::-1] for text in texts])[::-1]
    bodies = [text[len(opening) : len(text) - len(closing)] for text in texts]
    if count < 1 or not any(bodies):
        return ()
    requests = _writing_requests(tokenizer, bodies, count, request_tokenizer.max_length, rng)
    written = (each.text.partition(requests[0].stops[0])[0] for each in evaluator.generate(writer, requests) if each)
    space = " " * bodies[0].startswith(" ")
    new = dict.fromkeys(opening + space + text.strip() + closing for text in written if text.strip())

    question = first.requests()[0][0]
    if isinstance(question, GenerateRequest):
        question = question._replace(max_tokens=max(each.scored for each in real))
    else:  # among choices, the first tokens decide
        question = GenerateRequest((), min(each.scored for each in real), (), (("do_sample", False),))
    questions = [question._replace(prompt=_encode(tokenizer, text)) for text in new if text not in texts]
    questions = [each for each in questions if each.length <= request_tokenizer.max_length]
    answers = zip(questions, evaluator.generate(taught.model, questions), strict=True)
    return tuple(
        LoglikelihoodRequest((*asked.prompt, *a.tokens), len(a.tokens)) for asked, a in answers if a and a.tokens
    )


def _writing_requests(
    tokenizer: Any, bodies: Sequence[str], count: int, max_length: int, rng: np.random.Generator
) -> list[GenerateRequest]:
    stop = f"\n{_LABEL}" if any("\n" in body.strip() for body in bodies) else "\n"
    longest = int(np.percentile([len(_encode(tokenizer, body)) for body in bodies], 90)) + 1
    requests: list[GenerateRequest] = []
    while len(requests) < count and longest < max_length // 2:
        shown = rng.permutation(len(bodies))[:_EXAMPLES].tolist()
        examples = "".join(f"{_LABEL} {bodies[index].strip()}\n" for index in shown)
        context = tuple(tokenizer.encode(examples + _LABEL))[longest - max_length :]
        seeds = rng.integers(1 << 31, size=_SAMPLES_PER_CONTEXT).tolist()
        requests += [GenerateRequest(context, longest, (stop,), SAMPLING, seed) for seed in seeds]
    return requests[:count]


def _common_start(texts: Sequence[str]) -> str:
    return min(texts)[: common_prefix_length(min(texts), max(texts))]


def _encode(tokenizer: Any, text: str) -> Tokens:
    return tuple(tokenizer.encode(text, add_special_tokens=False))
