"""A model as a hashable value: for each tensor, a term that says how to compute it."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from evomerge.checkpoint.layer_config import Traits
from evomerge.checkpoint.rows import Rows
from evomerge.checkpoint.source import SourceTerm
from evomerge.checkpoint.tensors import Key, Stored


class Blended(NamedTuple):
    method: str
    base: "Term | None"
    inputs: tuple["Term", ...]
    settings: tuple[tuple[str, Any], ...]  # the method's parameters; a tuple for one that each input has
    mask_keys: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.inputs[0].shape


class Scaled(NamedTuple):
    """(term + offset) · factor − offset."""

    term: "Term"
    factor: float
    offset: float

    @property
    def shape(self) -> tuple[int, ...]:
        return self.term.shape


Term = SourceTerm | Blended | Scaled
Terms = tuple[tuple[str, Term], ...]  # by role


class Layer(NamedTuple):
    terms: Terms
    origin: int  # its index in the source that it comes from
    traits: Traits
    scale: float = 1.0  # of the hop into it


class Model(NamedTuple):
    ends: Terms
    layers: tuple[Layer, ...]
    owner: str | None = None  # the source whose own config and tokenizer it runs with, if not the result's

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

    @property
    def distinct_size(self) -> int:
        """The number of parameters, with a tensor that is used twice counted once."""
        return sum(map(entries, {term for _, term in self.items()}))


def leaves(term: Any) -> Iterator[Stored]:
    """Yields the stored tensors that a term is computed from."""
    if isinstance(term, Stored):
        yield term
    elif isinstance(term, Rows):
        yield from leaves(term.parts)
    elif isinstance(term, tuple):
        yield from (leaf for part in term for leaf in leaves(part))


def entries(term: Term) -> int:
    return math.prod(term.shape)
