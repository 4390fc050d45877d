"""Runs a merge formula over whole tensors, either fused in one compiled pass or eagerly in chunks."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from evomerge.merge.compiling import Compiled, require_compiled
from evomerge.merge.method import WEIGHTS, Formula, Operands

# Entries per chunk: few enough to stay in a CPU core's cache, or enough to keep a GPU busy with little scratch memory.
CHUNK = {"cpu": 1 << 17, "cuda": 1 << 23}
# The break-even point: about this many input entries can be merged eagerly in the time that compiling takes.
WORTH_COMPILING = {"cpu": 3 * 10**9, "cuda": 10**10}
_MIN_TO_TUNE_ON = 1 << 16


def blend(formula: Formula, numbers: Tensor, keys: Tensor, start: int, tensors: list[Tensor]) -> Tensor:
    """Evaluates the formula into `tensors[0]`. The other tensors are the base, the inputs and the maps."""
    return tensors[0].copy_(_evaluate(formula, numbers[WEIGHTS], numbers, keys, start, tensors[1:]))


def reduce_sums(formula: Formula, numbers: Tensor, keys: Tensor, start: int, tensors: list[Tensor]) -> Tensor:
    """Returns the sum of each tensor that the formula gives, in float64 so that summation order does not matter.

    `tensors` are the base, the inputs and the maps, with no output tensor before them.
    """
    parts = _evaluate(formula, numbers[WEIGHTS], numbers, keys, start, tensors)
    return torch.stack([part.sum(dtype=torch.float64) for part in parts])


def weight_gradient(formula: Formula, numbers: Tensor, keys: Tensor, start: int, tensors: list[Tensor]) -> Tensor:
    """Returns the gradient of the merge weights, given that of the merged tensor in `tensors[0]`.

    The other tensors are as for `blend`.
    """

    def dot_with_gradient(weights: Tensor) -> Tensor:
        return (_evaluate(formula, weights, numbers, keys, start, tensors[1:]) * tensors[0]).sum()

    return torch.func.grad(dot_with_gradient)(numbers[WEIGHTS])


def _evaluate(
    formula: Formula, weights: Tensor, numbers: Tensor, keys: Tensor, start: int, tensors: list[Tensor]
) -> Any:
    base, *others = (tensor.float() for tensor in tensors)
    position = torch.arange(start, start + base.numel(), dtype=torch.int32, device=base.device).view_as(base)
    operands = Operands(base, others[: len(keys)], others[len(keys) :], position, weights, numbers, keys)
    return formula.function(operands, *formula.options)


class Kernel:
    """Runs `blend`, `reduce_sums` or `weight_gradient`, and compiles a variant once its use pays for compiling."""

    def __init__(self, function: Callable[..., Tensor], compiled: bool | None = None, reuse: int = 1) -> None:
        """Takes `compiled` to force compiling on or off, and otherwise decides from the work done.

        Each variant (a formula and its dtypes) is expected to do `reuse` times its work so far again.
        """
        self._function, self._force_compiled, self._reuse = function, compiled, reuse
        self._compiled: Compiled[list[Tensor]] | None = None
        self._entries_done = Counter[Any]()

    def __call__(self, formula: Formula, numbers: Tensor, keys: Tensor, tensors: list[Tensor]) -> list[Tensor]:
        """Returns the function's result for each chunk. A compiled pass is a single chunk."""
        size, device = tensors[0].numel(), tensors[0].device.type
        variant = (formula, *(tensor.dtype for tensor in tensors))
        self._entries_done[variant] += size * len(keys) * self._reuse
        should_compile = (
            self._entries_done[variant] > WORTH_COMPILING[device]
            if self._force_compiled is None
            else self._force_compiled
        )

        def in_chunks() -> list[Tensor]:
            flat, step = [tensor.detach().view(-1) for tensor in tensors], CHUNK[device]
            return [
                self._function(formula, numbers, keys, start, [tensor[start : start + step] for tensor in flat])
                for start in range(0, size, step)
            ]

        # Kernels are tuned for the first size that they see, which should not be a tiny one.
        if not should_compile or size < (2 if self._compiled and self._force_compiled is None else _MIN_TO_TUNE_ON):
            return in_chunks()
        # Without this option a GPU fuses multiply and add, which rounds differently.
        self._compiled = self._compiled or Compiled(_fused, dynamic=False, options={"emulate_precision_casts": True})
        arguments = formula, numbers.detach(), keys.detach(), _in_rows(tensors)
        return self._compiled(self._function, *arguments, fallback=in_chunks)


def _fused(
    function: Callable[..., Tensor], formula: Formula, numbers: Tensor, keys: Tensor, tensors: list[Tensor]
) -> list[Tensor]:
    # Uncompiled, a whole tensor would need 40 bytes of scratch memory for each entry.
    require_compiled(torch.compiler.is_compiling())
    return [function(formula, numbers, keys, 0, tensors)]


def _in_rows(tensors: list[Tensor]) -> list[Tensor]:
    """Views the tensors as rows of 16 where possible, so that one kernel serves all sizes and can use wide loads."""
    width = 1 if tensors[0].numel() % 16 else 16
    # Detached, or the compiler would tell views apart by the shapes that they were taken from.
    rows = [tensor.view(-1, width).detach() for tensor in tensors]
    for tensor in rows:
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return rows
