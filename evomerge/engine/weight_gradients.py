"""Reduces the gradients of merged tensors to those of their merge weights."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from evomerge.checkpoint.tensors import TensorKey
from evomerge.merge.kernels import Kernel
from evomerge.merge.lazy import MergedTensor
from evomerge.merge.materializer import Materializer


class WeightGradients:
    """Adds up, for each merged tensor, the gradient with respect to each input's weight."""

    def __init__(self, materializer: Materializer, kernel: Kernel) -> None:
        self._materializer, self._kernel = materializer, kernel
        self._sums: dict[TensorKey, Tensor] = {}

    @torch.no_grad()
    def add(self, grads: Mapping[TensorKey, tuple[MergedTensor, Tensor]]) -> None:
        """Adds each tensor's gradient, dotted with what each input contributes to that tensor."""
        jobs = [(lazy, grad.contiguous()) for lazy, grad in grads.values()]
        for key, parts in zip(grads, self._materializer.run_kernel(self._kernel, jobs), strict=True):
            self._sums[key] = self._sums.get(key, 0) + torch.stack(parts).sum(0)

    def by_tensor(self) -> dict[TensorKey, np.ndarray]:
        """Returns the sums on the host."""
        return {key: sums.cpu().double().numpy() for key, sums in self._sums.items()}
