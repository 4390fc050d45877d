"""Terms to tensors: the one way, for searching and for writing."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from evomerge.checkpoint.adapter import Adapted
from evomerge.checkpoint.rows import Rows
from evomerge.checkpoint.tensors import Stored
from evomerge.merge import kernels
from evomerge.merge.devices import upload
from evomerge.merge.method import ROWS, SETTLED
from evomerge.merge.methods import METHODS
from evomerge.merge.terms import Blended, Scaled, Term


class Builder:
    """Computes a term from the files each time, and so holds only a few tensors. A subclass may keep operands."""

    def __init__(self, device: torch.device, dtype: torch.dtype, reuse: int = 1) -> None:
        self.device, self.dtype = device, dtype
        self._blend, self._tally = (kernels.Kernel(each, reuse=reuse) for each in (kernels.blend, kernels.tally))
        self._statistics: dict[Hashable, Any] = {}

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
        elif isinstance(term, Rows):
            value = term.gather(self.operand, self.dtype, self.device)
        elif isinstance(term, Scaled):
            value = self.operand(term.term).to(torch.float32, copy=True)
            value = value.add_(term.offset).mul_(term.factor).sub_(term.offset)
        else:
            value = self.operand(term)
        return value.to(self.dtype)

    def blend_into(self, jobs: Sequence[tuple[Blended, Tensor]]) -> None:
        self.run(self._blend, jobs)

    def run(self, kernel: kernels.Kernel, jobs: Sequence[tuple[Blended, Tensor]]) -> list[list[Tensor]]:
        """Runs the kernel for these terms, each with its first tensor. Their coefficients travel together."""
        if not jobs:
            return []
        passes = [METHODS[term.method].plan(_Inputs(self, term)) for term, _ in jobs]
        most = max(len(term.inputs) for term, _ in jobs)
        table = np.zeros((len(jobs), ROWS + 1, most + -most % 4), np.float32)  # padded, to keep each row aligned
        for rows, (term, _), each in zip(table, jobs, passes, strict=True):
            rows[: len(each.numbers), : len(term.inputs)] = each.numbers or 0
            rows.view(np.int32)[ROWS, : len(term.inputs)] = term.mask_keys
        uploaded, results = upload(table, self.device), []
        for (term, first), each, numbers, keys in zip(
            jobs, passes, uploaded[:, :ROWS, :most], uploaded[:, ROWS, :most].view(torch.int32), strict=True
        ):
            if len(term.inputs) < most:
                numbers, keys = numbers[:, : len(term.inputs)], keys[: len(term.inputs)]
            inputs = [self.operand(each) for each in term.inputs]
            maps = [tensor.to(self.device).contiguous() for tensor in each.maps()]
            operands = [self.operand(term.base) if term.base else inputs[0], *inputs, *maps]
            if each.tally:
                sums = torch.stack(self._tally(each.tally.parts, numbers, keys, operands)).sum(0)
                numbers[SETTLED] = each.tally.settle(sums)
            results.append(kernel(each.formula, numbers, keys, [first, *operands]))
        return results

    def measure(
        self, statistic: Callable[..., Any], base: Term | None, inputs: Sequence[Term], arguments: tuple[Hashable, ...]
    ) -> Any:
        key = statistic, base, inputs, arguments
        if (value := self._statistics.get(key)) is None:
            value = statistic(base and self.operand(base), [self.operand(each) for each in inputs], *arguments)
            if not isinstance(value, Tensor):
                self._statistics[key] = value
            elif self._has_room_for(value):
                self._statistics[key] = value.cpu()
        return value

    def _has_room_for(self, statistic: Tensor) -> bool:
        """Whether to keep a statistic that has an entry for each of the tensor's."""
        return False


class _Inputs:
    def __init__(self, builder: Builder, term: Blended) -> None:
        self._builder, self._term = builder, term
        self.settings: Any = dict(term.settings)
        self.shape, self.count, self.has_base = term.shape, len(term.inputs), term.base is not None

    def measure(self, statistic: Callable[..., Any], *arguments: Hashable, only: int | None = None) -> Any:
        inputs = self._term.inputs
        return self._builder.measure(statistic, self._term.base, inputs if only is None else (inputs[only],), arguments)
