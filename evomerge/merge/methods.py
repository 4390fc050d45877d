"""The merge methods, as elementwise functions of float32 tensors.

They use only operations that round the same way compiled or not, on any device.
"""

from collections.abc import Callable
from functools import reduce
from typing import Literal, NamedTuple

import torch
from torch import Tensor

MASK_BITS = 24


class Operands(NamedTuple):
    """A stretch of one tensor in every input. The coefficients hold one entry per input."""

    base: Tensor
    inputs: list[Tensor]
    position: Tensor  # of each entry within the whole tensor
    weights: Tensor
    cuts: Tensor  # what decides whether an entry is kept: see `Method.trim`
    rescales: Tensor
    mask_keys: Tensor
    normalize: bool


def linear(x: Operands) -> Tensor:
    return _weighted_sum(x.inputs, x)


def task_arithmetic(x: Operands) -> Tensor:
    return x.base + _weighted_sum(_task_vectors(x), x)


def dare_linear(x: Operands) -> Tensor:
    return x.base + _weighted_sum(_dropped_at_random(x), x)


def dare_ties(x: Operands) -> Tensor:
    return x.base + _elected_sum(_dropped_at_random(x), x)


def ties(x: Operands) -> Tensor:
    largest = [vector * (vector.abs() >= x.cuts[i]) for i, vector in enumerate(_task_vectors(x))]
    return x.base + _elected_sum(largest, x)


class Method(NamedTuple):
    combine: Callable[[Operands], Tensor]
    needs_base: bool = True
    # What a density means: the chance that an entry is kept, or the share of the largest that are.
    trim: Literal["random", "magnitude"] | None = None


METHODS = {
    "linear": Method(linear, needs_base=False),
    "task_arithmetic": Method(task_arithmetic),
    "dare_linear": Method(dare_linear, trim="random"),
    "dare_ties": Method(dare_ties, trim="random"),
    "ties": Method(ties, trim="magnitude"),
}


def _task_vectors(x: Operands) -> list[Tensor]:
    return [tensor - x.base for tensor in x.inputs]


def _dropped_at_random(x: Operands) -> list[Tensor]:
    return [
        vector * x.rescales[i] * _is_below(draw(x.position, x.mask_keys[i]).float(), x.cuts[i])
        for i, vector in enumerate(_task_vectors(x))
    ]


def draw(position: Tensor, key: Tensor) -> Tensor:
    """A uniform integer below 2 ** MASK_BITS for each position, from wrapping int32 arithmetic."""
    mixed = position ^ key
    for _ in range(2):
        mixed = (mixed ^ ((mixed >> 16) & 0xFFFF)) * 0x45D9F3B
    return (mixed >> (32 - MASK_BITS)) & ((1 << MASK_BITS) - 1)


def _is_below(values: Tensor, limit: Tensor | float) -> Tensor:
    """1.0 or 0.0."""
    if torch.compiler.is_compiling():
        return (values < limit).float()
    return (limit - values).detach().sign().clamp_min(0)  # several times quicker on a CPU than going through booleans


def _weighted_sum(vectors: list[Tensor], x: Operands) -> Tensor:
    total = reduce(torch.add, (vector * x.weights[i] for i, vector in enumerate(vectors)))
    return _ratio(total, reduce(torch.add, x.weights.unbind())) if x.normalize else total


def _elected_sum(vectors: list[Tensor], x: Operands) -> Tensor:
    """Adds the weighted vectors whose sign is that of their sum. A sum of zero counts as positive."""
    weighted = [vector * x.weights[i] for i, vector in enumerate(vectors)]
    against = 2 * _is_below(reduce(torch.add, weighted), 0) - 1
    agree = [_is_below(vector * against, 0) for vector in weighted]
    total = reduce(torch.add, (vector * agrees for vector, agrees in zip(weighted, agree, strict=True)))
    if x.normalize:
        return _ratio(total, reduce(torch.add, (agrees * x.weights[i] for i, agrees in enumerate(agree))))
    return total


def _ratio(total: Tensor, weight: Tensor) -> Tensor:
    # Compiled float32 division is approximate on a GPU; going through float64 gives the exactly rounded quotient.
    return (total.double() / torch.where(weight == 0, 1, weight).double()).float()
