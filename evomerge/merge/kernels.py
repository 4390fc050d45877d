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
    position = torch.arange(start, start + base.shape[0], dtype=torch.int32, device=base.device)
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
        # Detached, or the compiler would tell views apart by the shapes that they were taken from.
        flat = [tensor.view(-1).detach() for tensor in tensors]
        size, device = len(flat[0]), flat[0].device.type
        variant = (method, normalize, *(tensor.dtype for tensor in flat))
        self._entries_done[variant] += size * len(keys)
        is_worth_it = self._entries_done[variant] > WORTH_COMPILING[device] if self._settled is None else self._settled
        # Kernels are tuned for the first size that they see, which should not be a tiny one.
        if is_worth_it and size >= (2 if self._compiled and self._settled is None else _LEAST_TO_TUNE_ON):
            # Without this option a GPU fuses multiply and add, which rounds differently.
            self._compiled = self._compiled or Compiled(
                self._function, dynamic=True, options={"emulate_precision_casts": True}
            )
            if self._compiled.works:
                return [self._compiled(method, normalize, numbers.detach(), keys.detach(), 0, flat)]
        return [self._function(method, normalize, numbers, keys, *piece) for piece in pieces(flat, PIECE[device])]


def pieces(flat: list[Tensor], size: int) -> Iterator[tuple[int, list[Tensor]]]:
    for start in range(0, len(flat[0]), size):
        yield start, [tensor[start : start + size] for tensor in flat]
