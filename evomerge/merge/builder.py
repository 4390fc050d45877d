"""Terms to tensors: the one way, for searching and for writing."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from evomerge.checkpoint.adapter import Adapted
from evomerge.checkpoint.tensors import Stored
from evomerge.errors import InputError
from evomerge.merge import kernels
from evomerge.merge.methods import MASK_BITS, METHODS
from evomerge.merge.statistics import DENSITY_STEPS, magnitude_cuts
from evomerge.merge.terms import Blended, Scaled, Term, entries


class Builder:
    """Computes a term from the files each time, and so holds only a few tensors. A subclass may keep operands."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self._blend = kernels.Kernel(kernels.blend)
        self._cuts: dict[tuple[Term, Term], np.ndarray] = {}

    def operand(self, term: Term) -> Tensor:
        """A term that another is computed from. A stored tensor keeps its own dtype."""
        return term.read().to(self.device) if isinstance(term, Stored) else self.build(term)

    def build(self, term: Term) -> Tensor:
        """The term's value in the output dtype."""
        if isinstance(term, Blended):
            out = torch.empty(term.shape, dtype=self.dtype, device=self.device)
            self.blend_into([(term, out)])
            return out
        if isinstance(term, Adapted):
            magnitude = None if term.magnitude is None else self.operand(term.magnitude)
            value = term.expand(self.operand(term.base), self.operand(term.down), self.operand(term.up), magnitude)
        elif isinstance(term, Scaled):
            value = self.operand(term.term).to(torch.float32, copy=True)
            value = value.add_(term.offset).mul_(term.factor).sub_(term.offset)
        else:
            value = self.operand(term)
        return value.to(self.dtype)

    def blend_into(self, jobs: Sequence[tuple[Blended, Tensor]]) -> None:
        self.run(self._blend, jobs)

    def run(self, kernel: kernels.Kernel, jobs: Sequence[tuple[Blended, Tensor]]) -> list[list[Tensor]]:
        """Runs the kernel for terms of one blend, each with its first tensor. Their coefficients travel together."""
        if not jobs:
            return []
        count = len(jobs[0][0].inputs)
        table = np.zeros((len(jobs), 4, count + -count % 4), np.float32)  # padded, to keep each row aligned
        table[:, :3, :count] = [self._coefficients(term) for term, _ in jobs]
        table.view(np.int32)[:, 3, :count] = [term.mask_keys for term, _ in jobs]
        uploaded = upload(table, self.device)[:, :, :count]
        return [
            kernel(
                METHODS[term.method],
                term.normalize,
                numbers,
                keys,
                [first, *map(self.operand, (term.base, *term.inputs))],
            )
            for (term, first), numbers, keys in zip(
                jobs, uploaded[:, :3], uploaded[:, 3].view(torch.int32), strict=True
            )
        ]

    def _coefficients(self, term: Blended) -> tuple[Sequence[float], ...]:
        """Weights, cuts and rescales."""
        trim, densities = METHODS[term.method].trim, term.densities
        if trim == "random":
            if entries(term) >= 2**31:
                raise InputError(f"{term.method} cannot mask a tensor of 2^31 entries or more")
            return term.weights, [round(each * 2**MASK_BITS) for each in densities], [1 / each for each in densities]
        if trim == "magnitude":
            tables = (self._cuts_of(operand, term.base) for operand in term.inputs)
            return (
                term.weights,
                [cuts[round(d * DENSITY_STEPS)] for cuts, d in zip(tables, densities, strict=True)],
                densities,
            )
        return term.weights, densities, densities

    def _cuts_of(self, term: Term, base: Term) -> np.ndarray:
        if (term, base) not in self._cuts:
            self._cuts[term, base] = magnitude_cuts(self.operand(term), self.operand(base))
        return self._cuts[term, base]


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """To the device, without waiting for the work queued there."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
