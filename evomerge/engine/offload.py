"""Keeps tensors that do not fit on the device in host memory, within a budget, and uploads them."""

from collections import deque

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
        self._unused: list[Tensor] = []  # the free tail of each slab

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


class Uploader:
    """Uploads tensors on a separate CUDA stream, and limits how many bytes the host may queue ahead of the GPU."""

    def __init__(self, device: torch.device, most_bytes: int) -> None:
        self._device, self._most_bytes = device, most_bytes
        self._stream = torch.cuda.Stream(device)
        self._ahead = deque[tuple[torch.cuda.Event, int]]()

    def __call__(self, pinned: Tensor, lasting: bool) -> Tensor:
        compute_stream = torch.cuda.current_stream(self._device)
        while self._ahead and sum(size for _, size in self._ahead) + pinned.nbytes > self._most_bytes:
            self._ahead.popleft()[0].synchronize()
        if lasting:  # once freed, memory allocated on the copy stream could not be reused by the compute stream
            tensor = pinned.to(self._device, non_blocking=True)
        else:
            with torch.cuda.stream(self._stream):
                tensor = pinned.to(self._device, non_blocking=True)
            compute_stream.wait_stream(self._stream)
            tensor.record_stream(compute_stream)
        self._ahead.append((compute_stream.record_event(), pinned.nbytes))
        return tensor
