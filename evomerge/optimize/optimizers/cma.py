"""CMA-ES."""

import math
import warnings

import numpy as np

from evomerge.optimize.optimizer import CandidateScore, Optimizer, OptimizerConfig

_MAX_FOR_FULL_COVARIANCE = 64  # with more genes, a search ends long before their correlations could be learnt


class Cma(Optimizer):
    """Runs pycma's CMA-ES on the ranks of the candidates."""

    needs = None
    keeps_a_front = False

    def __init__(self, setup: OptimizerConfig) -> None:
        dimensions, population, pace, _, rng = setup
        with warnings.catch_warnings(action="ignore"):  # it warns that it cannot plot
            import cma

        self._dimensions = dimensions
        options = {
            "popsize": population,
            "CMA_cmean": pace,
            "CMA_diagonal": dimensions > _MAX_FOR_FULL_COVARIANCE,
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

    def tell(self, outcomes: list[CandidateScore]) -> None:
        order = sorted(range(len(outcomes)), key=lambda index: outcomes[index].rank_key, reverse=True)
        self._strategy.tell(self._asked, np.argsort(order).astype(float).tolist())
        self._means = [*self._means[-3:], self._strategy.mean[: self._dimensions].copy()]

    def best_solutions(self) -> list[np.ndarray]:
        # Noisy fitness makes the mean wander; its recent average wanders less.
        return [self._means[-1], np.mean(self._means, 0)] if self._means else []


OPTIMIZER = Cma
