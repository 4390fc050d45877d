"""What the engine is asked, in tokens, and what it answers."""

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
