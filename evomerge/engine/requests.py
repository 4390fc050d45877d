"""What the engine is asked, in tokens, and what it responds."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from evomerge.checkpoint.tensors import TensorKey

Tokens = tuple[int, ...]
GenerationOptions = tuple[tuple[str, Any], ...]


class LoglikelihoodRequest(NamedTuple):
    """Asks how likely the last `scored` tokens are, after those before them."""

    tokens: Tokens
    scored: int


class Loglikelihood(NamedTuple):
    """The sum of the scored tokens' log-probabilities, and whether each was the most likely token."""

    value: float
    is_greedy: bool


class GenerateRequest(NamedTuple):
    """Asks for a text that continues a prompt."""

    prompt: Tokens
    max_tokens: int
    stops: tuple[str, ...]
    options: GenerationOptions  # for transformers' `generate`; they override the model's generation config
    seed: int = 0
    think_end: str | None = None  # stop strings count only after it
    # In place of `prompt`: a text or a conversation in JSON, whether it is the latter, and its images as PNG files.
    multimodal: tuple[str, bool, tuple[bytes, ...]] | None = None


class Completion(NamedTuple):
    """A generated text, and whether the token limit ended it."""

    text: str
    cut_off: bool


# A new kind of request goes here, in each backend's `run`, and in `runtime/sharding.py`.
Request = LoglikelihoodRequest | GenerateRequest
Response = Loglikelihood | Completion | None  # None where the model gave NaN
RESPONSE_TYPES: dict[type, Any] = {LoglikelihoodRequest: Loglikelihood, GenerateRequest: Completion}

Shards = Sequence[Sequence[Request]]  # no shard's responses depend on whether the others are run with it
R = TypeVar("R")


class ModelOutput(NamedTuple):
    """One model's responses, in the order of the requests, and the time that they took."""

    responses: list[Response]
    seconds: float = 0.0
    merge_seconds: float | None = None  # part of `seconds`; unknown where merging and scoring alternate

    def followed_by(self, more: "ModelOutput") -> "ModelOutput":
        """Returns this output joined with that for the next shards."""
        merging = self.merge_seconds and self.merge_seconds + (more.merge_seconds or 0)
        return ModelOutput(self.responses + more.responses, self.seconds + more.seconds, merging)


class RequestsByKind:
    """Groups shards of requests by kind for a backend, and puts its responses back in order."""

    def __init__(self, shards: Shards) -> None:
        self._shards, self._kinds = shards, [type(request) for shard in shards for request in shard]

    def shards_of(self, kind: type[R]) -> tuple[tuple[R, ...], ...]:
        """Returns each shard's requests of one kind."""
        return tuple(tuple(request for request in shard if isinstance(request, kind)) for shard in self._shards)

    def in_order(self, responses: Mapping[type, Sequence[Response]]) -> list[Response]:
        """Returns a response for each request, given each kind's responses to all its shards."""
        pending = {kind: iter(each) for kind, each in responses.items()}
        return [next(pending[kind]) for kind in self._kinds]


def as_loglikelihoods(sums: np.ndarray, greedy: np.ndarray) -> list[Loglikelihood | None]:
    """Returns a response for each sum of log-probabilities."""
    pairs = zip(sums.tolist(), greedy.tolist(), strict=True)
    return [None if math.isnan(value) else Loglikelihood(value, is_greedy) for value, is_greedy in pairs]


# From each request's log-likelihood to an objective's value, and its gradient with respect to each.
GradientObjective = Callable[[np.ndarray], tuple[float, np.ndarray]]


class GradientRequest(NamedTuple):
    """Asks for the gradient of a function of log-likelihoods with respect to a merge's weights and hop scales."""

    requests: Sequence[LoglikelihoodRequest]
    objective: GradientObjective
    planned_steps: int = 1  # how many such gradients the caller means to take, which says if compiling pays


class Gradient(NamedTuple):
    """An objective's value, and its gradient."""

    value: float
    weights: dict[TensorKey, np.ndarray]  # for each merged tensor, one entry per input
    scales: np.ndarray  # for each layer
