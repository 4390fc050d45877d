"""One whole candidate on the device, in buffers that keep their addresses from one candidate to the next."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from evomerge.checkpoint.tensors import Key
from evomerge.engine.decoder import BoundLayer, Decoder, Parameters
from evomerge.engine.store import Store
from evomerge.merge.terms import Blended, Layer, Model, Term, Terms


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
    """Has every part of the last model loaded ready."""

    def __init__(self, decoder: Decoder, store: Store) -> None:
        super().__init__(decoder, store)
        self._buffers: dict[Key, _Buffer] = {}
        self._tensors: dict[Term, Tensor] = {}
        self._layers: dict[Layer, BoundLayer] = {}

    def load(self, model: Model) -> None:
        self._tensors, self._layers = {}, {}
        terms = dict(model.items())
        if any(self.decoder.converts(layer) for layer in (model.layers[0], model.layers[-1])):
            terms = {key: term for key, term in terms.items() if key.layer is None}  # binding copies the others
        store = self.store
        buffered = store.dtype == store.plan.dtype
        blends = {key: t for key, t in terms.items() if buffered and isinstance(t, Blended) and store.is_computed(t)}
        self._buffers = {
            k: old for k, old in self._buffers.items() if k in blends and old.term.shape == blends[k].shape
        }
        stale = []
        for key, term in blends.items():
            old = self._buffers.pop(key, None)
            tensor = old.tensor if old else torch.empty(term.shape, dtype=store.dtype, device=store.device)
            if old is None or old.term != term:
                stale.append((term, tensor))
            self._buffers[key], self._tensors[term] = _Buffer(term, tensor), tensor
        store.blend_into(stale)
        self._tensors |= {term: self.fetch(term) for key, term in terms.items() if key not in blends}

    def release(self) -> None:
        self._buffers, self._tensors, self._layers = {}, {}, {}

    def fetch(self, term: Term) -> Tensor:
        return self._tensors[term] if term in self._tensors else self.store.tensor(term)

    def layer(self, layer: Layer) -> BoundLayer:
        if layer not in self._layers:
            self._layers[layer] = super().layer(layer)
        return self._layers[layer]
