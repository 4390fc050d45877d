"""Solves the least-squares problem of the matrices that share one input.

With G the weighted Gram matrix of the inputs, the correction is (Σ differenceₜ Gₜ)(Σ Gₜ + ridge · diag)⁻¹, summed over
the tasks, as in RegMean (Jin et al., 2023). It is cut to the rank that loses least on those same inputs.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from evomerge.merge.devices import upload
from evomerge.merge.method import add_up

_OVERSAMPLING, _ITERATIONS = 8, 3


class Grams(NamedTuple):
    """Holds one task's weighted Gram matrices: over all its tokens, and over those of the answers alone."""

    whole: Tensor
    answers: Tensor


class RidgeSolver:
    """Factorises a Gram matrix once, and solves any number of problems on its inputs."""

    def __init__(self, gram: Tensor, ridge: float) -> None:
        """Adds the ridge to `gram` in place."""
        # An input that is always zero still needs a pivot.
        self._penalty = ridge * (gram.diagonal() + 1e-6 * gram.diagonal().mean()) + 1e-20
        gram.diagonal().add_(self._penalty)
        self._cholesky, failure = torch.linalg.cholesky_ex(gram)
        self.is_solvable = bool((failure == 0) & self._cholesky.diagonal().isfinite().all())

    def regress(self, products: Tensor, rank: int) -> tuple[Tensor, Tensor]:
        """Returns the two factors of the solution, given the [outputs, inputs] products of errors and inputs."""
        basis = self._output_basis(lambda each: products @ self._divide(each.T @ products).T, len(products), rank)
        solution = self._divide(basis.T @ products)
        scales = solution.norm(dim=1, keepdim=True) / 4 + 1e-12  # later gradient steps must be small beside it
        return basis * scales.T, solution / scales

    def _output_basis(self, multiply: Callable[[Tensor], Tensor], outputs: int, rank: int) -> Tensor:
        """Returns the directions in which the full correction changes the outputs most, by subspace iteration."""
        start = np.random.default_rng(0).standard_normal((outputs, min(outputs, rank + _OVERSAMPLING)), np.float32)
        image = upload(start, self._cholesky.device)
        for _ in range(_ITERATIONS):
            image = multiply(torch.linalg.qr(image).Q)
        return torch.linalg.svd(image.nan_to_num(0, 0, 0), full_matrices=False).U[:, :rank]

    def _divide(self, rows: Tensor) -> Tensor:
        half = torch.linalg.solve_triangular(self._cholesky.T, rows, upper=True, left=False)
        return torch.linalg.solve_triangular(self._cholesky, half, upper=False, left=False)


class Solver(RidgeSolver):
    """Solves for the matrix that is closest to each task's teacher's, and for each change of a setting."""

    def __init__(self, grams: Sequence[Grams], ridge: float, device: torch.device) -> None:
        """Takes Gram matrices that may be on the host, from where they are uploaded one at a time."""
        self._grams, self._ridge, self._device = grams, ridge, device
        total = grams[0].whole.to(device, copy=True)
        for each in grams[1:]:
            total += each.whole.to(device)
        super().__init__(total, ridge)

    def solve(self, differences: Sequence[Tensor], rank: int) -> tuple[Tensor, Tensor]:
        """Returns the output-side factor, and the input-side stack that `LeastSquaresRequest` describes.

        `differences` has each task's teacher's matrix minus the blend's, as [outputs, inputs].
        """
        basis = self._output_basis(partial(self._multiply, differences), len(differences[0]), rank)
        targets = [basis.T @ each for each in differences]
        solution = self._divide(self._weighted_sum(targets))

        def change(target: Tensor, gram: Tensor) -> Tensor:  # a part that counts more also adds to the ridge
            gram = gram.to(self._device)
            return (target - solution) @ gram - self._ridge * solution * gram.diagonal()

        pairs = list(zip(targets, self._grams, strict=True))
        by_task = [change(target, grams.whole) for target, grams in pairs]
        by_focus = add_up([change(target, grams.answers) for target, grams in pairs])
        derivatives = self._divide(torch.cat([-solution * self._penalty, by_focus, *by_task]))
        # Rows are scaled to the teachers' differences, so that one learning rate suits them all.
        scales = (torch.stack(targets).square().sum(2).mean(0).sqrt() + 1e-12)[:, None]
        return basis * scales.T, torch.cat([solution, derivatives]).unflatten(0, (-1, rank)) / scales

    def _multiply(self, differences: Sequence[Tensor], basis: Tensor) -> Tensor:
        corrections = self._divide(self._weighted_sum([basis.T @ each for each in differences]))
        pairs = zip(differences, self._grams, strict=True)
        return add_up([each @ (corrections @ grams.whole.to(self._device)).T for each, grams in pairs])

    def _weighted_sum(self, rows: Sequence[Tensor]) -> Tensor:
        return add_up([each @ grams.whole.to(self._device) for each, grams in zip(rows, self._grams, strict=True)])
