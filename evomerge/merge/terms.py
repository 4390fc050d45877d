"""A model as a hashable value: for each tensor, a term that says how to compute it."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from evomerge.checkpoint.adapter import Adapted
from evomerge.checkpoint.layer_config import Traits
from evomerge.checkpoint.tensors import Key, Stored


class Blended(NamedTuple):
    method: str
    normalize: bool
    base: "Term"
    inputs: tuple["Term", ...]
    weights: tuple[float, ...]
    densities: tuple[float, ...]
    mask_keys: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base.shape


class Scaled(NamedTuple):
    """(term + offset) · factor − offset."""

    term: "Term"
    factor: float
    offset: float

    @property
    def shape(self) -> tuple[int, ...]:
        return self.term.shape


Term = Stored | Adapted | Blended | Scaled
Terms = tuple[tuple[str, Term], ...]  # by role


class Layer(NamedTuple):
    terms: Terms
    origin: int  # its index in the source that it comes from
    traits: Traits
    scale: float = 1.0  # of the hop into it


class Model(NamedTuple):
    ends: Terms
    layers: tuple[Layer, ...]

    def items(self) -> Iterator[tuple[Key, Term]]:
        yield from ((Key(None, role), term) for role, term in self.ends)
        for index, layer in enumerate(self.layers):
            yield from ((Key(index, role), term) for role, term in layer.terms)

    @property
    def origins(self) -> list[int]:
        return [layer.origin for layer in self.layers]

    @property
    def size(self) -> int:
        return sum(entries(term) for _, term in self.items())


def entries(term: Term) -> int:
    return math.prod(term.shape)
