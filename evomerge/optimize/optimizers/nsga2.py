"""NSGA-II, for several objectives."""

import math

import numpy as np

from evomerge.optimize.optimizer import CandidateScore, Optimizer, OptimizerConfig


class Nsga2(Optimizer):
    """Runs pymoo's NSGA-II, with the floors as a constraint."""

    needs = "pymoo"
    keeps_a_front = True
    _REACH = 6.0

    def __init__(self, setup: OptimizerConfig) -> None:
        dimensions, population, _, initial_points, rng = setup
        from pymoo.algorithms.moo.nsga2 import NSGA2
        from pymoo.config import Config
        from pymoo.core.problem import Problem
        from pymoo.core.termination import NoTermination

        Config.warnings["not_compiled"] = False
        first = np.clip(rng.standard_normal((population, dimensions)) * 2, -self._REACH, self._REACH)
        known = [np.zeros(dimensions), *initial_points()][:population]
        first[: len(known)] = known
        lowest, highest = np.minimum(first.min(0), -self._REACH), np.maximum(first.max(0), self._REACH)
        self._problem = Problem(n_var=dimensions, n_ieq_constr=1, xl=lowest, xu=highest)
        self._algorithm = NSGA2(pop_size=population, sampling=first)
        self._algorithm.setup(self._problem, termination=NoTermination(), seed=int(rng.integers(1, 2**31)))

    @staticmethod
    def default_population(dimensions: int) -> int:
        return 2 * Optimizer.default_population(dimensions)

    def ask(self) -> np.ndarray:
        self._asked = self._algorithm.ask()
        return np.asarray(self._asked.get("X"))

    def tell(self, outcomes: list[CandidateScore]) -> None:
        costs = np.nan_to_num(-np.array([outcome.objectives for outcome in outcomes]), nan=1e9, posinf=1e9)
        broken = [not math.isfinite(outcome.rank_key[1]) for outcome in outcomes]
        self._problem.n_obj = costs.shape[1]
        shortfalls = np.where(broken, 1e9, [outcome.shortfall for outcome in outcomes])
        self._asked.set("F", costs, "G", shortfalls[:, None], "fitness", [outcome.rank_key[1] for outcome in outcomes])
        self._algorithm.tell(infills=self._asked)

    def best_solutions(self) -> list[np.ndarray]:
        front = [] if self._algorithm.opt is None else self._algorithm.opt
        return [each.X for each in sorted(front, key=lambda each: -each.get("fitness"))]


OPTIMIZER = Nsga2
