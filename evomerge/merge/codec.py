"""A model as plain numbers, which mean the same on any machine that has opened the same sources."""

from typing import Any

from evomerge.merge.library import Library
from evomerge.merge.terms import Blended, Layer, Model, Scaled, Term, Terms


class Codec:
    def __init__(self, library: Library) -> None:
        # A source's tensor is known by its place and not by its file, because a cache of hub models may lie anywhere.
        models = [*map(library.models.__getitem__, library.sources), *map(library.original, library.sources)]
        self._terms = [term for model in models for _, term in model.items()]
        self._places = {term: place for place, term in enumerate(self._terms)}

    def encode(self, model: Model) -> Any:
        layers = [(self._encode_all(layer.terms), *layer[1:]) for layer in model.layers]
        return self._encode_all(model.ends), layers, model.owner

    def decode(self, code: Any) -> Model:
        ends, layers, owner = code
        return Model(self._decode_all(ends), tuple(Layer(self._decode_all(t), *rest) for t, *rest in layers), owner)

    def _encode_all(self, terms: Terms) -> Any:
        return [(role, self._encode(term)) for role, term in terms]

    def _decode_all(self, codes: Any) -> Terms:
        return tuple((role, self._decode(code)) for role, code in codes)

    def _encode(self, term: Term) -> Any:
        if isinstance(term, Blended):
            return term.method, term.base and self._encode(term.base), [*map(self._encode, term.inputs)], *term[3:]
        if isinstance(term, Scaled):
            return self._encode(term.term), term.factor, term.offset
        return self._places[term]

    def _decode(self, code: Any) -> Term:
        if isinstance(code, int):
            return self._terms[code]
        if not isinstance(code[0], str):
            return Scaled(self._decode(code[0]), *code[1:])
        method, base, inputs, *rest = code
        return Blended(method, None if base is None else self._decode(base), tuple(map(self._decode, inputs)), *rest)
