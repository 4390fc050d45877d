"""Parameter space: genes are the method's parameters, such as weights and densities."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from evomerge.checkpoint.compatibility import check_same_depth
from evomerge.checkpoint.tensors import TensorKey
from evomerge.engine.requests import Gradient
from evomerge.errors import InputError
from evomerge.merge.graph import MergeGraph
from evomerge.merge.lazy import MergedTensor
from evomerge.merge.method import Gene
from evomerge.merge.methods import METHODS
from evomerge.merge.saved import Blend, Coefficient, SavedStage, Unchanged, check_inputs
from evomerge.merge.sources import Sources
from evomerge.optimize.optimizers import OPTIMIZERS
from evomerge.optimize.spaces.base import StageSpace, Subspace
from evomerge.optimize.stage import Stage

PAPER_SIGMA = 1 / 6
_LEARNING_RATE = 0.08
_REFINING_SIGMA = 0.06
_NEARLY_ZERO = 1e-3  # in a sign election, a weight of exactly 0 has no gradient
_NEARLY_WHOLE = 0.8  # of the way from a gene's start to where it drops nothing


class InputPrior(NamedTuple):
    """Holds what screening found out about an input."""

    unit: float = 1.0  # the size of weight that suits it
    helps: bool = True  # if not, it starts at 0 and its weights are learnt as one: each would only fit noise


class _Row(NamedTuple):
    """Stands for one parameter, of one input or of all. It has a gene for each group of tensors."""

    parameter: str
    input: str | None
    gene: Gene


class ParameterSpace(StageSpace):
    """Maps genes to a blend. Each searched parameter has a gene for each input and each group of tensors."""

    has_discrete_genes = False

    @classmethod
    def of(cls, stage: Stage, graph: MergeGraph, inputs: Sequence[str], best_input: str, seed: int) -> Self:
        return cls(stage, graph, dict.fromkeys(inputs, InputPrior()), seed)

    @staticmethod
    def check(stage: Stage, sources: Sources, follows_a_path: bool) -> None:
        if not follows_a_path:
            names = [name for name in (*stage.inputs, sources.base) if name in sources.models]
            check_same_depth({str(name): len(sources.models[str(name)].layers) for name in names})

    def __init__(self, stage: Stage, graph: MergeGraph, inputs: Mapping[str, InputPrior], seed: int) -> None:
        self._graph, self.models = graph, [*inputs, *filter(None, [graph.sources.base])]
        self._stage, self._inputs, method = stage, inputs, METHODS[stage.method]
        self._fixed = stage.parameters | ({"normalize": stage.normalize} if "normalize" in method.parameters else {})
        self._rows = [
            self._row(name, each, parameter.gene)
            for name, parameter in method.parameters.items()
            if parameter.gene and name not in self._fixed
            for each in (inputs if parameter.per_input else [None])
        ]
        try:
            check_inputs(stage.method, len(inputs))
        except ValueError as error:
            raise InputError(f"stage '{stage.name}': {error}") from error
        base = graph.sources.base if method.base != "unused" or stage.freeze else None
        models = {name: {"weight": 0.5} if "weight" in method.parameters else {} for name in inputs}
        self._blank = Blend(
            name=stage.name, method=stage.method, base=base, seed=seed, freeze=stage.freeze, models=models
        )
        given = {lazy for name in self._blank.inputs for _, lazy in graph.models[name].items()}
        blank = graph.resolve(self._blank)
        self._keys = [key for key, lazy in blank.items() if isinstance(lazy, MergedTensor) and lazy not in given]
        self._names, self._groups = list(map(str, self._keys)), GeneGroups(self._keys, stage, len(blank.layers))
        self._is_weight = self._genes(lambda row: row.parameter == "weight").astype(bool)
        self._units = self._genes(lambda row: row.gene.unit)
        self._range = self._genes(lambda row: row.gene.lowest), self._genes(lambda row: row.gene.highest)
        self.start = self.clip(self._genes(lambda row: row.gene.start))
        self.learning_rates = self._units * self._is_weight * method.has_gradient * _LEARNING_RATE
        self.changes_anything = bool(self._keys)

    def with_inputs(self, inputs: Mapping[str, InputPrior]) -> "ParameterSpace":
        """Returns the space of the same stage over these inputs."""
        return ParameterSpace(self._stage, self._graph, inputs, self._blank.seed)

    def with_one_weight_each(self) -> "ParameterSpace":
        """Returns the space of the same inputs with a single weight for each, between 0 and 1."""
        stage = self._stage.model_copy(update={"bounds": (0.0, 1.0), "genes": "model"})
        return ParameterSpace(stage, self._graph, self._inputs, self._blank.seed)

    def mixture(self, weights: Mapping[str, float]) -> np.ndarray:
        """Returns the genes that give these inputs these weights, and drop no entry."""

        def value(row: _Row) -> float:
            if row.parameter == "weight":
                return weights.get(str(row.input), _NEARLY_ZERO)
            return row.gene.start if row.gene.whole is None else row.gene.whole

        return self.clip(self._genes(value))

    def with_weights_times(self, genes: np.ndarray, factor: float) -> np.ndarray:
        """Returns the genes with every merge weight multiplied by the factor."""
        return self.clip(np.where(self._is_weight, factor * genes, genes))

    def weights_of(self, name: str) -> np.ndarray:
        """Returns 1 for each gene that is a weight of this input, and 0 for the others."""
        return self._genes(lambda row: row.parameter == "weight" and row.input == name)

    def single_model_genes(self) -> dict[str, np.ndarray]:
        return {name: self.mixture({name: 1.0}) for name in self._inputs if self._is_weight.any()}

    def clip(self, genes: np.ndarray) -> np.ndarray:
        return np.clip(genes, *self._range)

    def decode(self, genes: np.ndarray) -> Blend:
        known = METHODS[self._stage.method].parameters
        shared: dict[str, Coefficient] = {k: v for k, v in self._fixed.items() if not known[k].per_input}
        own: dict[str, dict[str, Coefficient]]
        own = {name: {k: v for k, v in self._fixed.items() if known[k].per_input} for name in self._inputs}
        for row, values in zip(self._rows, self._by_row(self.clip(genes)), strict=True):
            if len(values):
                spread = self._groups.spread(values).round(row.gene.digits).tolist()
                by_tensor = spread[0] if len(values) == 1 else dict(zip(self._names, spread, strict=True))
                (shared if row.input is None else own[row.input])[row.parameter] = by_tensor
        return self._blank.model_copy(update={"parameters": shared, "models": own})

    def starting_from(self, saved: SavedStage) -> tuple[Self, np.ndarray]:
        if isinstance(saved, Unchanged):
            if not self._is_weight.any() or saved.model not in self._blank.inputs:
                raise InputError(f"it is '{saved.model}' unchanged, which no weights of this stage give")
            return self, self.mixture({saved.model: 1.0})
        if not isinstance(saved, Blend) or not saved.models.keys() <= self._inputs.keys():
            raise InputError("it is not a blend of this stage's models")
        genes, known = self.mixture({}), METHODS[saved.method].parameters
        for row, values in zip(self._rows, self._by_row(genes), strict=True):
            given = saved.parameters if row.input is None else saved.models.get(row.input)
            if given is not None and row.parameter in known and len(values):
                value = given.get(row.parameter, known[row.parameter].default)
                by_tensor = [value.get(name, values[0]) if isinstance(value, dict) else value for name in self._names]
                values[:] = self._groups.mean(np.array(by_tensor))
        return self, self.clip(genes)

    def gene_gradient(self, genes: np.ndarray, gradient: Gradient) -> np.ndarray:
        grads, none = np.zeros(len(genes)), np.zeros(len(self._inputs))
        by_input = dict(zip(self._inputs, np.array([gradient.weights.get(k, none) for k in self._keys]).T, strict=True))
        for row, values in zip(self._rows, self._by_row(grads), strict=True):
            if row.parameter == "weight" and row.input is not None:
                gathered = self._groups.gather(by_input[row.input])
                values[:] = gathered if self._inputs[row.input].helps else gathered.sum()
        return grads

    def subspace(self, start: np.ndarray, warm: np.ndarray | None, has_gradients: bool) -> Subspace:
        if warm is None:
            return Subspace(start, self._units * (self._stage.sigma or PAPER_SIGMA))
        # Scale all of one input's weights, shift all its densities, or go further along what was learnt.
        blocks = np.eye(len(self._rows)).repeat(self._groups.count, 1)
        axes = np.vstack([blocks * np.where(self._is_weight, warm, self._units), warm - start])
        spans_a_front = OPTIMIZERS[self._stage.optimizer].keeps_a_front
        return Subspace(warm, axes * (self._stage.sigma or (PAPER_SIGMA if spans_a_front else _REFINING_SIGMA)))

    def _row(self, parameter: str, name: str | None, gene: Gene) -> _Row:
        stage = self._stage
        if parameter == "weight" and name is not None:
            prior, is_free = self._inputs[name], stage.warm_start and not stage.normalize
            lowest, highest = stage.bounds or ((-2.0, 4.0) if is_free else (gene.lowest, gene.highest))
            start = prior.unit * gene.start if prior.helps else _NEARLY_ZERO
            gene = gene._replace(lowest=lowest, start=start, highest=highest, unit=prior.unit * gene.unit)
        elif name is None and stage.bounds:
            gene = gene._replace(lowest=stage.bounds[0], highest=stage.bounds[1])
        elif stage.warm_start and gene.whole is not None:  # dropping entries only adds noise to a gradient
            gene = gene._replace(start=gene.start + _NEARLY_WHOLE * (gene.whole - gene.start))
        return _Row(parameter, name, gene)

    def _genes(self, value: Callable[[_Row], float]) -> np.ndarray:
        return np.array([value(row) for row in self._rows], float).repeat(self._groups.count)

    def _by_row(self, genes: np.ndarray) -> np.ndarray:
        return genes.reshape(len(self._rows), self._groups.count)


class GeneGroups:
    """Groups the tensors that share a gene. Under `smooth`, a tensor lies between two neighbouring groups."""

    def __init__(self, keys: Sequence[TensorKey], stage: Stage, depth: int) -> None:
        span = {"model": depth, "layer": 1, "tensor": 1}.get(str(stage.genes)) or int(stage.genes)
        labels: dict[object, int] = {}
        lower, upper, self._shares = [], [], np.zeros(len(keys))
        for place, key in enumerate(keys):
            kind = key.role if stage.genes == "tensor" else next((f for f in stage.filters if f in str(key)), None)
            band = 0 if stage.genes == "model" else None if key.layer is None else key.layer // span
            if stage.smooth and key.layer is not None:
                position = key.layer / max(1, depth - 1) * ((depth - 1) // span)
                band, self._shares[place] = int(position), position % 1
            lower.append(labels.setdefault((band, kind), len(labels)))
            upper.append(labels.setdefault(((band or 0) + 1, kind), len(labels)) if self._shares[place] else lower[-1])
        self.count, self._lower, self._upper = len(labels), np.array(lower, int), np.array(upper, int)

    def spread(self, values: np.ndarray) -> np.ndarray:
        """Returns a value for each tensor, given one for each group."""
        return values[self._lower] + self._shares * (values[self._upper] - values[self._lower])

    def gather(self, values: np.ndarray) -> np.ndarray:
        """Returns the sum of the tensors' values for each group, which is the transpose of `spread`."""
        lower = np.bincount(self._lower, values * (1 - self._shares), self.count)
        return lower + np.bincount(self._upper, values * self._shares, self.count)

    def mean(self, values: np.ndarray) -> np.ndarray:
        """Returns the mean of the tensors' values for each group."""
        return self.gather(values) / self.gather(np.ones(len(values)))
