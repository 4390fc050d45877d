"""A model as a hashable value: for each tensor, a term that says how to compute it."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from evomerge.checkpoint.architecture import Traits
from evomerge.checkpoint.remapped_rows import RemappedRows
from evomerge.checkpoint.source import SourceTensor
from evomerge.checkpoint.tensors import StoredTensor, TensorKey


class MergedTensor(NamedTuple):
    method: str
    base: "LazyTensor | None"
    inputs: tuple["LazyTensor", ...]
    settings: tuple[tuple[str, Any], ...]  # the method's parameters; a tuple for one that each input has
    mask_keys: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.inputs[0].shape


class ScaledTensor(NamedTuple):
    """(term + offset) · factor − offset."""

    lazy: "LazyTensor"
    factor: float
    offset: float

    @property
    def shape(self) -> tuple[int, ...]:
        return self.lazy.shape


LazyTensor = SourceTensor | MergedTensor | ScaledTensor
LazyTensors = tuple[tuple[str, LazyTensor], ...]  # by role


class LazyLayer(NamedTuple):
    lazy_tensors: LazyTensors
    origin: int  # its index in the source that it comes from
    traits: Traits
    scale: float = 1.0  # of the hop into it


class LazyModel(NamedTuple):
    ends: LazyTensors
    layers: tuple[LazyLayer, ...]
    owner: str | None = None  # the source whose own config and tokenizer it runs with, if not the result's

    def items(self) -> Iterator[tuple[TensorKey, LazyTensor]]:
        yield from ((TensorKey(None, role), lazy) for role, lazy in self.ends)
        for index, layer in enumerate(self.layers):
            yield from ((TensorKey(index, role), lazy) for role, lazy in layer.lazy_tensors)

    @property
    def origins(self) -> list[int]:
        return [layer.origin for layer in self.layers]

    @property
    def size(self) -> int:
        return sum(numel(lazy) for _, lazy in self.items())

    @property
    def distinct_size(self) -> int:
        """The number of parameters, with a tensor that is used twice counted once."""
        return sum(map(numel, {lazy for _, lazy in self.items()}))


def leaves(lazy: Any) -> Iterator[StoredTensor]:
    """Yields the stored tensors that a term is computed from."""
    if isinstance(lazy, StoredTensor):
        yield lazy
    elif isinstance(lazy, RemappedRows):
        yield from leaves(lazy.parts)
    elif isinstance(lazy, tuple):
        yield from (leaf for part in lazy for leaf in leaves(part))


def numel(lazy: LazyTensor) -> int:
    return math.prod(lazy.shape)
