"""Holds a task's hidden states between layers, and reads what a layer's matrices are given and give."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from evomerge.engine.fit.runner import Batch, LayerRunner
from evomerge.engine.memory_plan import MemoryPlan
from evomerge.engine.requests import FitTask
from evomerge.merge.devices import upload

LayerFunction = Callable[[Tensor, Any], Tensor]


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

    A matrix is left out unless it is used once, on every token.
    """
    seen: list[tuple[str, Tensor]] = []
    with ExitStack() as hooks:
        for role, module in modules.items():
            hooks.enter_context(
                module.register_forward_pre_hook(lambda _, inputs, role=role: seen.append((role, inputs[0])))
            )
        run(batch.hidden, batch.arguments)
    uses, groups = Counter(role for role, _ in seen), dict[int, list[str]]()
    for role, inputs in seen:
        if uses[role] == 1 and math.prod(inputs.shape[:-1]) == batch.batch.size:
            groups.setdefault(id(inputs), []).append(role)
    return list(groups.values())


def input_of(run: LayerFunction, module: torch.nn.Module, batch: Activations) -> Tensor:
    """Runs the layer as far as this module, and returns its input with a row for each token."""
    seen: list[Tensor] = []

    def stop(_: Any, arguments: tuple[Tensor, ...]) -> None:
        seen.append(arguments[0].flatten(0, -2))
        raise _Seen

    with module.register_forward_pre_hook(stop), suppress(_Seen):
        run(batch.hidden, batch.arguments)
    return seen[0]


def trace(
    run: LayerFunction, modules: Sequence[torch.nn.Module], batch: Activations, to_the_end: bool = False
) -> tuple[Tensor, list[Tensor]]:
    """Returns the input of modules that share one, and their outputs or, with `to_the_end`, the layer's output."""
    inputs, outputs = list[Tensor](), dict[torch.nn.Module, Tensor]()

    def record(module: torch.nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> None:
        inputs.append(arguments[0].flatten(0, -2))
        outputs[module] = output.flatten(0, -2).clone()  # the layer may go on in place
        if len(outputs) == len(modules) and not to_the_end:
            raise _Seen

    with ExitStack() as hooks, suppress(_Seen):
        for module in modules:
            hooks.enter_context(module.register_forward_hook(record))
        last = run(batch.hidden, batch.arguments).flatten(0, -2)
    return inputs[0], [last] if to_the_end else [outputs[module] for module in modules]


def row_factors(inputs: Tensor, weights: Tensor) -> Tensor:
    """Returns what each row is multiplied by. A few tokens have huge activations, and would otherwise decide a fit."""
    return (weights / (inputs.square().mean(1) + 1e-12)).sqrt()[:, None]


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Adds leftᵀ · right. The inputs may be rounded, which is faster, but sums are in float32."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        total.addmm_(left.T, right)
    finally:
        torch.set_float32_matmul_precision(before)
