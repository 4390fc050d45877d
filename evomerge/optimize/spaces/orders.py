"""How genes choose a path. Layers are numbered through all inputs, model after model."""

import math
from collections.abc import Callable, Sequence
from statistics import NormalDist
from typing import Protocol

import numpy as np

from evomerge.errors import InputError


class LayerOrder(Protocol):
    """Maps genes, in units of σ, to a path. `longest` is the most layers that a path can have."""

    start: np.ndarray
    longest: int

    def path(self, genes: np.ndarray) -> list[int]:
        """Returns the layers that these genes choose, in order."""

    def encode(self, path: list[int]) -> np.ndarray:
        """Returns genes that give this path, or raises if there are none."""


class StackedOrder:
    """Lists all layers `repeats` times, as the paper does. A slot is on the path if its gene is positive.

    It starts as the paper does: idle slots lie on the threshold, so that half of them are on in any candidate.
    """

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
        return _checked(self, self._slot_genes(path), path)

    def _slot_genes(self, path: list[int]) -> np.ndarray:
        genes, slots = np.full(len(self._free), -2.0), iter(np.flatnonzero(self._free))
        for layer in path[1:-1]:
            genes[next((slot for slot in slots if slot % self._layers == layer), 0)] = 2.0
        return genes


class StackedRunsOrder(StackedOrder):
    """Has the paper's slots, and further genes for the depths at which the path goes on in the next listed model.

    Handing one layer to another model moves all later ones to later slots, which single slots never do together.
    """

    def __init__(self, depths: Sequence[int], repeats: int, max_layers: int | None, population: int = 0) -> None:
        super().__init__(depths, repeats, max_layers)
        self._depth_of = np.concatenate([(np.arange(depth) + 0.5) / depth for depth in [*depths] * repeats])
        self._run_of = np.repeat(np.arange(len(depths) * repeats), [*depths] * repeats)
        # At first, each repetition of the first model has an equal share of its layers.
        self._switches = (np.arange(len(depths) * repeats - 1) // len(depths) + 1) / repeats
        self._step, self._input_of_run = max(1 / 24, 0.5 / depths[0]), np.tile(np.arange(len(depths)), repeats)
        # Changing a single slot mostly does harm, and hides what other genes do. Only a large population can afford it.
        changes = float(np.clip(population / 128, 1 / 16, 1))
        self._margin = NormalDist().inv_cdf(1 - min(changes / len(self._free), 1 / 16))
        self.start = np.zeros(len(self._free) + len(self._switches))

    def path(self, genes: np.ndarray) -> list[int]:
        slots, switches = np.split(genes, [len(self._free)])
        return super().path(slots + self._offsets(switches))

    def encode(self, path: list[int]) -> np.ndarray:
        if path == self.path(self.start):
            return self.start
        switches = self.start[len(self._free) :]
        slots = self._margin * np.sign(self._slot_genes(path)) - self._offsets(switches)
        return _checked(self, np.concatenate([slots, switches]), path)

    def choose(self, weights: np.ndarray) -> np.ndarray:
        """Returns the input of each depth, in the sequence of runs that has most of these [depth, input] weights."""
        totals = [np.zeros(len(self._input_of_run))]
        for row in weights[1:-1]:
            totals.append(np.maximum.accumulate(totals[-1]) + row[self._input_of_run])
        runs = [len(self._input_of_run) - 1]
        for total in reversed(totals[1:]):
            runs.append(int(total[: runs[-1] + 1].argmax()))
        return np.pad(self._input_of_run[runs[:0:-1]], 1)[: len(weights)]

    def around(self, inputs: np.ndarray) -> np.ndarray:
        """Returns the genes that take each depth's layer from these inputs, which `choose` gave."""
        runs, count = [0], self._input_of_run.max() + 1
        for each in inputs[1:-1]:
            runs.append(runs[-1] + (each - runs[-1]) % count)
        switches = np.searchsorted(runs, np.arange(len(self._switches)), side="right") / len(inputs)
        return np.concatenate([np.zeros(len(self._free)), (switches - self._switches) / self._step])

    def _offsets(self, switches: np.ndarray) -> np.ndarray:
        runs = np.searchsorted(np.sort(self._switches + self._step * switches), self._depth_of)
        is_on = (runs == self._run_of) & (self._depth_of > self._depth_of[0])
        return np.where(is_on & (self._depth_of < self._depth_of[self._last]), self._margin, -self._margin)


class AlignedOrder:
    """Takes each depth's layer from the input with the highest gene. One more gene may skip or repeat it.

    Swapping a layer is then one change, where on/off genes need two.
    """

    _HEAD_START, _SWAPS = 1.0, 2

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
        return _checked(self, self._genes(path, lambda visits: (visits - 1) * 1.5 * self._rare), path)

    def choose(self, weights: np.ndarray) -> np.ndarray:
        """Returns the input that has most of these [depth, input] weights at each depth."""
        return weights.argmax(1)

    def around(self, inputs: np.ndarray) -> np.ndarray:
        """Returns genes that take each depth's layer from these inputs, with candidates that swap only a few."""
        chance = min(0.24, self._SWAPS / (self._layer_at.size - len(inputs)))  # that one rival layer wins
        path = self._layer_at[inputs, np.arange(len(inputs))].tolist()
        return NormalDist(0, math.sqrt(2)).inv_cdf(1 - chance) * self.encode(path)

    def _genes(self, path: list[int], keenness: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        genes = np.zeros((len(self._layer_at) + 1, self._layer_at.shape[1]))
        genes[self._input_of[path], self.depth_of[path]] = self._HEAD_START
        genes[-1] = keenness(np.bincount(self.depth_of[path], minlength=genes.shape[1]))
        return genes.ravel()


class FixedLengthOrder(AlignedOrder):
    """Keeps the first layer and the most wanted of the others, so that every path has one of a few given lengths.

    The last gene chooses among the lengths, and the first of them is the depth budget.
    """

    _MARGIN = 1.3  # at first, a candidate exchanges one or two layers

    def __init__(self, depths: Sequence[int], best: int, lengths: Sequence[int]) -> None:
        super().__init__(depths, best, max(lengths))
        self._lengths, first = list(lengths), sum(depths[:best])
        self.start = self.encode(list(range(first, first + lengths[0])))

    def path(self, genes: np.ndarray) -> list[int]:
        *preferences, keenness = genes[:-1].reshape(-1, self._layer_at.shape[1])
        length = self._lengths[int(np.clip(round(genes[-1]), 0, len(self._lengths) - 1))]
        chosen = np.argmax(np.where(self._layer_at < 0, -np.inf, preferences), 0)
        kept = np.sort([0, *(1 + np.argsort(-keenness[1:], kind="stable")[: length - 1])])
        return self._layer_at[chosen[kept], kept].tolist()

    def encode(self, path: list[int]) -> np.ndarray:
        genes = self._genes(path, lambda visits: np.where(visits, self._MARGIN, -self._MARGIN))
        return _checked(self, np.append(genes, np.searchsorted(self._lengths, len(path))), path)


def _checked(order: LayerOrder, genes: np.ndarray, path: list[int]) -> np.ndarray:
    if order.path(genes) != path:
        raise InputError("this order cannot express its path")
    return genes
