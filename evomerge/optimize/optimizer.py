"""What an optimiser is. Each starts at the origin with σ = 1, and draws only from the generator that it is given."""

import math
from collections.abc import Callable
from typing import ClassVar, NamedTuple, Protocol

import numpy as np


class OptimizerConfig(NamedTuple):
    dimensions: int
    population: int
    pace: float  # the share of each step to take, for an optimiser that takes steps
    initial_points: Callable[[], list[np.ndarray]]  # points at the extremes of the trade-offs
    rng: np.random.Generator


class CandidateScore(NamedTuple):
    rank_key: tuple[int, float]  # rounds survived and fitness; higher is better
    objectives: list[float]  # higher is better
    shortfall: float


class Optimizer(Protocol):
    needs: ClassVar[str | None]  # a package that may not be installed
    keeps_a_front: ClassVar[bool]  # it then compares parents with their children, so all get the same documents

    def __init__(self, setup: OptimizerConfig) -> None: ...

    def ask(self) -> np.ndarray: ...

    def tell(self, outcomes: list[CandidateScore]) -> None: ...

    def best_solutions(self) -> list[np.ndarray]:
        """The points most worth keeping, the best first."""

    @staticmethod
    def default_population(dimensions: int) -> int:
        """Returns the number of candidates in a generation, by default as CMA-ES chooses it."""
        return 4 + int(3 * math.log(max(2, dimensions)))
