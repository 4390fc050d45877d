"""How genes choose a path. Layers are numbered through all inputs, model after model."""

from collections.abc import Sequence
from statistics import NormalDist
from typing import Protocol

import numpy as np

from evomerge.errors import InputError

_NOT_EXPRESSIBLE = "this order cannot express its path"


class LayerOrder(Protocol):
    """Maps genes, in units of σ, to a path. `longest` is the most layers that a path can have."""

    start: np.ndarray
    longest: int

    def path(self, genes: np.ndarray) -> list[int]:
        """Returns the layers that these genes choose, in order."""

    def encode(self, path: list[int]) -> np.ndarray:
        """Returns genes that give this path, or raises if there are none."""


class StackedOrder:
    """Lists all layers `repeats` times, as the paper does. A slot is on the path if its gene is positive."""

    def __init__(self, depths: Sequence[int], repeats: int, max_layers: int | None) -> None:
        self._layers, self._last = sum(depths), depths[0] - 1
        self._free = np.ones(self._layers * repeats, bool)
        self._free[[0, self._last]] = False  # the first model's first and last layers stay in place
        self.longest = min(max_layers or len(self._free), len(self._free))
        self.start = np.where(np.arange(len(self._free)) < depths[0], 2.0, 0.0)

    def path(self, genes: np.ndarray) -> list[int]:
        on = np.flatnonzero(self._free & (genes > 0))
        kept = np.sort(on[np.argsort(-genes[on], kind="stable")[: self.longest - 2]])
        return [0, *(kept % self._layers).tolist(), *([self._last] if self._last else [])]

    def encode(self, path: list[int]) -> np.ndarray:
        genes, slots = np.full(len(self._free), -2.0), iter(np.flatnonzero(self._free))
        for layer in path[1:-1]:
            genes[next((slot for slot in slots if slot % self._layers == layer), 0)] = 2.0
        if self.path(genes) != path:
            raise InputError(_NOT_EXPRESSIBLE)
        return genes


class AlignedOrder:
    """Takes each depth's layer from the input with the highest gene. One more gene may skip or repeat it.

    Swapping a layer is then one change, where on/off genes need two.
    """

    _HEAD_START = 1.0

    def __init__(self, depths: Sequence[int], best: int, max_layers: int | None) -> None:
        deepest = max(depths)
        # At first, one path in 16 skips a layer, and as many repeat one.
        self._rare = NormalDist().inv_cdf(1 - 1 / (16 * deepest))
        self.longest = min(max_layers or 2 * deepest, 2 * deepest)
        # A shallower input's layers are spread evenly over the depths; choosing it between them adds no layer.
        self._layer_at = np.full((len(depths), deepest), -1)
        self.depth_of = np.concatenate([np.linspace(0, deepest - 1, depth).round().astype(int) for depth in depths])
        self._input_of = np.repeat(np.arange(len(depths)), depths)
        self._layer_at[self._input_of, self.depth_of] = np.arange(sum(depths))
        genes = np.zeros((len(depths) + 1, deepest))
        genes[best] = self._HEAD_START
        self.start = genes.ravel()

    def path(self, genes: np.ndarray) -> list[int]:
        *preferences, keenness = genes.reshape(-1, self._layer_at.shape[1])
        layers = self._layer_at[np.argmax(preferences, 0), np.arange(len(keenness))]
        # A layer's first and second visit, each with how much it is wanted. A path keeps the most wanted.
        wanted = np.where(layers[:, None] < 0, -np.inf, keenness[:, None] + [self._rare, -self._rare]).ravel()
        count = np.clip((wanted > 0).sum(), 1, self.longest)
        return layers[np.sort(np.argsort(-wanted, kind="stable")[:count]) // 2].tolist()

    def encode(self, path: list[int]) -> np.ndarray:
        genes = np.zeros_like(self.start).reshape(-1, self._layer_at.shape[1])
        genes[self._input_of[path], self.depth_of[path]] = self._HEAD_START
        genes[-1] = (np.bincount(self.depth_of[path], minlength=genes.shape[1]) - 1) * 1.5 * self._rare
        if self.path(genes.ravel()) != path:
            raise InputError(_NOT_EXPRESSIBLE)
        return genes.ravel()


class FixedLengthOrder(AlignedOrder):
    """Keeps the first layer and the most wanted of the others, so that every path is as long as a depth budget."""

    _MARGIN = 1.3  # at first, a candidate exchanges one or two layers

    def __init__(self, depths: Sequence[int], best: int, length: int) -> None:
        super().__init__(depths, best, length)
        self._best = best
        self.start = self.encode(self.cuts()[-1])

    def cuts(self) -> list[list[int]]:
        """Returns the best input's paths without a run of layers: every third, every second, or a whole block."""
        layers = self._layer_at[self._best][self._layer_at[self._best] >= 0].tolist()
        runs = (
            range(first, len(layers), step)[: len(layers) - self.longest]
            for step in (3, 2, 1)
            for first in range(1, len(layers))
        )
        paths = ([layer for place, layer in enumerate(layers) if place not in run] for run in runs)
        return [path for path in paths if len(path) == self.longest]

    def path(self, genes: np.ndarray) -> list[int]:
        *preferences, keenness = genes.reshape(-1, self._layer_at.shape[1])
        chosen = np.argmax(np.where(self._layer_at < 0, -np.inf, preferences), 0)
        kept = np.sort([0, *(1 + np.argsort(-keenness[1:], kind="stable")[: self.longest - 1])])
        return self._layer_at[chosen[kept], kept].tolist()

    def encode(self, path: list[int]) -> np.ndarray:
        genes = np.zeros((len(self._layer_at) + 1, self._layer_at.shape[1]))
        genes[self._input_of[path], self.depth_of[path]] = self._HEAD_START
        genes[-1] = np.where(np.isin(np.arange(genes.shape[1]), self.depth_of[path]), self._MARGIN, -self._MARGIN)
        if self.path(genes.ravel()) != path:
            raise InputError(_NOT_EXPRESSIBLE)
        return genes.ravel()
