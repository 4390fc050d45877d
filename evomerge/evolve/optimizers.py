"""Optimisers. Each starts at the origin with σ = 1, and draws only from the generator that it is given."""

import math
import warnings
from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from evomerge.errors import InputError

_MOST_FOR_FULL_COVARIANCE = 64  # with more genes, a search ends long before their correlations could be learnt


class Setup(NamedTuple):
    dimensions: int
    population: int
    pace: float  # the share of each step to take, for an optimiser that takes steps
    landmarks: list[np.ndarray]  # points at the extremes of the trade-offs
    rng: np.random.Generator


class Outcome(NamedTuple):
    rank_key: tuple[int, float]  # rounds survived and fitness; higher is better
    objectives: list[float]  # higher is better
    shortfall: float


class Optimizer(Protocol):
    needs_fixed_documents: bool

    def ask(self) -> np.ndarray: ...

    def tell(self, outcomes: list[Outcome]) -> None: ...

    def favourites(self) -> list[np.ndarray]:
        """The points most worth keeping, the best first."""


def default_population(dimensions: int) -> int:
    return 4 + int(3 * math.log(max(2, dimensions)))


class Cma:
    needs_fixed_documents = False

    def __init__(self, setup: Setup) -> None:
        dimensions, population, pace, _, rng = setup
        with warnings.catch_warnings(action="ignore"):  # it warns that it cannot plot
            import cma

        self._dimensions = dimensions
        options = {
            "popsize": population,
            "CMA_cmean": pace,
            "CMA_diagonal": dimensions > _MOST_FOR_FULL_COVARIANCE,
            "AdaptSigma": cma.sigma_adaptation.CMAAdaptSigmaCSA,  # its alternative spends candidates on probes
            "CMA_mirrors": 0,
            "randn": lambda *shape: rng.standard_normal(shape),
            "seed": math.nan,  # any number would reseed NumPy's global generator
            "verbose": -9,
            "verb_log": 0,
            "signals_filename": "",
        }
        # cma cannot search one gene alone, so that gets an idle companion.
        self._strategy = cma.CMAEvolutionStrategy(np.zeros(max(2, dimensions)), 1.0, options)
        self._means: list[np.ndarray] = []

    def ask(self) -> np.ndarray:
        self._asked = self._strategy.ask()
        return np.array(self._asked)[:, : self._dimensions]

    def tell(self, outcomes: list[Outcome]) -> None:
        order = sorted(range(len(outcomes)), key=lambda index: outcomes[index].rank_key, reverse=True)
        self._strategy.tell(self._asked, np.argsort(order).astype(float).tolist())
        self._means = [*self._means[-3:], self._strategy.mean[: self._dimensions].copy()]

    def favourites(self) -> list[np.ndarray]:
        # Noisy fitness makes the mean wander; its recent average wanders less.
        return [self._means[-1], np.mean(self._means, 0)] if self._means else []


class Nsga2:
    needs_fixed_documents = True  # parents are compared with their children
    _REACH = 6.0

    def __init__(self, setup: Setup) -> None:
        dimensions, population, _, landmarks, rng = setup
        check_pymoo()
        from pymoo.algorithms.moo.nsga2 import NSGA2
        from pymoo.config import Config
        from pymoo.core.problem import Problem
        from pymoo.core.termination import NoTermination

        Config.warnings["not_compiled"] = False
        first = np.clip(rng.standard_normal((population, dimensions)) * 2, -self._REACH, self._REACH)
        known = [np.zeros(dimensions), *landmarks][:population]
        first[: len(known)] = known
        lowest, highest = np.minimum(first.min(0), -self._REACH), np.maximum(first.max(0), self._REACH)
        self._problem = Problem(n_var=dimensions, n_ieq_constr=1, xl=lowest, xu=highest)
        self._algorithm = NSGA2(pop_size=population, sampling=first)
        self._algorithm.setup(self._problem, termination=NoTermination(), seed=int(rng.integers(1, 2**31)))

    def ask(self) -> np.ndarray:
        self._asked = self._algorithm.ask()
        return np.asarray(self._asked.get("X"))

    def tell(self, outcomes: list[Outcome]) -> None:
        costs = np.nan_to_num(-np.array([outcome.objectives for outcome in outcomes]), nan=1e9, posinf=1e9)
        broken = [not math.isfinite(outcome.rank_key[1]) for outcome in outcomes]
        self._problem.n_obj = costs.shape[1]
        shortfalls = np.where(broken, 1e9, [outcome.shortfall for outcome in outcomes])
        self._asked.set("F", costs, "G", shortfalls[:, None], "fitness", [outcome.rank_key[1] for outcome in outcomes])
        self._algorithm.tell(infills=self._asked)

    def favourites(self) -> list[np.ndarray]:
        front = [] if self._algorithm.opt is None else self._algorithm.opt
        return [each.X for each in sorted(front, key=lambda each: -each.get("fitness"))]


def check_pymoo() -> None:
    try:
        import pymoo  # noqa: F401
    except ImportError as error:
        raise InputError("`optimizer: nsga2` needs pymoo: run `pip install pymoo`") from error


OPTIMIZERS: dict[str, Callable[[Setup], Optimizer]] = {"cma": Cma, "nsga2": Nsga2}
