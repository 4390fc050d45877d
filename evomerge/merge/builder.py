"""Terms to tensors: the one way, for searching and for writing."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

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


class Statistic(NamedTuple):
    """Names the value of `function(base, inputs, *arguments)`, which no gene changes."""

    function: Callable[..., Any]
    base: Term | None
    inputs: tuple[Term, ...]
    arguments: tuple[Hashable, ...]


class Builder:
    """Computes a term from the files each time, and so holds only a few tensors. A subclass may keep operands."""

    def __init__(self, device: torch.device, dtype: torch.dtype, reuse: int = 1) -> None:
        self.device, self.dtype = device, dtype
        self._blend, self._tally = (kernels.Kernel(each, reuse=reuse) for each in (kernels.blend, kernels.tally))
        self._statistics: dict[Statistic, Any] = {}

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
            maps = [self._on_device(each_map).expand(term.shape).contiguous() for each_map in each.maps()]
            operands = [self.operand(term.base) if term.base else inputs[0], *inputs, *maps]
            if each.tally:
                sums = torch.stack(self._tally(each.tally.parts, numbers, keys, operands)).sum(0)
                numbers[SETTLED] = each.tally.settle(sums)
            results.append(kernel(each.formula, numbers, keys, [first, *operands]))
        return results

    def measure(self, statistic: Statistic) -> Any:
        """Returns the statistic's value, which is computed only if it has not been kept."""
        if (value := self._recall(statistic)) is None:
            function, base, inputs, arguments = statistic
            value = function(base and self.operand(base), [self.operand(each) for each in inputs], *arguments)
            value = self._remember(statistic, value)
        return value

    def _recall(self, statistic: Statistic) -> Any:
        return self._statistics.get(statistic)

    def _remember(self, statistic: Statistic, value: Any) -> Any:
        """Keeps only small values: a tensor has an entry for each of its inputs' entries."""
        if isinstance(value, Tensor):
            return value.to(self.device)
        self._statistics[statistic] = value
        return value

    def _on_device(self, values: Tensor | np.ndarray) -> Tensor:
        return values if isinstance(values, Tensor) else upload(values, self.device)


class _Inputs:
    def __init__(self, builder: Builder, term: Blended) -> None:
        self._builder, self._term = builder, term
        self.settings: Any = dict(term.settings)
        self.shape, self.count, self.has_base = term.shape, len(term.inputs), term.base is not None

    def measure(self, statistic: Callable[..., Any], *arguments: Hashable, only: int | None = None) -> Any:
        inputs = self._term.inputs if only is None else (self._term.inputs[only],)
        return self._builder.measure(Statistic(statistic, self._term.base, inputs, arguments))
