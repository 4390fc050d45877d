"""The space around a fit: genes are its settings, and how much each task and each source counts."""

import math
from collections.abc import Mapping

import numpy as np

from evomerge.engine.requests import LeastSquaresRequest
from evomerge.merge.factors import Factors
from evomerge.merge.saved import Blend, Fit
from evomerge.optimize.spaces.base import Space, Subspace
from evomerge.optimize.spaces.parameters import ParameterSpace

_SETTING_SIGMA, _WEIGHT_SIGMA = 0.5, 0.06
_MAX_LOG_CHANGE = 1.5  # the first-order change of the solution is not trusted further


class FitSpace(Space):
    """Maps genes to a fitted blend, without fitting again.

    The first genes are logarithms of factors on the fit's settings, and weigh the derivatives that came with its
    solution. The others are relative changes of each input's weights.
    """

    has_discrete_genes = False
    start_name = "the fit"
    starts_refined = True

    def __init__(
        self, blends: ParameterSpace, anchor: np.ndarray, teachers: Mapping[str, str], request: LeastSquaresRequest,
        factors: Factors,
    ) -> None:  # fmt: skip
        """Takes as `anchor` the genes of the blend that was fitted, and each task's teacher in the request's order."""
        self._blends, self._anchor, self._factors, self.models = blends, anchor, factors, blends.models
        self._teachers, self._settings = dict(teachers), {"ridge": request.ridge, "focus": request.focus}
        self._settings |= {f"weight of {name}": task.weight for name, task in zip(teachers, request.tasks, strict=True)}
        self._weights = anchor * [each for each in map(blends.weights_of, blends.models) if each.any()]
        self._sigmas = np.array([_SETTING_SIGMA] * len(self._settings) + [_WEIGHT_SIGMA] * len(self._weights))
        self.start = self.learning_rates = np.zeros(len(self._sigmas))

    def decode(self, genes: np.ndarray) -> Blend:
        changes, shifts = np.split(self.clip(genes).round(4), [len(self._settings)])
        settings = {
            name: round(value * math.exp(change), 4)
            for (name, value), change in zip(self._settings.items(), changes, strict=True)
        }
        fit = Fit(teachers=self._teachers, settings=settings).with_factors(self._factors, (1.0, *changes.tolist()))
        return self._blends.decode(self._anchor + shifts @ self._weights).model_copy(update={"fit": fit})

    def clip(self, genes: np.ndarray) -> np.ndarray:
        return genes.clip(-_MAX_LOG_CHANGE, _MAX_LOG_CHANGE)

    def subspace(self, start: np.ndarray, warm: np.ndarray | None, has_gradients: bool) -> Subspace:
        return Subspace(start, self._sigmas)
