"""Computes real tensors from lazy ones. Searching and exporting both use this code."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from evomerge.checkpoint.lora import LoraTensor
from evomerge.checkpoint.remapped_rows import RemappedRows
from evomerge.checkpoint.tensors import StoredTensor
from evomerge.merge import kernels
from evomerge.merge.devices import upload
from evomerge.merge.lazy import LazyTensor, MergedTensor, ScaledTensor, keeps_float32
from evomerge.merge.method import REDUCED, ROWS
from evomerge.merge.methods import METHODS


class Statistic(NamedTuple):
    """Identifies in a cache the value of `function(base, inputs, *arguments)`, which no searched parameter changes."""

    function: Callable[..., Any]
    base: LazyTensor | None
    inputs: tuple[LazyTensor, ...]
    arguments: tuple[Hashable, ...]


class Materializer:
    """Computes lazy tensors from the files on each call, and so holds few tensors. A subclass may cache operands."""

    def __init__(self, device: torch.device, dtype: torch.dtype, reuse: int = 1) -> None:
        self.device, self.dtype = device, dtype
        self._blend, self._reduce = (kernels.Kernel(each, reuse=reuse) for each in (kernels.blend, kernels.reduce_sums))
        self._statistics: dict[Statistic, Any] = {}

    def dtype_of(self, lazy: LazyTensor) -> torch.dtype:
        """Returns the output dtype, or float32 for a tensor that transformers would not round."""
        return torch.float32 if keeps_float32(lazy) else self.dtype

    def operand(self, lazy: LazyTensor) -> Tensor:
        """Returns the value of a lazy tensor that another is computed from. A stored tensor keeps its own dtype."""
        return lazy.read().to(self.device) if isinstance(lazy, StoredTensor) else self.build(lazy)

    def build(self, lazy: LazyTensor) -> Tensor:
        """Returns the value of a lazy tensor, on the device and in the output dtype."""
        if isinstance(lazy, MergedTensor):
            out = torch.empty(lazy.shape, dtype=self.dtype_of(lazy), device=self.device)
            self.blend_into([(lazy, out)])
            return out
        if isinstance(lazy, LoraTensor):
            magnitude = None if lazy.magnitude is None else self.operand(lazy.magnitude)
            value = lazy.expand(
                self.operand(lazy.base), self.operand(lazy.lora_A), self.operand(lazy.lora_B), magnitude
            )
        elif isinstance(lazy, RemappedRows):
            value = lazy.gather(self.operand, self.dtype, self.device)
        elif isinstance(lazy, ScaledTensor):
            value = self.operand(lazy.lazy).to(torch.float32, copy=True)
            value = value.add_(lazy.offset).mul_(lazy.factor).sub_(lazy.offset)
        else:
            value = self.operand(lazy)
        return value.to(self.dtype_of(lazy))

    def blend_into(self, jobs: Sequence[tuple[MergedTensor, Tensor]]) -> None:
        """Computes each merged tensor into the output tensor that it is paired with."""
        self.run_kernel(self._blend, jobs)
        for lazy, out in jobs:
            if lazy.correction:
                # In float64 the order of the sum does not show after rounding, so that all devices agree.
                left, right = (each.double() for each in lazy.correction.load(self.operand))
                rows = max(1, kernels.CHUNK[self.device.type] // out.shape[1])
                for part, own in zip(out.split(rows), left.split(rows), strict=True):
                    part.copy_(part.double().addmm_(own, right).float())

    def run_kernel(self, kernel: kernels.Kernel, jobs: Sequence[tuple[MergedTensor, Tensor]]) -> list[list[Tensor]]:
        """Runs the kernel for each job, and returns each job's results by chunk.

        A job is a merged tensor and the kernel's first tensor: the output, or a gradient. The coefficients of all jobs
        are uploaded in one copy.
        """
        if not jobs:
            return []
        plans = [METHODS[lazy.method].plan(_Inputs(self, lazy)) for lazy, _ in jobs]
        most = max(len(lazy.inputs) for lazy, _ in jobs)
        table = np.zeros((len(jobs), ROWS + 1, most + -most % 4), np.float32)  # padded, to keep each row aligned
        for rows, (lazy, _), plan in zip(table, jobs, plans, strict=True):
            rows[: len(plan.numbers), : len(lazy.inputs)] = plan.numbers or 0
            rows.view(np.int32)[ROWS, : len(lazy.inputs)] = lazy.mask_keys
        uploaded, results = upload(table, self.device), []
        for (lazy, first), plan, numbers, keys in zip(
            jobs, plans, uploaded[:, :ROWS, :most], uploaded[:, ROWS, :most].view(torch.int32), strict=True
        ):
            if len(lazy.inputs) < most:
                numbers, keys = numbers[:, : len(lazy.inputs)], keys[: len(lazy.inputs)]
            inputs = [self.operand(each) for each in lazy.inputs]
            maps = [self._on_device(each_map).expand(lazy.shape).contiguous() for each_map in plan.maps()]
            operands = [self.operand(lazy.base) if lazy.base else inputs[0], *inputs, *maps]
            if plan.reduction:
                sums = torch.stack(self._reduce(plan.reduction.parts, numbers, keys, operands)).sum(0)
                numbers[REDUCED] = plan.reduction.finish(sums)
            results.append(kernel(plan.formula, numbers, keys, [first, *operands]))
        return results

    def measure(self, statistic: Statistic) -> Any:
        """Returns the statistic's value, which is computed only if it is not cached."""
        if (value := self._recall(statistic)) is None:
            function, base, inputs, arguments = statistic
            value = function(base and self.operand(base), [self.operand(each) for each in inputs], *arguments)
            value = self._remember(statistic, value)
        return value

    def _recall(self, statistic: Statistic) -> Any:
        return self._statistics.get(statistic)

    def _remember(self, statistic: Statistic, value: Any) -> Any:
        """Caches the value unless it is a tensor, which has as many entries as the weights themselves."""
        if isinstance(value, Tensor):
            return value.to(self.device)
        self._statistics[statistic] = value
        return value

    def _on_device(self, values: Tensor | np.ndarray) -> Tensor:
        return values if isinstance(values, Tensor) else upload(values, self.device)


class _Inputs:
    """Implements `Inputs` for one merged tensor, with the materializer's cache of statistics."""

    def __init__(self, materializer: Materializer, lazy: MergedTensor) -> None:
        self._materializer, self._lazy = materializer, lazy
        self.settings: Any = dict(lazy.settings)
        self.shape, self.count, self.has_base = lazy.shape, len(lazy.inputs), lazy.base is not None

    def measure(self, statistic: Callable[..., Any], *arguments: Hashable, only: int | None = None) -> Any:
        inputs = self._lazy.inputs if only is None else (self._lazy.inputs[only],)
        return self._materializer.measure(Statistic(statistic, self._lazy.base, inputs, arguments))
