"""Running a method over whole tensors: fused in one compiled pass, or uncompiled in pieces."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from evomerge.merge.compiling import Compiled
from evomerge.merge.methods import Method, Operands

# Pieces that stay in a CPU core's cache, or that keep a GPU busy without much scratch memory.
PIECE = {"cpu": 1 << 17, "cuda": 1 << 23}
# About as many input entries as run uncompiled in the time that compiling takes.
WORTH_COMPILING = {"cpu": 3 * 10**9, "cuda": 10**10}
_LEAST_TO_TUNE_ON = 1 << 16


def blend(method: Method, normalize: bool, numbers: Tensor, keys: Tensor, start: int, tensors: list[Tensor]) -> Tensor:
    """`tensors` are the result's place, the base and the inputs; `numbers` holds weights, cuts and rescales."""
    out, *operands = tensors
    return out.copy_(_combine(method, normalize, numbers[0], numbers, keys, start, operands))


def weight_gradient(
    method: Method, normalize: bool, numbers: Tensor, keys: Tensor, start: int, tensors: list[Tensor]
) -> Tensor:
    """As `blend`, but the first tensor is a gradient of the result, and that of the weights is returned."""
    gradient, *operands = tensors

    def along_gradient(weights: Tensor) -> Tensor:
        return (_combine(method, normalize, weights, numbers, keys, start, operands) * gradient).sum()

    return torch.func.grad(along_gradient)(numbers[0])


def _combine(
    method: Method, normalize: bool, weights: Tensor, numbers: Tensor, keys: Tensor, start: int, tensors: list[Tensor]
) -> Tensor:
    base, *inputs = (tensor.float() for tensor in tensors)
    position = torch.arange(start, start + base.numel(), dtype=torch.int32, device=base.device).view_as(base)
    return method.combine(Operands(base, inputs, position, weights, numbers[1], numbers[2], keys, normalize))


class Kernel:
    """Runs one of the functions above, and compiles a variant once it has been used enough to pay for that."""

    def __init__(self, function: Callable[..., Tensor], compiled: bool | None = None) -> None:
        """`compiled` settles the choice beforehand."""
        self._function, self._settled = function, compiled
        self._compiled: Compiled | None = None
        self._entries_done = Counter[Any]()

    def __call__(
        self, method: Method, normalize: bool, numbers: Tensor, keys: Tensor, tensors: list[Tensor]
    ) -> list[Tensor]:
        """The function's result for each piece."""
        size, device = tensors[0].numel(), tensors[0].device.type
        variant = (method, normalize, *(tensor.dtype for tensor in tensors))
        self._entries_done[variant] += size * len(keys)
        is_worth_it = self._entries_done[variant] > WORTH_COMPILING[device] if self._settled is None else self._settled
        # Kernels are tuned for the first size that they see, which should not be a tiny one.
        if is_worth_it and size >= (2 if self._compiled and self._settled is None else _LEAST_TO_TUNE_ON):
            # Without this option a GPU fuses multiply and add, which rounds differently.
            self._compiled = self._compiled or Compiled(
                self._function, dynamic=False, options={"emulate_precision_casts": True}
            )
            if self._compiled.works:
                return [self._compiled(method, normalize, numbers.detach(), keys.detach(), 0, _in_rows(tensors))]
        flat = [tensor.detach().view(-1) for tensor in tensors]
        return [self._function(method, normalize, numbers, keys, *piece) for piece in pieces(flat, PIECE[device])]


def _in_rows(tensors: list[Tensor]) -> list[Tensor]:
    """Any number of rows of 16: one kernel then serves all sizes, and still knows that it may use wide loads."""
    width = 1 if tensors[0].numel() % 16 else 16
    # Detached, or the compiler would tell views apart by the shapes that they were taken from.
    rows = [tensor.view(-1, width).detach() for tensor in tensors]
    for tensor in rows:
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return rows


def pieces(flat: list[Tensor], size: int) -> Iterator[tuple[int, list[Tensor]]]:
    for start in range(0, len(flat[0]), size):
        yield start, [tensor[start : start + size] for tensor in flat]
