"""Multiplies small batches on a CPU by weights that oneDNN has packed once, where a plain call packs them each time."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

_MAX_ROWS = 128  # beyond this, packing is a small part of a product
_USUAL_ROWS = 32


class PackedLinears:
    """Takes over the forward pass of a model's linear modules, and uses packed copies of their weights on request."""

    def __init__(self, model: nn.Module) -> None:
        self._packed: dict[int, tuple[Tensor, Tensor]] | None = None  # by the id of a weight, which is kept alive too
        if torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX"):
            for module in model.modules():
                if type(module) is nn.Linear:
                    module.forward = partial(self._forward, module)  # type: ignore[method-assign]

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Packs each weight at its first use within the block, during which no weight may change."""
        self._packed = {}
        try:
            yield
        finally:
            self._packed = None

    def _forward(self, module: nn.Linear, inputs: Tensor) -> Tensor:
        weight = module.weight
        if self._packed is None or inputs.dtype != weight.dtype or not 0 < inputs.shape[:-1].numel() <= _MAX_ROWS:
            return nn.functional.linear(inputs, weight, module.bias)
        # These are the operators that torch.compile uses for frozen weights. They have no public name.
        if id(weight) not in self._packed:
            self._packed[id(weight)] = weight, torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_ROWS)
        return torch.ops.mkldnn._linear_pointwise.default(
            inputs, self._packed[id(weight)][1], module.bias, "none", [], ""
        )
