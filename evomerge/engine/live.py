"""One whole candidate on the device, in buffers that keep their addresses from one candidate to the next."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from evomerge.checkpoint.tensors import Key
from evomerge.engine.decoder import BoundLayer, Decoder, Parameters
from evomerge.engine.store import Store
from evomerge.merge.terms import Blended, Layer, Model, Term, Terms, entries


class Weights:
    """Binds each part of a model at the moment that it is needed."""

    def __init__(self, decoder: Decoder, store: Store) -> None:
        self.decoder, self.store = decoder, store

    def fetch(self, term: Term) -> Tensor:
        return self.store.tensor(term)

    def entry(self, ends: Terms) -> Parameters:
        return self.decoder.bind_entry(ends, self.fetch)

    def layer(self, layer: Layer) -> BoundLayer:
        return self.decoder.bind_layer(layer, self.fetch)

    def exit(self, ends: Terms) -> Parameters:
        return self.decoder.bind_exit(ends, self.fetch)

    @contextmanager
    def together(self) -> Iterator[None]:
        with self.store.holding():
            yield


class _Buffer(NamedTuple):
    term: Term
    tensor: Tensor


class LiveWeights(Weights):
    """Holds the last model that was loaded, or as many of its layers as fit. The others are fetched when used."""

    def __init__(self, decoder: Decoder, store: Store) -> None:
        super().__init__(decoder, store)
        self._buffers: dict[Key, _Buffer] = {}
        self._tensors: dict[Term, Tensor] = {}
        self._layers: dict[Layer, BoundLayer] = {}
        self._left_out: set[Terms] = set()

    def load(self, model: Model, spare_bytes: int = 0) -> None:
        """Merges or fetches the model's tensors. It may use `spare_bytes` beyond the plan's live model."""
        self._tensors, self._layers, store = {}, {}, self.store
        converts = any(self.decoder.converts(layer) for layer in (model.layers[0], model.layers[-1]))
        self._left_out = self._layers_that_do_not_fit(model, store.plan.live + spare_bytes, converts)
        # Binding copies the tensors of a layer that it converts.
        held = {None, *(index for index, layer in enumerate(model.layers) if self.holds(layer) and not converts)}
        terms = {key: term for key, term in model.items() if key.layer in held}
        buffered = store.dtype == store.plan.dtype
        blends = {key: t for key, t in terms.items() if buffered and isinstance(t, Blended) and store.is_computed(t)}
        self._buffers = {
            k: old for k, old in self._buffers.items() if k in blends and old.term.shape == blends[k].shape
        }
        stale = []
        for key, term in blends.items():
            old = self._buffers.pop(key, None)
            if term in self._tensors:  # a path runs this layer twice
                continue
            tensor = old.tensor if old else torch.empty(term.shape, dtype=store.dtype, device=store.device)
            if old is None or old.term != term:
                stale.append((term, tensor))
            self._buffers[key], self._tensors[term] = _Buffer(term, tensor), tensor
        store.blend_into(stale)
        for other in (term for key, term in terms.items() if key not in blends):
            self._tensors[other] = self.fetch(other)

    def holds(self, layer: Layer) -> bool:
        """Whether the layer's tensors stay at their addresses until the next model is loaded."""
        return not self._left_out or layer.terms not in self._left_out

    def release(self) -> None:
        self._buffers, self._tensors, self._layers, self._left_out = {}, {}, {}, set()
        self.store.lend(0)

    def fetch(self, term: Term) -> Tensor:
        return self._tensors[term] if term in self._tensors else self.store.tensor(term)

    def layer(self, layer: Layer) -> BoundLayer:
        if not self.holds(layer):
            return super().layer(layer)
        if (unscaled := layer._replace(scale=1.0)) not in self._layers:
            self._layers[unscaled] = super().layer(unscaled)
        return self._layers[unscaled]._replace(scale=layer.scale)

    def _layers_that_do_not_fit(self, model: Model, room: int, converts: bool) -> set[Terms]:
        """A path through several models may need more than `room`. It then borrows from the resident tensors."""
        store, itemsize = self.store, self.store.plan.dtype.itemsize
        store.lend(0)
        if model.size * itemsize <= room:
            return set()
        seen: set[Term] = set()
        costs: dict[Terms, int] = {}
        for part in dict.fromkeys((model.ends, *(layer.terms for layer in model.layers))):
            copied = {term for _, term in part if converts or not (term in seen or store.is_ready(term))}
            costs[part] = sum(map(entries, copied)) * itemsize
            seen.update(term for _, term in part)
        room += store.lend(max(0, sum(costs.values()) - room), seen) - costs.pop(model.ends)
        left_out = set()
        for part, cost in costs.items():
            if cost > max(0, room):
                left_out.add(part)
            else:
                room -= cost
        return left_out
