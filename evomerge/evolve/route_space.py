"""Data-flow space: genes choose a path through the inputs' layers, and a scale for each hop."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from evomerge.engine.gradient import Gradient
from evomerge.errors import InputError
from evomerge.evolve import scalings
from evomerge.evolve.orders import Aligned, Order, Stacked
from evomerge.evolve.settings import Stage
from evomerge.evolve.space import Chart
from evomerge.merge.description import Hop, Route, Step
from evomerge.merge.folding import STREAM_RANGE
from evomerge.merge.library import Library


class RouteSpace:
    """The order's genes come first, then the scaling's."""

    has_discrete_genes = changes_anything = True

    def __init__(self, stage: Stage, library: Library, inputs: Sequence[str], best: str) -> None:
        self._stage = stage
        depths = [len(library.models[name].layers) for name in inputs]
        self._layers = [(name, layer) for name, depth in zip(inputs, depths, strict=True) for layer in range(depth)]
        # An input's own scales belong to its layers, as they would in its checkpoint.
        scales = [[layer.scale for layer in library.models[name].layers] for name in inputs]
        self._inherited = torch.from_numpy(np.concatenate([np.log(each).cumsum() for each in scales]))
        self._order: Order
        if stage.order == "stacked":
            self._order, self._ends = Stacked(depths, stage.repeats, stage.max_layers), inputs[0]
            matrix = scalings.full_matrix(sum(depths))
        else:
            self._order = aligned = Aligned(depths, inputs.index(best), stage.max_layers)
            self._ends, matrix = best, scalings.matrix_by_depth(aligned.depth_of)
        others = {"neural": scalings.network(sum(depths), self._order.longest), "none": scalings.unscaled()}
        self._scaling = others.get(stage.scaling, matrix)
        self._split = len(self._order.start)
        self.start = self._join(self._order.start, 0.0)
        self.rates = self._join(0.0, self._scaling.learning_rate)

    def alone(self, model: str) -> np.ndarray:
        path = [place for place, (name, _) in enumerate(self._layers) if name == model]
        if not path:
            raise InputError(f"it is '{model}' unchanged, which is not among this stage's models")
        return self._join(self._order.encode(path), 0.0)

    def corners(self) -> dict[str, np.ndarray]:
        return {}

    def clip(self, genes: np.ndarray) -> np.ndarray:
        return genes

    def decode(self, genes: np.ndarray) -> Route:
        path = self._order.path(genes[: self._split])
        scales = self._scales(torch.from_numpy(genes[self._split :]), path).tolist()
        hops = tuple(Hop(*self._layers[layer], round(scale, 6)) for layer, scale in zip(path, scales, strict=True))
        return Route(name=self._stage.name, ends=self._ends, path=hops)

    def encode(self, saved: Step) -> np.ndarray:
        if not isinstance(saved, Route) or not {hop[:2] for hop in saved.path} <= set(self._layers):
            raise InputError("it is not a path through this stage's models")
        path = [self._layers.index(hop[:2]) for hop in saved.path]
        self._inherited[path] = torch.from_numpy(np.log([hop.scale for hop in saved.path]).cumsum())
        return self._join(self._order.encode(path), 0.0)

    def pull_back(self, genes: np.ndarray, gradient: Gradient) -> np.ndarray:
        scale_genes = torch.tensor(genes[self._split :], requires_grad=True)
        with torch.enable_grad():
            scales = self._scales(scale_genes, self._order.path(genes[: self._split]))
        return self._join(0.0, torch.autograd.grad(scales, scale_genes, torch.from_numpy(gradient.scales))[0].numpy())

    def chart(self, origin: np.ndarray, learnt: np.ndarray | None) -> Chart:
        if learnt is None:
            return Chart(origin, self._join(1.0, self._stage.sigma or self._scaling.sigma))
        return Chart(origin, np.vstack([np.eye(self._split, len(origin)), learnt * (self._stage.sigma or 0.2)]))

    def _scales(self, genes: Tensor, path: list[int]) -> Tensor:
        layers = torch.tensor(path)
        log_stream = (self._scaling.log_stream(genes, layers) + self._inherited[layers])[1:]
        log_stream = log_stream.clamp(*(math.log(limit) for limit in STREAM_RANGE))
        return torch.nn.functional.pad(log_stream, (2, 0)).diff().exp()

    def _join(self, order: np.ndarray | float, scaling: np.ndarray | float) -> np.ndarray:
        return np.concatenate([np.broadcast_to(order, self._split), np.broadcast_to(scaling, self._scaling.size)])
