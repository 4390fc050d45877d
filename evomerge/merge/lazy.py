"""Defines lazy tensors and models: hashable values that say how to compute weights, without holding them."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from evomerge.checkpoint.architecture import LayerConfig
from evomerge.checkpoint.remapped_rows import RemappedRows
from evomerge.checkpoint.source import SourceTensor
from evomerge.checkpoint.tensors import StoredTensor, TensorKey
from evomerge.merge.factors import Correction


class MergedTensor(NamedTuple):
    """Describes the tensor that a merge method computes from its inputs and an optional base."""

    method: str
    base: "LazyTensor | None"
    inputs: tuple["LazyTensor", ...]
    settings: tuple[tuple[str, Any], ...]  # the method's parameters; a per-input one is a tuple
    mask_keys: tuple[int, ...]  # the seed of each input's random mask
    correction: Correction | None = None  # what a fit adds to the method's result

    @property
    def shape(self) -> tuple[int, ...]:
        """Returns the shape of the merged tensor, which is that of its inputs."""
        return self.inputs[0].shape


class ScaledTensor(NamedTuple):
    """Describes the tensor (lazy + offset) · factor − offset, which has a hop scale folded in."""

    lazy: "LazyTensor"
    factor: float
    offset: float

    @property
    def shape(self) -> tuple[int, ...]:
        """Returns the shape of the tensor that is scaled."""
        return self.lazy.shape


LazyTensor = SourceTensor | MergedTensor | ScaledTensor
LazyTensors = tuple[tuple[str, LazyTensor], ...]  # pairs of a `TensorKey.role` and its tensor


class LazyLayer(NamedTuple):
    """Holds the lazy tensors of one decoder layer, with its per-layer config values and its hop scale."""

    lazy_tensors: LazyTensors
    origin: int  # its index in the source that it comes from
    traits: LayerConfig
    scale: float = 1.0  # multiplies the hidden state that enters this layer

    def is_like(self, other: "LazyLayer") -> bool:
        """Returns whether both layers have tensors of the same roles and shapes."""
        ours, theirs = ([(role, lazy.shape) for role, lazy in each.lazy_tensors] for each in (self, other))
        return ours == theirs


class LazyModel(NamedTuple):
    """Holds a model as lazy tensors. `ends` are those outside the layers: embeddings, final norm and head."""

    ends: LazyTensors
    layers: tuple[LazyLayer, ...]
    owner: str | None = None  # the source whose own config and tokenizer it runs with, if not the result's

    def items(self) -> Iterator[tuple[TensorKey, LazyTensor]]:
        """Yields the key and the lazy tensor of every weight, starting with those outside the layers."""
        yield from ((TensorKey(None, role), lazy) for role, lazy in self.ends)
        for index, layer in enumerate(self.layers):
            yield from ((TensorKey(index, role), lazy) for role, lazy in layer.lazy_tensors)

    def without_corrections(self, is_own: Callable[[LazyTensor], bool]) -> "LazyModel":
        """Returns the model as it is before its own fit. Tensors that it takes over as they are keep theirs."""

        def plain(lazy_tensors: LazyTensors) -> LazyTensors:
            return tuple(
                (role, t._replace(correction=None) if isinstance(t, MergedTensor) and is_own(t) else t)
                for role, t in lazy_tensors
            )

        return self._replace(layers=tuple(each._replace(lazy_tensors=plain(each.lazy_tensors)) for each in self.layers))

    @property
    def origins(self) -> list[int]:
        """Returns the index that each layer has in the source that it comes from."""
        return [layer.origin for layer in self.layers]

    @property
    def size(self) -> int:
        """Returns the number of parameters, counting a repeated tensor each time it is used."""
        return sum(numel(lazy) for _, lazy in self.items())

    @property
    def distinct_size(self) -> int:
        """Returns the number of parameters, counting a repeated tensor once."""
        return sum(map(numel, {lazy for _, lazy in self.items()}))


def leaves(lazy: Any) -> Iterator[StoredTensor]:
    """Yields the stored tensors that a lazy tensor is computed from."""
    if isinstance(lazy, StoredTensor):
        yield lazy
    elif isinstance(lazy, RemappedRows):
        yield from leaves(lazy.parts)
    elif isinstance(lazy, Correction):
        yield from lazy.operands
    elif isinstance(lazy, tuple):
        yield from (leaf for part in lazy for leaf in leaves(part))


def keeps_float32(lazy: LazyTensor) -> bool:
    """Returns whether the tensor stays in float32 whatever the output dtype, as a router's bias does."""
    return keeps_float32(lazy.inputs[0]) if isinstance(lazy, MergedTensor) else getattr(lazy, "keeps_float32", False)


def numel(lazy: LazyTensor) -> int:
    """Returns the number of entries of a lazy tensor, without computing it."""
    return math.prod(lazy.shape)
