"""One whole candidate on the device, in buffers that keep their addresses from one candidate to the next."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from torch import Tensor

from evomerge.checkpoint.tensors import Key
from evomerge.engine.decoder import BoundLayer, Decoder, Parameters
from evomerge.engine.store import Store
from evomerge.merge.terms import Layer, Model, Term, Terms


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
        computed = {key for key, term in terms.items() if self.store.is_computed(term)}
        spare = {
            key: old for key, old in self._buffers.items() if key in computed and old.term.shape == terms[key].shape
        }
        self._buffers = {}
        for key, term in terms.items():
            if key in computed and self.store.dtype == self.store.plan.dtype:
                old = spare.pop(key, None)
                tensor = old.tensor if old and old.term == term else self.store.build(term, old.tensor if old else None)
                self._buffers[key] = _Buffer(term, tensor)
                self._tensors[term] = tensor
            elif term not in self._tensors:
                self._tensors[term] = self.store.tensor(term)

    def release(self) -> None:
        self._buffers, self._tensors, self._layers = {}, {}, {}

    def fetch(self, term: Term) -> Tensor:
        return self._tensors[term] if term in self._tensors else self.store.tensor(term)

    def layer(self, layer: Layer) -> BoundLayer:
        if layer not in self._layers:
            self._layers[layer] = super().layer(layer)
        return self._layers[layer]
