"""Moving tensors from the host while the GPU computes."""

from collections import deque

import torch
from torch import Tensor


class Uploader:
    """Copies on a stream of its own, and lets the host run only so far ahead of the work that uses the copies."""

    def __init__(self, device: torch.device, most_bytes: int) -> None:
        self._device, self._most_bytes = device, most_bytes
        self._stream = torch.cuda.Stream(device)
        self._ahead = deque[tuple[torch.cuda.Event, int]]()

    def __call__(self, pinned: Tensor, lasting: bool) -> Tensor:
        computing = torch.cuda.current_stream(self._device)
        while self._ahead and sum(size for _, size in self._ahead) + pinned.nbytes > self._most_bytes:
            self._ahead.popleft()[0].synchronize()
        if lasting:  # memory allocated on another stream could not serve this one once it is freed
            tensor = pinned.to(self._device, non_blocking=True)
        else:
            with torch.cuda.stream(self._stream):
                tensor = pinned.to(self._device, non_blocking=True)
            computing.wait_stream(self._stream)
            tensor.record_stream(computing)
        self._ahead.append((computing.record_event(), pinned.nbytes))
        return tensor
