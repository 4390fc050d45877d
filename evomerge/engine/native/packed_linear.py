"""Multiplies small batches on a CPU by weights that oneDNN has packed once, where a plain call packs them each time."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor, nn

_MAX_ROWS = 128  # beyond this, packing is a small part of a product
_USUAL_ROWS = 32
# By a weight's address. The weight is kept too, so that no other tensor can take that address.
_packed = ContextVar[dict[int, tuple[Tensor, Tensor]] | None]("packed", default=None)


def allow_packing(model: nn.Module) -> None:
    """Has the model's linear modules use packed weights within `packing`, if this is an x86 CPU."""
    if torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        for module in model.modules():
            if type(module) is nn.Linear:
                module.__class__ = _PackedLinear


@contextmanager
def packing() -> Iterator[None]:
    """Packs each weight at its first use within the block, during which no weight may change."""
    token = _packed.set({})
    try:
        yield
    finally:
        _packed.reset(token)


class _PackedLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        linear = torch.ops.evomerge.linear.default if torch.compiler.is_compiling() and input.is_cpu else _linear
        return linear(input, self.weight, self.bias)


def _linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    packed = _packed.get()
    if packed is None or inputs.dtype != weight.dtype or not 0 < inputs.shape[:-1].numel() <= _MAX_ROWS:
        return nn.functional.linear(inputs, weight, bias)
    # These are the operators that torch.compile uses for frozen weights. They have no public name.
    if (address := weight.data_ptr()) not in packed:
        packed[address] = weight, torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_ROWS)
    return torch.ops.mkldnn._linear_pointwise.default(inputs, packed[address][1], bias, "none", [], "")


# Opaque to the compiler, so that one compiled layer serves packed and plain weights.
torch.library.define("evomerge::linear", "(Tensor inputs, Tensor weight, Tensor? bias) -> Tensor")
torch.library.impl("evomerge::linear", "cpu", _linear)
torch.library.register_fake("evomerge::linear", nn.functional.linear)
