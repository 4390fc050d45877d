"""Parameter space: genes are weights, and densities where the method has them."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from evomerge.checkpoint.tensors import Key
from evomerge.engine.gradient import Gradient
from evomerge.errors import InputError
from evomerge.evolve.settings import Stage
from evomerge.evolve.space import Chart
from evomerge.merge.description import Blend, Step
from evomerge.merge.library import Library
from evomerge.merge.methods import METHODS
from evomerge.merge.terms import Blended

PAPER_START, PAPER_SIGMA = 0.5, 1 / 6
_DENSITY_RANGE = (0.01, 1.0)
_LEARNING_RATE = 0.08
_REFINING_SIGMA = 0.06
_NEARLY_ZERO = 1e-3  # in a sign election, a weight of exactly 0 has no gradient


class Trust(NamedTuple):
    """What is known of an input before the search."""

    unit: float = 1.0  # the size of weight that suits it
    helps: bool = True  # if not, it starts at 0 and its weights are learnt as one: each would only fit noise


class BlendSpace:
    """The genes are [weights, densities][input][group of tensors]."""

    has_discrete_genes = False

    def __init__(
        self, stage: Stage, library: Library, inputs: Mapping[str, Trust], base: str | None, seed: int
    ) -> None:
        method = METHODS[stage.method]
        self._stage, self._inputs = stage, list(inputs)
        self._blank = Blend(
            name=stage.name, method=stage.method, base=base if method.needs_base or stage.freeze else None,
            normalize=stage.normalize, seed=seed, freeze=stage.freeze, weights=dict.fromkeys(inputs, PAPER_START),
        )  # fmt: skip
        given = {term for name in self._blank.inputs for _, term in library.models[name].items()}
        keys = [
            key for key, term in library.resolve(self._blank).items() if isinstance(term, Blended) and term not in given
        ]
        labels = [self._group_of(key) for key in keys]
        groups = {label: index for index, label in enumerate(dict.fromkeys(labels))}
        self._groups = {key: groups[label] for key, label in zip(keys, labels, strict=True)}
        self._names = [str(key) for key in keys]
        self._shape = (2 if method.trim else 1, len(inputs), len(groups))
        units, self._helps = map(np.array, zip(*inputs.values(), strict=True))
        self._units = self._genes(units, 1.0)
        self._is_weight = self._genes(1.0, 0.0).astype(bool)
        lowest, highest = stage.bounds or ((-2.0, 4.0) if stage.warm_start and not stage.normalize else (0.0, 2.0))
        self._range = self._genes(lowest, _DENSITY_RANGE[0]), self._genes(highest, _DENSITY_RANGE[1])
        # Dropping entries only adds noise to a gradient, so a warm start begins with nearly all of them.
        weights = np.where(self._helps, units * PAPER_START, _NEARLY_ZERO)
        self.start = self.clip(self._genes(weights, 0.9 if stage.warm_start else PAPER_START))
        self.rates = self._units * self._is_weight * _LEARNING_RATE

    def mixture(self, weights: Mapping[str, float]) -> np.ndarray:
        """The genes that give these inputs these weights, and keep every entry."""
        return self.clip(self._genes(np.array([weights.get(name, _NEARLY_ZERO) for name in self._inputs]), 1.0))

    def corners(self) -> dict[str, np.ndarray]:
        return {name: self.mixture({name: 1.0}) for name in self._inputs}

    def clip(self, genes: np.ndarray) -> np.ndarray:
        return np.clip(genes, *self._range)

    def decode(self, genes: np.ndarray) -> Blend:
        weights, *densities = self.clip(genes).reshape(self._shape)
        changes = {"weights": self._by_input(weights.round(5))}
        if densities:
            changes["densities"] = self._by_input(densities[0].round(3))
        return self._blank.model_copy(update=changes)

    def encode(self, saved: Step) -> np.ndarray:
        if not isinstance(saved, Blend) or not saved.weights.keys() <= set(self._inputs):
            raise InputError("it is not a blend of this stage's models")
        genes, groups = np.zeros(self._shape), list(self._groups.values())
        for kind, given, absent in zip(genes, (saved.weights, saved.densities), (_NEARLY_ZERO, 1.0), strict=False):
            for row, name in zip(kind, self._inputs, strict=True):
                value = given.get(name, absent)
                values = [value.get(tensor, absent) if isinstance(value, dict) else value for tensor in self._names]
                row[:] = np.bincount(groups, values) / np.bincount(groups)
        return self.clip(genes.ravel())

    def pull_back(self, genes: np.ndarray, gradient: Gradient) -> np.ndarray:
        slopes = np.zeros(self._shape)
        for key, slope in gradient.weights.items():
            if key in self._groups:
                slopes[0, :, self._groups[key]] += slope
        slopes[0, ~self._helps] = slopes[0, ~self._helps].sum(1, keepdims=True)
        return slopes.ravel()

    def chart(self, origin: np.ndarray, learnt: np.ndarray | None) -> Chart:
        if learnt is None:
            return Chart(origin, self._units * (self._stage.sigma or PAPER_SIGMA))
        # Scale all of one input's weights, shift all its densities, or go further along what was learnt.
        blocks = np.eye(self._shape[0] * self._shape[1]).repeat(self._shape[2], 1)
        axes = np.vstack([blocks * np.where(self._is_weight, origin, 1.0), learnt])
        return Chart(
            origin, axes * (self._stage.sigma or (_REFINING_SIGMA if self._stage.optimizer == "cma" else PAPER_SIGMA))
        )

    def _group_of(self, key: Key) -> object:
        genes = self._stage.genes
        if genes in ("model", "tensor"):
            return key if genes == "tensor" else 0
        return None if key.layer is None else key.layer // (1 if isinstance(genes, str) else genes)

    def _genes(self, weights: np.ndarray | float, densities: float) -> np.ndarray:
        genes = np.full(self._shape, densities, float)
        genes[0] = np.reshape(weights, (-1, 1))
        return genes.ravel()

    def _by_input(self, table: np.ndarray) -> dict[str, float | dict[str, float]]:
        if self._shape[2] == 1:
            return dict(zip(self._inputs, table[:, 0].tolist(), strict=True))
        rows = table[:, list(self._groups.values())].tolist()
        return {name: dict(zip(self._names, row, strict=True)) for name, row in zip(self._inputs, rows, strict=True)}
