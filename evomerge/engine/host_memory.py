"""Host memory for tensors that do not fit on the device, within a budget."""

import torch
from torch import Tensor

_LARGEST_SLAB = 1 << 30
_ALIGNMENT = 256


class HostMemory:
    """Keeps tensors on the host until the budget is spent. For a GPU they are pinned, so that uploads do not block.

    torch rounds each pinned allocation up to a power of two, so tensors are packed into slabs of such a size.
    """

    def __init__(self, budget: int, pins: bool) -> None:
        self._left, self._pins = budget, pins
        self._slab_size = min(_LARGEST_SLAB, _power_of_two(budget // 16))
        self._unused: list[Tensor] = []  # the end of each slab

    def keep(self, tensor: Tensor) -> Tensor | None:
        """Returns the tensor in host memory, or None if the budget has no room for it."""
        if not self._pins:
            return tensor if self._take(tensor.nbytes) else None
        size = tensor.nbytes + -tensor.nbytes % _ALIGNMENT
        place = next((place for place, rest in enumerate(self._unused) if len(rest) >= size), -1)
        if place < 0:
            if not self._take(slab_size := max(self._slab_size, _power_of_two(size))):
                return None
            self._unused.append(torch.empty(slab_size, dtype=torch.uint8, pin_memory=True))
        slot, self._unused[place] = self._unused[place][: tensor.nbytes], self._unused[place][size:]
        return slot.view(tensor.dtype).view(tensor.shape).copy_(tensor)

    def _take(self, size: int) -> bool:
        if size > self._left:
            return False
        self._left -= size
        return True


def _power_of_two(least: int) -> int:
    return 1 << max(0, least - 1).bit_length()
