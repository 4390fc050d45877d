"""Terms to tensors: the one way, for searching and for writing."""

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

    def build(self, term: Term, out: Tensor | None = None) -> Tensor:
        """The term's value in the output dtype, written to `out` if that is given."""
        if isinstance(term, Blended):
            out = torch.empty(term.shape, dtype=self.dtype, device=self.device) if out is None else out
            self.run(self._blend, term, out)
            return out
        if isinstance(term, Adapted):
            magnitude = None if term.magnitude is None else self.operand(term.magnitude)
            value = term.expand(self.operand(term.base), self.operand(term.down), self.operand(term.up), magnitude)
        elif isinstance(term, Scaled):
            value = self.operand(term.term).to(torch.float32, copy=True)
            value = value.add_(term.offset).mul_(term.factor).sub_(term.offset)
        else:
            value = self.operand(term)
        return value.to(self.dtype) if out is None else out.copy_(value)

    def run(self, kernel: kernels.Kernel, term: Blended, first: Tensor) -> list[Tensor]:
        method = METHODS[term.method]
        base, *inputs = (self.operand(operand) for operand in (term.base, *term.inputs))
        cuts = rescales = term.densities
        if method.trim == "random":
            if entries(term) >= 2**31:
                raise InputError(f"{term.method} cannot mask a tensor of 2^31 entries or more")
            cuts = tuple(round(density * 2**MASK_BITS) for density in term.densities)
            rescales = tuple(1 / density for density in term.densities)
        elif method.trim == "magnitude":
            for operand, tensor in zip(term.inputs, inputs, strict=True):
                if (operand, term.base) not in self._cuts:
                    self._cuts[operand, term.base] = magnitude_cuts(tensor, base)
            steps = (round(density * DENSITY_STEPS) for density in term.densities)
            cuts = tuple(self._cuts[operand, term.base][k] for operand, k in zip(term.inputs, steps, strict=True))
        numbers = upload(np.array([term.weights, cuts, rescales], np.float32), self.device)
        keys = upload(np.array(term.mask_keys, np.int32), self.device)
        return kernel(method, term.normalize, numbers, keys, [first, base, *inputs])


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """To the device, without waiting for the work queued there."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
