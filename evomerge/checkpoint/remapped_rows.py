"""Maps the rows of an embedding or a head into another vocabulary."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from evomerge.checkpoint.lora import LoraTensor
from evomerge.checkpoint.tensors import StoredTensor


class RemappedRows(NamedTuple):
    """Describes an embedding or head whose rows are picked from those of other tensors.

    A token's row is the mean of the rows picked for it, or zero if there are none. Padding rows past the last token are
    the mean of all tokens' rows.
    """

    parts: tuple[StoredTensor | LoraTensor, ...]
    picks: bytes  # int64 [parts, tokens]: the row of each part, or −1
    shape: tuple[int, ...]

    def gather(
        self, fetch: Callable[[StoredTensor | LoraTensor], Tensor], dtype: torch.dtype, device: torch.device
    ) -> Tensor:
        """Computes the tensor, and calls `fetch` to load each part in turn."""
        picks = torch.tensor(np.frombuffer(self.picks, np.int64), device=device).view(len(self.parts), -1)
        counts = (picks >= 0).sum(0)
        out = torch.zeros(self.shape, dtype=dtype, device=device)
        (shared,) = torch.where(counts > 1)
        sums = out[shared].float()
        for part, rows in zip(self.parts, picks, strict=True):
            tensor, (alone,) = fetch(part), torch.where((rows >= 0) & (counts == 1))
            out[alone] = tensor[rows[alone]].to(dtype)
            sums[rows[shared] >= 0] += tensor[rows[shared][rows[shared] >= 0]]
        out[shared] = (sums / counts[shared].view(-1, *[1] * (out.dim() - 1))).to(dtype)
        if len(counts) < len(out):
            total = sum(piece.sum(0, dtype=torch.float64) for piece in out.split(4096))
            out[len(counts) :] = total / len(counts)
        return out
