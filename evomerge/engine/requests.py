"""What the engine is asked, in tokens, and what it answers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

Tokens = tuple[int, ...]
Options = tuple[tuple[str, Any], ...]


class Likelihood(NamedTuple):
    """How likely are the last `scored` tokens, after those before them?"""

    tokens: Tokens
    scored: int


class Generate(NamedTuple):
    prompt: Tokens
    max_tokens: int
    stops: tuple[str, ...]
    options: Options  # for transformers' `generate`; they override the model's generation config
    seed: int = 0
    think_end: str | None = None  # stop strings count only after it
    # In place of `prompt`: a text or a conversation in JSON, whether it is the latter, and its images as PNG files.
    scene: tuple[str, bool, tuple[bytes, ...]] | None = None


class Batch(NamedTuple):
    """Requests in pieces. No piece's answers depend on whether the others are run with it."""

    likelihoods: Sequence[Likelihood]
    generations: Sequence[Generate]
    cuts: Sequence[tuple[int, int]] = ()  # where the second and later pieces begin, in each of the two

    def pieces(self) -> list["Batch"]:
        return [self.take(number, number + 1) for number in range(len(self.cuts) + 1)]

    def take(self, first: int, stop: int) -> "Batch":
        (a, b), *inner, (c, d) = [(0, 0), *self.cuts, (len(self.likelihoods), len(self.generations))][first : stop + 1]
        return Batch(self.likelihoods[a:c], self.generations[b:d], [(i - a, j - b) for i, j in inner])


class Completion(NamedTuple):
    text: str
    cut_off: bool  # by the token limit


class Answers(NamedTuple):
    """One model's, in the order of the requests. Where it gave NaN, a likelihood is NaN and a completion is None."""

    log_likelihoods: np.ndarray
    greedy: np.ndarray  # whether each scored token was the most likely one
    completions: list[Completion | None]
    seconds: float = 0.0
    merge_seconds: float | None = None  # part of `seconds`; unknown where merging and scoring alternate

    @property
    def texts(self) -> list[str | None]:
        return [completion.text if completion else None for completion in self.completions]

    def followed_by(self, more: "Answers") -> "Answers":
        return Answers(
            np.concatenate([self.log_likelihoods, more.log_likelihoods]),
            np.concatenate([self.greedy, more.greedy]),
            self.completions + more.completions,
            self.seconds + more.seconds,
            self.merge_seconds and self.merge_seconds + (more.merge_seconds or 0),
        )
