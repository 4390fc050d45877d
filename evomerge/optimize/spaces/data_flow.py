"""Data-flow space: genes choose a path through the inputs' layers, and a scale for each hop."""

import copy
import logging
import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Self

import numpy as np
import torch
from torch import Tensor

from evomerge.checkpoint.architecture import scale_folding
from evomerge.checkpoint.restacking import check_movable
from evomerge.checkpoint.tensors import TensorKey
from evomerge.engine.requests import Gradient
from evomerge.errors import InputError
from evomerge.fitness.objective import Objective
from evomerge.fitness.results import Evaluation
from evomerge.merge.factors import Factors
from evomerge.merge.folding import STREAM_RANGE
from evomerge.merge.graph import MergeGraph
from evomerge.merge.saved import Fit, Hop, LayerPath, SavedStage, Unchanged
from evomerge.merge.sources import Sources
from evomerge.optimize.optimizers import OPTIMIZERS
from evomerge.optimize.spaces.base import StageSpace, Subspace
from evomerge.optimize.spaces.layer_mixture import LayerMixtureSpace
from evomerge.optimize.spaces.orders import AlignedOrder, FixedLengthOrder, LayerOrder, StackedOrder, StackedRunsOrder
from evomerge.optimize.spaces.scalings import full_matrix, matrix_by_depth, network, unscaled
from evomerge.optimize.stage import Stage

log = logging.getLogger(__name__)

_DEPTHS_ON_A_FRONT = 5  # each but the full depth costs a repair
_BLEND_MARGIN, _BLEND_STEP, _MAX_BLEND = 1.5, 0.15, 0.5


class DataFlowSpace(StageSpace):
    """Maps genes to a path through the inputs' layers. The order's genes come first, then the scaling's.

    Under a depth budget without a repair, a gene for each depth lies between them. It blends in a skipped layer.
    """

    has_discrete_genes = True
    default_pace = 0.6  # at full pace, chance carries most genes past their thresholds before the evidence is in
    share_of_gradient_steps = 1 / 4  # a path's scales are few, and settle soon

    @classmethod
    def of(cls, stage: Stage, graph: MergeGraph, inputs: Sequence[str], best_input: str, seed: int) -> Self:
        return cls(stage, graph, inputs, best_input)

    @staticmethod
    def check(stage: Stage, sources: Sources, follows_a_path: bool) -> None:
        check_movable(sources.config)
        if stage.scaling != "none" and not stage.repairs([sources.template.depth]):
            scale_folding(sources.config["model_type"])

    @staticmethod
    def most_layers(stage: Stage, depths: Sequence[int]) -> int:
        return max(*depths, _layer_order(stage, depths, best=0).longest)

    def __init__(self, stage: Stage, graph: MergeGraph, inputs: Sequence[str], best: str) -> None:
        self._stage, self.models = stage, inputs
        depths = [len(graph.models[name].layers) for name in inputs]
        self._layers = [(name, layer) for name, depth in zip(inputs, depths, strict=True) for layer in range(depth)]
        # An input's own scales belong to its layers, as they would in its checkpoint.
        scales = [[layer.scale for layer in graph.models[name].layers] for name in inputs]
        self._inherited = torch.from_numpy(np.concatenate([np.log(each).cumsum() for each in scales]))
        self._order = order = _layer_order(stage, depths, inputs.index(best))
        if isinstance(order, AlignedOrder):
            self._ends, matrix = best, matrix_by_depth(order.depth_of)
        else:
            self._ends, matrix = inputs[0], full_matrix(sum(depths), depths[0])
        others = {"neural": network(sum(depths), self._order.longest), "none": unscaled()}
        # A repair sets what each layer adds more freely than a scale can.
        self.is_comparable = len(set(depths)) == 1 and graph.first_with_a_path(inputs) is None
        self.is_repaired, self.depth = self.is_comparable and stage.repairs(depths), max(depths)
        if stage.repairs(depths) and not self.is_comparable:
            log.warning(
                "Stage '%s' has no repair, because its inputs differ in depth or are paths themselves.", stage.name
            )
        self.max_layers = stage.max_layers if stage.shrinks(depths) else None
        self.lengths = _lengths(stage, depths) if isinstance(order, FixedLengthOrder) else []
        self._skips: tuple[Fit, Factors, dict[tuple[str, int], list[str]]] | None = None
        self._scaling = unscaled() if stage.repairs(depths) else others.get(stage.scaling, matrix)
        # A repair would only undo a blend: it fits each matrix to the one that it stands for.
        may_blend = bool(self.lengths) and self.is_comparable and not self.is_repaired
        self._blendable = {
            (name, place)
            for name in (inputs if may_blend else [])
            for place, (layer, following) in enumerate(pairwise(graph.models[name].layers))
            if layer.is_like(following)
        }
        self._split = len(order.start) + may_blend * self.depth
        self.start = self._with_order(order.start)
        self.learning_rates = self._join(0.0, self._scaling.learning_rate)

    def objectives(self, objective: Objective, evaluation: Evaluation, layers: int) -> list[float]:
        scores = [objective.mean(evaluation)] if self.max_layers else objective.normalized_scores(evaluation)
        return [*scores, -layers]

    def decode(self, genes: np.ndarray) -> LayerPath:
        hops = self._hops(genes, self._path(genes))
        blends = {
            slot: weight
            for slot, (hop, skipped) in enumerate(self._with_skipped(hops))
            if skipped and hop[:2] in self._blendable
            if (weight := _blend_weight(genes[len(self._order.start) + hop.layer]))
        }
        return LayerPath(
            name=self._stage.name, ends=self._ends, path=hops, fit=self._quick_repair(hops), blend_next=blends or None
        )

    def cut(self, model: str, layers: Sequence[int]) -> LayerPath:
        """Returns the path through only these layers of one input, with its quick repairs, whatever its length."""
        places = [self._layers.index((model, layer)) for layer in layers]
        hops = self._hops(self.start, places)
        return LayerPath(name=self._stage.name, ends=self._ends, path=hops, fit=self._quick_repair(hops))

    def genes_of_cut(self, model: str, layers: Sequence[int]) -> np.ndarray:
        """Returns the genes of such a path, which must have one of the `lengths`."""
        return self._with_order(self._order.encode([self._layers.index((model, layer)) for layer in layers]))

    def as_mixture(self, graph: MergeGraph, steps: int) -> LayerMixtureSpace:
        """Returns the space in which this many gradient steps can choose each depth's layer."""
        assert isinstance(self._order, AlignedOrder | StackedRunsOrder)
        return LayerMixtureSpace(self._stage.name, graph, self.models, self._ends, steps, self._order.choose)

    def genes_of_mixture(self, weights: np.ndarray) -> np.ndarray:
        """Returns the genes of the path that is nearest to those of `as_mixture`."""
        assert isinstance(self._order, AlignedOrder | StackedRunsOrder)
        return self._with_order(self._order.around(self._order.choose(weights.reshape(self.depth, -1))))

    @property
    def has_quick_repairs(self) -> bool:
        """Returns whether any skip has a quick repair, which needs a last matrix that adds to the hidden state."""
        return bool(self._skips and self._skips[2])

    def with_skips(self, fit: Fit, factors: Factors) -> Self:
        """Returns the space in which each skip has its quick repair, from the factors that a `SkipRequest` names."""
        keys: dict[tuple[str, int], list[str]] = {}
        for key in sorted(
            {name.rpartition(".")[0] for name in factors.tensors}, key=lambda key: int(key.split("/")[-2])
        ):
            model, layer, _, _ = key.rsplit("/", 3)
            keys.setdefault((model, int(layer)), []).append(key)
        space = copy.copy(self)
        space._skips = fit, factors, keys
        return space

    def _quick_repair(self, hops: Sequence[Hop]) -> Fit | None:
        if self._skips is None:
            return None
        (fit, factors, known), keys = self._skips, {}
        for slot, (hop, skipped) in enumerate(self._with_skipped(hops)):
            if repairs := known.get(hop[:2], [])[:skipped]:
                keys[str(TensorKey(slot, repairs[-1].rpartition("/")[2]))] = repairs[-1]
        return fit.with_factors(factors, keys=keys) if keys else None

    def _with_skipped(self, hops: Sequence[Hop]) -> Iterator[tuple[Hop, int]]:
        """Yields each hop with the number of depths that the path leaves out after it."""
        for hop, following in zip(hops, [*(each.layer for each in hops[1:]), self.depth], strict=True):
            yield hop, max(0, following - hop.layer - 1)

    def starting_from(self, saved: SavedStage) -> tuple[Self, np.ndarray]:
        space = copy.copy(self)
        if isinstance(saved, Unchanged) and saved.model in self.models:
            path = [place for place, (name, _) in enumerate(self._layers) if name == saved.model]
        elif isinstance(saved, LayerPath) and {hop[:2] for hop in saved.path} <= set(self._layers):
            path, space._inherited = [self._layers.index(hop[:2]) for hop in saved.path], self._inherited.clone()
            space._inherited[path] = torch.from_numpy(np.log([hop.scale for hop in saved.path]).cumsum())
        else:
            raise InputError("it is not a path through this stage's models")
        genes = self._with_order(self._order.encode(path))
        for slot, weight in (getattr(saved, "blend_next", None) or {}).items():
            if (layer := self._layers[path[slot]]) not in self._blendable:
                raise InputError("it blends neighbouring layers, which needs a depth budget and `fit: false`")
            genes[len(self._order.start) + layer[1]] = weight / _BLEND_STEP
        return space, genes

    def gene_gradient(self, genes: np.ndarray, gradient: Gradient) -> np.ndarray:
        scale_genes = torch.tensor(genes[self._split :], requires_grad=True)
        with torch.enable_grad():
            scales = self._scales(scale_genes, self._path(genes))
        return self._join(0.0, torch.autograd.grad(scales, scale_genes, torch.from_numpy(gradient.scales))[0].numpy())

    def subspace(self, start: np.ndarray, warm: np.ndarray | None, has_gradients: bool) -> Subspace:
        if warm is None and not has_gradients:
            return Subspace(start, self._join(1.0, self._stage.sigma or self._scaling.sigma))
        # Scales that a gradient will set for the new path would only blur the ranking of paths.
        origin = start if warm is None else warm
        learnt = (origin - start) * (self._stage.sigma or 0.2)
        return Subspace(origin, np.vstack([np.eye(self._split, len(origin)), learnt]))

    def _scales(self, genes: Tensor, path: list[int]) -> Tensor:
        layers = torch.tensor(path)
        log_stream = (self._scaling.log_stream(genes, layers) + self._inherited[layers])[1:]
        log_stream = log_stream.clamp(*(math.log(limit) for limit in STREAM_RANGE))
        return torch.nn.functional.pad(log_stream, (2, 0)).diff().exp()

    def _hops(self, genes: np.ndarray, path: list[int]) -> tuple[Hop, ...]:
        scales = self._scales(torch.from_numpy(genes[self._split :]), path).tolist()
        return tuple(Hop(*self._layers[layer], round(scale, 6)) for layer, scale in zip(path, scales, strict=True))

    def _path(self, genes: np.ndarray) -> list[int]:
        return self._order.path(genes[: len(self._order.start)])

    def _with_order(self, genes: np.ndarray) -> np.ndarray:
        """Returns all genes, given the order's: no layer is blended, and every scale is 1."""
        return self._join(np.pad(genes, (0, self._split - len(genes)), constant_values=-_BLEND_MARGIN), 0.0)

    def _join(self, order: np.ndarray | float, scaling: np.ndarray | float) -> np.ndarray:
        return np.concatenate([np.broadcast_to(order, self._split), np.broadcast_to(scaling, self._scaling.size)])


def _layer_order(stage: Stage, depths: Sequence[int], best: int) -> LayerOrder:
    if stage.paper_start:
        return StackedOrder(depths, stage.repeats, stage.max_layers)
    if stage.order == "stacked":
        return StackedRunsOrder(depths, stage.repeats, stage.max_layers, stage.population or 0)
    if stage.shrinks(depths):
        return FixedLengthOrder(depths, best, _lengths(stage, depths))
    return AlignedOrder(depths, best, stage.max_layers)


def _lengths(stage: Stage, depths: Sequence[int]) -> list[int]:
    """Returns the lengths of the paths under a depth budget. For a Pareto front, they reach up to the full depth."""
    count = _DEPTHS_ON_A_FRONT if OPTIMIZERS[stage.optimizer].keeps_a_front else 1
    return sorted({round(each) for each in np.linspace(stage.max_layers or 0, min(depths), count)})


def _blend_weight(gene: float) -> float:
    return round(float(np.clip(_BLEND_STEP * gene, 0, _MAX_BLEND)), 2)
