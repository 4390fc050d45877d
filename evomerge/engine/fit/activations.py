"""Holds a task's hidden states between layers, and reads what a layer's matrices are given and give."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from evomerge.engine.fit.runner import Batch, LayerRunner, Linear
from evomerge.engine.memory_plan import MemoryPlan
from evomerge.engine.requests import FitTask
from evomerge.merge.devices import upload

LayerFunction = Callable[[Tensor, Any], Tensor]
_LEAST_BLOCK, _MOST_BLOCKS = 192, 4  # the width of a block of a Gram matrix, and their number along a side


@dataclass
class Activations:
    """Holds one batch as it enters the current layer."""

    hidden: Tensor
    arguments: Any
    batch: Batch
    parts: list[tuple[Tensor, Tensor]]  # the rows and weights of the prompts' tokens, and of the answers'

    @cached_property
    def weights(self) -> Tensor:
        """Returns the weight of every row."""
        weights = torch.zeros(self.batch.size, device=self.hidden.device)
        for rows, values in self.parts:
            weights[rows] += values
        return weights


class _Seen(Exception):
    """Ends a layer's forward pass once all that is wanted is known."""


def embed_task(runner: LayerRunner, task: FitTask, focus: float, plan: MemoryPlan) -> Iterator[Activations]:
    """Yields a task's batches as they enter the first layer. Its tokens' weights add up to the task's."""
    total = sum(request.length + (focus - 1) * request.scored for request in task.requests)
    for batch in runner.batches([request.tokens[:-1] for request in task.requests], plan.chunk_tokens):
        weights = np.zeros((2, batch.size), np.float32)
        for index, rows in batch.rows.items():
            weights[0, rows[: -task.requests[index].scored]] += task.weight / total
            weights[1, rows[-task.requests[index].scored :]] += focus * task.weight / total
        parts = [(upload(np.flatnonzero(each), plan.device), upload(each[each > 0], plan.device)) for each in weights]
        yield Activations(*runner.embed(batch), batch, parts)


def input_groups(run: LayerFunction, modules: Mapping[str, torch.nn.Module], batch: Activations) -> list[list[str]]:
    """Returns the roles in the order in which the layer uses them, grouped by their input.

    A matrix is left out unless it is used once, on every token, by a module that returns only the product.
    """
    seen: list[tuple[str, Tensor]] = []

    def record(role: str, _: Any, arguments: tuple[Tensor, ...], output: Any) -> None:
        if isinstance(output, Tensor):  # some routers are linear modules that also return their choice
            seen.append((role, arguments[0]))

    with ExitStack() as hooks:
        for role, module in modules.items():
            hooks.enter_context(module.register_forward_hook(partial(record, role)))
        run(batch.hidden, batch.arguments)
    uses, groups = Counter(role for role, _ in seen), dict[int, list[str]]()
    for role, inputs in seen:
        if uses[role] == 1 and math.prod(inputs.shape[:-1]) == batch.batch.size:
            groups.setdefault(id(inputs), []).append(role)
    return list(groups.values())


def input_of(run: LayerFunction, module: torch.nn.Module, batch: Activations) -> Tensor:
    """Runs the layer as far as this module, and returns its input with a row for each token."""
    return _at(module, lambda inputs: inputs.flatten(0, -2), run, batch)


def weights_of(run: LayerFunction, modules: Mapping[str, torch.nn.Module], batch: Activations) -> dict[str, Linear]:
    """Returns the weights of these modules, which they may hold only while the layer runs."""
    first = next(iter(modules.values()))
    return _at(first, lambda _: {role: Linear.of(module) for role, module in modules.items()}, run, batch)


def input_and_result(run: LayerFunction, module: torch.nn.Module, batch: Activations) -> tuple[Tensor, Tensor]:
    """Runs the whole layer, and returns this module's input and the layer's output."""
    seen: list[Tensor] = []
    with module.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0].flatten(0, -2))):
        result = run(batch.hidden, batch.arguments)
    return seen[0], result


def _at[T](module: torch.nn.Module, read: Callable[[Tensor], T], run: LayerFunction, batch: Activations) -> T:
    """Runs the layer as far as this module, and returns what `read` makes of its input."""
    seen: list[T] = []

    def stop(_: Any, arguments: tuple[Tensor, ...]) -> None:
        seen.append(read(arguments[0]))
        raise _Seen

    with module.register_forward_pre_hook(stop), suppress(_Seen):
        run(batch.hidden, batch.arguments)
    return seen[0]


def row_factors(inputs: Tensor, weights: Tensor) -> Tensor:
    """Returns what each row is multiplied by. A few tokens have huge activations, and would otherwise decide a fit."""
    return (weights / (inputs.square().mean(1) + 1e-12)).sqrt()[:, None]


def add_gram(total: Tensor, rows: Tensor) -> None:
    """Adds rowsᵀ · rows. It is symmetric, so the blocks below the diagonal are copied and not computed."""
    step = max(_LEAST_BLOCK, -(-len(total) // _MOST_BLOCKS))
    for start in range(0, len(total), step):
        block, after = slice(start, start + step), slice(start + step, None)
        add_product(total[block, start:], rows[:, block], rows[:, start:])
        total[after, block] = total[block, after].T


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Adds leftᵀ · right. The inputs may be rounded, which is faster, but sums are in float32."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        total.addmm_(left.T, right)
    finally:
        torch.set_float32_matmul_precision(before)
