"""Defines the token-level requests that the engine takes and the responses that it returns."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from evomerge.checkpoint.tensors import TensorKey
from evomerge.merge.factors import Factors

Tokens = tuple[int, ...]
GenerationOptions = tuple[tuple[str, Any], ...]


class LoglikelihoodRequest(NamedTuple):
    """Asks for the log-likelihood of the last `scored` tokens, given the tokens before them."""

    tokens: Tokens
    scored: int

    @property
    def length(self) -> int:
        """Returns the number of tokens that the model reads."""
        return len(self.tokens) - 1


class Loglikelihood(NamedTuple):
    """Holds the sum of the scored tokens' log-probabilities, and whether each was the most likely token."""

    value: float
    is_greedy: bool
    misses: int = 0  # the number of tokens that were not


class GenerateRequest(NamedTuple):
    """Asks for a text that continues a prompt."""

    prompt: Tokens
    max_tokens: int
    stops: tuple[str, ...]
    options: GenerationOptions  # for transformers' `generate`; they override the model's generation config
    seed: int = 0
    think_end: str | None = None  # the end-of-reasoning marker; stop strings count only after it
    # Replaces `prompt` if there are images: (a text or a JSON conversation, whether it is a conversation, PNG files).
    multimodal: tuple[str, bool, tuple[bytes, ...]] | None = None
    draft: Tokens = ()  # a similar model's answer; it saves time, and changes nothing but the rounding

    @property
    def length(self) -> int:
        """Returns the most tokens that the sequence can reach, with its prompt."""
        return len(self.prompt) + self.max_tokens


class Completion(NamedTuple):
    """Holds a generated text, and whether the token limit cut it off."""

    text: str
    cut_off: bool
    tokens: Sequence[int] = ()  # with the one that ended it


# A new kind of request goes here, in each backend's `run`, and in `runtime/sharding.py`.
Request = LoglikelihoodRequest | GenerateRequest
Response = Loglikelihood | Completion | None  # None where the model gave NaN
RESPONSE_TYPES: dict[type, Any] = {LoglikelihoodRequest: Loglikelihood, GenerateRequest: Completion}

Shards = Sequence[Sequence[Request]]  # a shard's responses do not depend on which shards run with it


class ModelOutput(NamedTuple):
    """Holds one model's responses, in the order of the requests, and the time that they took."""

    responses: list[Response]
    seconds: float = 0.0
    merge_seconds: float | None = None  # part of `seconds`; unknown where merging and scoring alternate

    def followed_by(self, more: "ModelOutput") -> "ModelOutput":
        """Returns this output concatenated with the same model's output for the next shards."""
        merging = self.merge_seconds and self.merge_seconds + (more.merge_seconds or 0)
        return ModelOutput(self.responses + more.responses, self.seconds + more.seconds, merging)


class RequestsByKind:
    """Groups shards of requests by kind for a backend, and puts its responses back in order."""

    def __init__(self, shards: Shards) -> None:
        self._shards, self._kinds = shards, [type(request) for shard in shards for request in shard]

    def shards_of[R](self, kind: type[R]) -> tuple[tuple[R, ...], ...]:
        """Returns each shard's requests of one kind."""
        return tuple(tuple(request for request in shard if isinstance(request, kind)) for shard in self._shards)

    def in_order(self, responses: Mapping[type, Sequence[Response]]) -> list[Response]:
        """Returns the responses in request order, given one list per request type that covers all shards."""
        pending = {kind: iter(each) for kind, each in responses.items()}
        return [next(pending[kind]) for kind in self._kinds]


def as_loglikelihoods(sums: np.ndarray, misses: np.ndarray) -> list[Loglikelihood | None]:
    """Returns a `Loglikelihood` for each sum of log-probabilities, or None where the sum is NaN."""
    pairs = zip(sums.tolist(), misses.astype(int).tolist(), strict=True)
    return [None if math.isnan(value) else Loglikelihood(value, not count, count) for value, count in pairs]


# Maps the requests' log-likelihoods to an objective's value and its gradient with respect to each of them.
GradientObjective = Callable[[np.ndarray], tuple[float, np.ndarray]]


class GradientRequest(NamedTuple):
    """Asks for the gradient of a function of log-likelihoods with respect to merge weights and hop scales.

    A hop scale is the factor that multiplies the hidden states before a layer.
    """

    requests: Sequence[LoglikelihoodRequest]
    objective: GradientObjective
    planned_steps: int = 1  # how many gradient steps the caller plans, which decides whether compiling pays


class Gradient(NamedTuple):
    """Holds an objective's value and its gradient with respect to the merge weights and hop scales."""

    value: float
    weights: dict[TensorKey, np.ndarray]  # for each merged tensor, one entry per input
    scales: np.ndarray  # one entry per layer


class FitTask(NamedTuple):
    """Holds one task's part in a fit. Each request is a prompt with its teacher's answer, which is the scored part."""

    requests: tuple[LoglikelihoodRequest, ...]
    weight: float


class LeastSquaresRequest(NamedTuple):
    """Asks for the low-rank corrections with which each matrix best does what its teachers' do, on their tasks.

    Each input-side factor comes as a stack: the solution, and then its derivatives in the logarithms of `ridge`, of
    `focus` and of each task's weight.
    """

    tasks: tuple[FitTask, ...]
    ridge: float  # the pull towards the blend, relative to each input's mean square
    focus: float  # how many times more an answer's token counts than a prompt's


class DistillationRequest(NamedTuple):
    """Asks for gradient steps on a model's corrections, which lower its divergence from each task's teacher."""

    tasks: tuple[FitTask, ...]
    steps: int
    seed: int


class RepairRequest(NamedTuple):
    """Asks for the corrections with which a path best does what each task's teacher does with all its layers."""

    tasks: tuple[FitTask, ...]
    ridge: float
    focus: float


class SkipRequest(NamedTuple):
    """Asks for a quick repair of every skip of up to `longest` layers, each named NAME/LAYER/SKIPPED/ROLE.

    It corrects only the last matrix before the skip, and so can be used in any path.
    """

    tasks: tuple[FitTask, ...]
    ridge: float
    focus: float
    longest: int
    name: str


FitRequest = LeastSquaresRequest | DistillationRequest | RepairRequest | SkipRequest


class FitResult(NamedTuple):
    """Holds fitted factors, and the divergence at each gradient step if there were any."""

    factors: Factors
    divergences: Sequence[float] = ()
