"""Running a formula over whole tensors: fused in one compiled pass, or uncompiled in pieces."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from evomerge.merge.compiling import Compiled, require_compiled
from evomerge.merge.method import WEIGHTS, Formula, Operands

# Pieces that stay in a CPU core's cache, or that keep a GPU busy without much scratch memory.
PIECE = {"cpu": 1 << 17, "cuda": 1 << 23}
# About as many input entries as run uncompiled in the time that compiling takes.
WORTH_COMPILING = {"cpu": 3 * 10**9, "cuda": 10**10}
_LEAST_TO_TUNE_ON = 1 << 16


def blend(formula: Formula, numbers: Tensor, keys: Tensor, start: int, tensors: list[Tensor]) -> Tensor:
    """`tensors` are the result's place, the base, the inputs and the maps."""
    return tensors[0].copy_(_evaluate(formula, numbers[WEIGHTS], numbers, keys, start, tensors[1:]))


def reduce_sums(formula: Formula, numbers: Tensor, keys: Tensor, start: int, tensors: list[Tensor]) -> Tensor:
    """The sum of each of the formula's tensors, in float64 so that their order does not show. There is no result."""
    parts = _evaluate(formula, numbers[WEIGHTS], numbers, keys, start, tensors)
    return torch.stack([part.sum(dtype=torch.float64) for part in parts])


def weight_gradient(formula: Formula, numbers: Tensor, keys: Tensor, start: int, tensors: list[Tensor]) -> Tensor:
    """As `blend`, but the first tensor is a gradient of the result, and that of the weights is returned."""

    def along_gradient(weights: Tensor) -> Tensor:
        return (_evaluate(formula, weights, numbers, keys, start, tensors[1:]) * tensors[0]).sum()

    return torch.func.grad(along_gradient)(numbers[WEIGHTS])


def _evaluate(
    formula: Formula, weights: Tensor, numbers: Tensor, keys: Tensor, start: int, tensors: list[Tensor]
) -> Any:
    base, *others = (tensor.float() for tensor in tensors)
    position = torch.arange(start, start + base.numel(), dtype=torch.int32, device=base.device).view_as(base)
    operands = Operands(base, others[: len(keys)], others[len(keys) :], position, weights, numbers, keys)
    return formula.function(operands, *formula.options)


class Kernel:
    """Runs one of the functions above, and compiles a variant once it has been used enough to pay for that."""

    def __init__(self, function: Callable[..., Tensor], compiled: bool | None = None, reuse: int = 1) -> None:
        """`compiled` settles the choice beforehand. A variant is expected to do `reuse` times its work so far again."""
        self._function, self._settled, self._reuse = function, compiled, reuse
        self._compiled: Compiled[list[Tensor]] | None = None
        self._entries_done = Counter[Any]()

    def __call__(self, formula: Formula, numbers: Tensor, keys: Tensor, tensors: list[Tensor]) -> list[Tensor]:
        """The function's result for each piece."""
        size, device = tensors[0].numel(), tensors[0].device.type
        variant = (formula, *(tensor.dtype for tensor in tensors))
        self._entries_done[variant] += size * len(keys) * self._reuse
        is_worth_it = self._entries_done[variant] > WORTH_COMPILING[device] if self._settled is None else self._settled

        def in_pieces() -> list[Tensor]:
            flat, step = [tensor.detach().view(-1) for tensor in tensors], PIECE[device]
            return [
                self._function(formula, numbers, keys, start, [tensor[start : start + step] for tensor in flat])
                for start in range(0, size, step)
            ]

        # Kernels are tuned for the first size that they see, which should not be a tiny one.
        if not is_worth_it or size < (2 if self._compiled and self._settled is None else _LEAST_TO_TUNE_ON):
            return in_pieces()
        # Without this option a GPU fuses multiply and add, which rounds differently.
        self._compiled = self._compiled or Compiled(_fused, dynamic=False, options={"emulate_precision_casts": True})
        arguments = formula, numbers.detach(), keys.detach(), _in_rows(tensors)
        return self._compiled(self._function, *arguments, fallback=in_pieces)


def _fused(
    function: Callable[..., Tensor], formula: Formula, numbers: Tensor, keys: Tensor, tensors: list[Tensor]
) -> list[Tensor]:
    # Uncompiled, a whole tensor would need 40 bytes of scratch memory for each entry.
    require_compiled(torch.compiler.is_compiling())
    return [function(formula, numbers, keys, 0, tensors)]


def _in_rows(tensors: list[Tensor]) -> list[Tensor]:
    """Any number of rows of 16: one kernel then serves all sizes, and still knows that it may use wide loads."""
    width = 1 if tensors[0].numel() % 16 else 16
    # Detached, or the compiler would tell views apart by the shapes that they were taken from.
    rows = [tensor.view(-1, width).detach() for tensor in tensors]
    for tensor in rows:
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return rows
