"""Defines what a merge method is, and the arithmetic that the methods share.

A method first measures statistics of its inputs, which a search caches, and then makes one elementwise pass.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import reduce
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

Value = bool | float | str
ROWS = 5  # the number of rows in `Operands.numbers`
WEIGHTS, REDUCED = 0, ROWS - 1  # the row that a warm start differentiates, and the one of rescaling factors


class Gene(NamedTuple):
    """Holds the range, starting value and step size with which a method's parameter is searched."""

    lowest: float
    start: float
    highest: float
    unit: float = 1.0  # how far the parameter moves for a step of 1 in the optimiser's coordinates
    digits: int = 5  # searched values are rounded to this many decimals
    whole: float | None = None  # the value at which nothing is pruned


class Parameter(NamedTuple):
    """Declares a parameter of a merge method: its default, its allowed values and how it is searched."""

    default: Value
    per_input: bool = False
    gene: Gene | None = None
    limits: tuple[float, float] | None = None
    choices: tuple[str, ...] = ()


WEIGHT = Parameter(1.0, per_input=True, gene=Gene(0.0, 0.5, 2.0))
UNIT_INTERVAL = (0.0, 1.0)  # the limits of a parameter that is a fraction


class Operands(NamedTuple):
    """Holds what a formula reads: one chunk of the base and of each input in float32, and the coefficients."""

    base: Tensor
    inputs: list[Tensor]
    maps: list[Tensor]  # the same chunk of each of `KernelPlan.maps`
    position: Tensor  # each entry's flat index in the whole tensor
    weights: Tensor  # row WEIGHTS of `numbers`
    numbers: Tensor  # the coefficients, of shape [ROWS, inputs]
    mask_keys: Tensor

    def task_vectors(self) -> list[Tensor]:
        """Returns each input minus the base."""
        return [tensor - self.base for tensor in self.inputs]


class Formula(NamedTuple):
    """Holds an elementwise `function(operands, *options)`, which is compiled once for each set of options.

    It must keep to operations that round the same way compiled or not, on any device. Use `ratio` to divide.
    """

    function: Callable[..., Any]
    options: tuple[Hashable, ...] = ()


class Reduction(NamedTuple):
    """Describes a first pass over the tensors, for coefficients that depend on which entries survive pruning."""

    parts: Formula  # gives a list of tensors, each of which is summed
    finish: Callable[[Tensor], Tensor]  # turns those sums into row REDUCED of `Operands.numbers`


class KernelPlan(NamedTuple):
    """Holds the formula, coefficients and extra operands with which a method merges one tensor."""

    formula: Formula
    numbers: Sequence[Sequence[float]] = ()  # the first rows of `Operands.numbers`
    maps: Callable[[], Sequence[Tensor | np.ndarray]] = list  # further operands that broadcast to the tensor's shape
    reduction: Reduction | None = None


class Inputs(Protocol):
    """Gives a merge method the settings, shape and statistics of the one tensor that it is to merge."""

    settings: Mapping[str, Any]  # by parameter name; a per-input parameter is a tuple
    shape: tuple[int, ...]
    count: int
    has_base: bool

    def measure(self, statistic: Callable[..., Any], *arguments: Hashable, only: int | None = None) -> Any:
        """Returns `statistic(base or None, inputs, *arguments)`, cached where possible.

        With `only`, the statistic gets just the input of that index.
        """


class Method(NamedTuple):
    """Defines a merge method: how it plans the merge of a tensor, and which parameters and models it takes."""

    plan: Callable[[Inputs], KernelPlan]
    parameters: Mapping[str, Parameter]
    base: Literal["required", "optional", "unused"]
    inputs: tuple[int, int | None] = (1, None)  # the fewest and the most, besides the base
    has_gradient: bool = False  # row WEIGHTS holds the `weight`s as they are, so a warm start can learn them
    is_idempotent: Callable[[Mapping[str, Any]], bool] = lambda settings: (
        True
    )  # whether equal inputs come out unchanged
    # For a method that is a weighted sum, returns each input's coefficient. The base gets 1 minus their sum.
    shares: Callable[[Mapping[str, Any]], Sequence[float]] | None = None
    statistic_bytes: float = 0  # the memory that its statistics take per entry of each input


def add_up(tensors: Sequence[Tensor]) -> Tensor:
    """Returns the elementwise sum of the tensors, added from left to right."""
    return reduce(torch.add, tensors)


def ratio(total: Tensor, divisor: Tensor) -> Tensor:
    """Returns `total / divisor`, rounded the same way on every device. A divisor of 0 counts as 1."""
    # Compiled float32 division is approximate on a GPU; going through float64 gives the exactly rounded quotient.
    return (total.double() / torch.where(divisor == 0, 1, divisor).double()).float()


def is_below(values: Tensor, limit: Tensor | float) -> Tensor:
    """Returns a float mask that is 1.0 where `values < limit`, and 0.0 elsewhere."""
    if torch.compiler.is_compiling():
        return (values < limit).float()
    return (limit - values).detach().sign().clamp_min(0)  # several times quicker on a CPU than going through booleans


def weighted_sum(vectors: list[Tensor], weights: Tensor, normalize: bool = False) -> Tensor:
    """Returns the weighted sum of the vectors, divided by the sum of the weights if `normalize` is set."""
    total = add_up([vector * weights[i] for i, vector in enumerate(vectors)])
    return ratio(total, add_up(weights.unbind())) if normalize else total


def majority_sign_mask(vectors: list[Tensor]) -> list[Tensor]:
    """Returns a mask for each vector that is 1.0 where it has the sign of their sum (the sign election of TIES).

    A sum of zero counts as positive.
    """
    opposite_sign = 2 * is_below(add_up(vectors), 0) - 1  # of the elected one, so that agreeing gives a product below 0
    return [is_below(vector * opposite_sign, 0) for vector in vectors]
