"""What an optimiser is. Each starts at the origin with σ = 1, and draws only from the generator that it is given."""

import math
from collections.abc import Callable
from typing import ClassVar, NamedTuple, Protocol

import numpy as np


class OptimizerConfig(NamedTuple):
    """Holds what an optimiser is built from."""

    dimensions: int
    population: int
    pace: float  # the share of each step to take, for an optimiser that takes steps
    initial_points: Callable[[], list[np.ndarray]]  # points at the extremes of the trade-offs
    rng: np.random.Generator


class CandidateScore(NamedTuple):
    """Holds what an optimiser is told about one candidate."""

    rank_key: tuple[int, float]  # rounds survived and fitness; higher is better
    objectives: list[float]  # higher is better
    shortfall: float  # how far it falls below the floors


class Optimizer(Protocol):
    """Proposes points and learns from their scores, by ask and tell."""

    needs: ClassVar[str | None]  # a package that may not be installed
    keeps_a_front: ClassVar[bool]  # it then compares parents with their children, so all get the same documents

    def __init__(self, setup: OptimizerConfig) -> None: ...

    def ask(self) -> np.ndarray:
        """Returns a generation's points, one in each row."""

    def tell(self, outcomes: list[CandidateScore]) -> None:
        """Takes the scores of the points that `ask` last returned, in their order."""

    def best_solutions(self) -> list[np.ndarray]:
        """Returns the points most worth keeping, the best first."""

    @staticmethod
    def default_population(dimensions: int) -> int:
        """Returns the number of candidates in a generation, by default as CMA-ES chooses it."""
        return 4 + int(3 * math.log(max(2, dimensions)))
