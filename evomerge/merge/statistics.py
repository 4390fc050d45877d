"""What a method needs to know about a task vector, whatever the genes."""

import numpy as np
import torch
from torch import Tensor

from evomerge.merge.kernels import PIECE, pieces

DENSITY_STEPS = 1000


def magnitude_cuts(tensor: Tensor, base: Tensor) -> np.ndarray:
    """Entry k is the least magnitude among the largest k / DENSITY_STEPS of the task vector."""
    size = tensor.numel()
    kept = np.arange(DENSITY_STEPS + 1) * size // DENSITY_STEPS
    ranks = np.minimum(size - kept, size - 1)
    if tensor.is_cuda:
        # A full sort would need many times the tensor's memory; counting distinct values does not.
        pairs = pieces([tensor.view(-1), base.view(-1)], 4 * PIECE["cuda"])
        parts = [(a.float() - b).abs_().unique(return_counts=True) for _, (a, b) in pairs]
        values, order = torch.cat([values for values, _ in parts]).sort()
        below = torch.cat([counts for _, counts in parts])[order].cumsum(0)
        cuts = values[torch.searchsorted(below, torch.from_numpy(ranks).to(below.device), right=True)].cpu().numpy()
    else:
        magnitudes = (tensor.float() - base).abs_().view(-1).numpy()
        magnitudes.sort()  # NumPy's is vectorised, and many times quicker than torch's
        cuts = magnitudes[ranks]
    return np.where(kept > 0, cuts, np.finfo(np.float32).max)
