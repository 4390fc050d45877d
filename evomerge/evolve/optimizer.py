"""What an optimiser is. Each starts at the origin with σ = 1, and draws only from the generator that it is given."""

import math
from collections.abc import Callable
from typing import ClassVar, NamedTuple, Protocol

import numpy as np


class Setup(NamedTuple):
    dimensions: int
    population: int
    pace: float  # the share of each step to take, for an optimiser that takes steps
    landmarks: Callable[[], list[np.ndarray]]  # points at the extremes of the trade-offs
    rng: np.random.Generator


class Outcome(NamedTuple):
    rank_key: tuple[int, float]  # rounds survived and fitness; higher is better
    objectives: list[float]  # higher is better
    shortfall: float


class Optimizer(Protocol):
    needs: ClassVar[str | None]  # a package that may not be installed
    keeps_a_front: ClassVar[bool]  # it then compares parents with their children, so all get the same documents

    def __init__(self, setup: Setup) -> None: ...

    def ask(self) -> np.ndarray: ...

    def tell(self, outcomes: list[Outcome]) -> None: ...

    def favourites(self) -> list[np.ndarray]:
        """The points most worth keeping, the best first."""


def default_population(dimensions: int) -> int:
    return 4 + int(3 * math.log(max(2, dimensions)))
