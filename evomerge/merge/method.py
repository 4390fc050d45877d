"""What a merge method is: statistics that do not depend on the genes, then one elementwise pass."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import reduce
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

Value = bool | float | str
ROWS = 5  # of `Operands.numbers`
WEIGHTS, REDUCED = 0, ROWS - 1  # the row that a warm start differentiates, and the one that a tally fills


class Gene(NamedTuple):
    """How a parameter is searched."""

    lowest: float
    start: float
    highest: float
    unit: float = 1.0  # what a step of 1 in the optimiser's terms comes to
    digits: int = 5
    whole: float | None = None  # the value that drops no entry


class Parameter(NamedTuple):
    default: Value
    per_input: bool = False
    gene: Gene | None = None
    limits: tuple[float, float] | None = None
    choices: tuple[str, ...] = ()


WEIGHT = Parameter(1.0, per_input=True, gene=Gene(0.0, 0.5, 2.0))
SHARE = (0.0, 1.0)


class Operands(NamedTuple):
    """A stretch of one tensor, in float32."""

    base: Tensor
    inputs: list[Tensor]
    maps: list[Tensor]
    position: Tensor  # of each entry within the whole tensor
    weights: Tensor  # row WEIGHTS of `numbers`
    numbers: Tensor  # [ROWS, inputs]
    mask_keys: Tensor

    def task_vectors(self) -> list[Tensor]:
        return [tensor - self.base for tensor in self.inputs]


class Formula(NamedTuple):
    """`function(operands, *options)`. It is elementwise, and compiled once for each set of options.

    Keep to operations that round the same way compiled or not, on any device; `ratio` divides so.
    """

    function: Callable[..., Any]
    options: tuple[Hashable, ...] = ()


class Reduction(NamedTuple):
    """A first pass, for coefficients that depend on what the genes keep."""

    parts: Formula  # gives a list of tensors, each of which is summed
    finish: Callable[[Tensor], Tensor]  # from those sums to row SETTLED


class KernelPlan(NamedTuple):
    formula: Formula
    numbers: Sequence[Sequence[float]] = ()  # the first rows of `Operands.numbers`
    maps: Callable[[], Sequence[Tensor | np.ndarray]] = list  # further operands that broadcast to the tensor's shape
    reduction: Reduction | None = None


class Inputs(Protocol):
    """One tensor of a blend."""

    settings: Mapping[str, Any]  # by parameter; a tuple for one that each input has
    shape: tuple[int, ...]
    count: int
    has_base: bool

    def measure(self, statistic: Callable[..., Any], *arguments: Hashable, only: int | None = None) -> Any:
        """`statistic(base or None, inputs, *arguments)`, computed once. `only` gives it just that input."""


class Method(NamedTuple):
    plan: Callable[[Inputs], KernelPlan]
    parameters: Mapping[str, Parameter]
    base: Literal["required", "optional", "unused"]
    inputs: tuple[int, int | None] = (1, None)  # the fewest and the most, besides the base
    has_gradient: bool = False  # row WEIGHTS holds the `weight`s as they are, so a warm start can learn them
    keeps_equal: Callable[[Mapping[str, Any]], bool] = lambda settings: True  # equal inputs give that same tensor
    # For a method that is a weighted sum: the shares of the inputs. The base has what is left of 1.
    shares: Callable[[Mapping[str, Any]], Sequence[float]] | None = None
    statistic_bytes: float = 0  # that its statistics take for each entry of each input


def add_up(tensors: Sequence[Tensor]) -> Tensor:
    return reduce(torch.add, tensors)


def ratio(total: Tensor, divisor: Tensor) -> Tensor:
    """A divisor of 0 counts as 1."""
    # Compiled float32 division is approximate on a GPU; going through float64 gives the exactly rounded quotient.
    return (total.double() / torch.where(divisor == 0, 1, divisor).double()).float()


def is_below(values: Tensor, limit: Tensor | float) -> Tensor:
    """1.0 or 0.0."""
    if torch.compiler.is_compiling():
        return (values < limit).float()
    return (limit - values).detach().sign().clamp_min(0)  # several times quicker on a CPU than going through booleans


def weighted_sum(vectors: list[Tensor], weights: Tensor, normalize: bool = False) -> Tensor:
    total = add_up([vector * weights[i] for i, vector in enumerate(vectors)])
    return ratio(total, add_up(weights.unbind())) if normalize else total


def majority_sign_mask(vectors: list[Tensor]) -> list[Tensor]:
    """1.0 where a vector has the sign of their sum. A sum of zero counts as positive."""
    against = 2 * is_below(add_up(vectors), 0) - 1
    return [is_below(vector * against, 0) for vector in vectors]
