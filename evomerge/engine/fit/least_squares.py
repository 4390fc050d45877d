"""Fits a blend's matrices in forward order, each on the inputs that it gets in the model as fitted so far."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from evomerge.checkpoint.lora import LoraTensor
from evomerge.checkpoint.tensors import TensorKey
from evomerge.engine.fit.runner import LayerRunner, corrected, is_transposed, named_factors
from evomerge.engine.fit.solver import Grams, Solver
from evomerge.engine.memory_plan import MemoryPlan
from evomerge.engine.requests import FitResult, FitTask, LeastSquaresRequest
from evomerge.engine.weight_cache import WeightCache
from evomerge.merge.devices import upload
from evomerge.merge.factors import Factors
from evomerge.merge.lazy import LazyModel, LazyTensor, MergedTensor

FULL_RANK, MAX_RANK = 64, 128  # what full fine-tunes add to the adapters' ranks, and the most in all


@dataclass
class _Activations:
    """Holds one batch as it enters the current layer."""

    hidden: Tensor
    arguments: Any
    size: int
    parts: list[tuple[Tensor, Tensor]]  # the rows and weights of the prompts' tokens, and of the answers'


class _InputSeen(Exception):
    """Ends a layer's forward pass once the wanted input is known."""


def fit_least_squares(
    runner: LayerRunner, model: LazyModel, teachers: Sequence[LazyModel], request: LeastSquaresRequest,
    weight_cache: WeightCache, offloads: bool,
) -> FitResult:  # fmt: skip
    """Returns corrections for the matrices that the model merges. With `offloads`, Gram matrices wait on the host."""
    plan, factors = weight_cache.plan, dict[str, Tensor]()
    tasks = [list(_activations(runner, task, request.focus, plan)) for task in request.tasks]
    for depth, layer in enumerate(model.layers):
        run, modules, fitted = runner.layer(depth), runner.linear_modules(depth), dict[str, tuple[Tensor, Tensor]]()
        merged = {
            role: t for role, t in layer.lazy_tensors if isinstance(t, MergedTensor) and weight_cache.is_computed(t)
        }
        for roles in _groups(run, {role: modules[role] for role in modules if role in merged}, tasks[0][0]):
            with corrected(modules, fitted):
                grams = [_grams(run, modules[roles[0]], batches, offloads) for batches in tasks]
            solver = Solver(grams, request.ridge, plan.device)
            for role in roles if solver.is_solvable else ():
                lazies = [dict(teacher.layers[depth].lazy_tensors)[role] for teacher in teachers]
                own = weight_cache.tensor(merged[role]).float()
                differences = [weight_cache.tensor(lazy).float() - own for lazy in lazies]
                differences = [each.T if is_transposed(modules[role]) else each for each in differences]
                outer, stack = solver.solve(differences, correction_rank(merged[role], lazies))
                fitted[role] = outer, stack[0]
                factors |= named_factors(TensorKey(depth, role), modules[role], outer, stack)
            del grams, solver
        with corrected(modules, fitted):
            for batch in (batch for batches in tasks for batch in batches):
                batch.hidden = run(batch.hidden, batch.arguments)
    return FitResult(Factors(factors))


def correction_rank(merged: MergedTensor, teachers: Sequence[LazyTensor]) -> int:
    """Returns the rank of a matrix's correction. Among adapters it is their summed rank, which loses nothing."""
    tensors = {*merged.inputs, *teachers, merged.base or merged.inputs[0]}
    adapters = [each for each in tensors if isinstance(each, LoraTensor) and each.magnitude is None]
    is_low_rank = len(tensors.difference(adapters) | {each.base for each in adapters}) == 1
    rank = sum(each.lora_A.shape[0] for each in adapters) + (0 if is_low_rank else FULL_RANK)
    return max(1, min(rank, MAX_RANK, *merged.shape))


def _activations(runner: LayerRunner, task: FitTask, focus: float, plan: MemoryPlan) -> Iterator[_Activations]:
    total = sum(request.length + (focus - 1) * request.scored for request in task.requests)
    for batch in runner.batches([request.tokens[:-1] for request in task.requests], plan.chunk_tokens):
        weights = np.zeros((2, batch.size), np.float32)
        for index, rows in batch.rows.items():
            weights[0, rows[: -task.requests[index].scored]] += task.weight / total
            weights[1, rows[-task.requests[index].scored :]] += focus * task.weight / total
        parts = [(upload(np.flatnonzero(each), plan.device), upload(each[each > 0], plan.device)) for each in weights]
        yield _Activations(*runner.embed(batch), batch.size, parts)


def _groups(
    run: Callable[[Tensor, Any], Tensor], modules: Mapping[str, torch.nn.Module], batch: _Activations
) -> list[list[str]]:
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
        if uses[role] == 1 and math.prod(inputs.shape[:-1]) == batch.size:
            groups.setdefault(id(inputs), []).append(role)
    return list(groups.values())


def _grams(
    run: Callable[[Tensor, Any], Tensor], module: torch.nn.Module, batches: Sequence[_Activations], offloads: bool
) -> Grams:
    sums: list[Tensor] = []

    def add(batch: _Activations, _: Any, arguments: tuple[Tensor, ...]) -> None:
        inputs = arguments[0].reshape(batch.size, -1)
        if not sums:
            sums.extend(torch.zeros(2, inputs.shape[1], inputs.shape[1], device=inputs.device))
        for total, (rows, weights) in zip(sums, batch.parts, strict=True):
            chosen = inputs.index_select(0, rows).float()
            # A few tokens have huge activations, and would otherwise decide the fit.
            chosen *= (weights / (chosen.square().mean(1) + 1e-12)).sqrt()[:, None]
            with _rounded_inputs():
                total.addmm_(chosen.T, chosen)
        raise _InputSeen

    for batch in batches:
        with module.register_forward_pre_hook(partial(add, batch)), suppress(_InputSeen):
            run(batch.hidden, batch.arguments)
    prompts, answers = sums
    grams = Grams(prompts.add_(answers), answers)
    return Grams(*(each.cpu() for each in grams)) if offloads else grams


@contextmanager
def _rounded_inputs() -> Iterator[None]:
    """Lets a product round its inputs, where that is faster. It still adds in float32, so a Gram matrix stays one."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)
