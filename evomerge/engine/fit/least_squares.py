"""Fits a blend's matrices in forward order, each on the inputs that it gets in the model as fitted so far."""

from collections.abc import Sequence

import torch
from torch import Tensor

from evomerge.checkpoint.lora import LoraTensor
from evomerge.checkpoint.tensors import TensorKey
from evomerge.engine.fit.activations import (
    Activations,
    LayerFunction,
    add_gram,
    embed_task,
    input_groups,
    input_of,
    row_factors,
)
from evomerge.engine.fit.runner import LayerRunner, corrected, is_transposed, named_factors
from evomerge.engine.fit.solver import Grams, Solver
from evomerge.engine.requests import FitResult, LeastSquaresRequest
from evomerge.engine.weight_cache import WeightCache
from evomerge.merge.factors import Factors
from evomerge.merge.lazy import LazyModel, LazyTensor, MergedTensor

FULL_RANK, MAX_RANK = 64, 128  # what full fine-tunes add to the adapters' ranks, and the most in all


def fit_least_squares(
    runner: LayerRunner, model: LazyModel, teachers: Sequence[LazyModel], request: LeastSquaresRequest,
    weight_cache: WeightCache, offloads: bool,
) -> FitResult:  # fmt: skip
    """Returns corrections for the matrices that the model merges. With `offloads`, Gram matrices wait on the host."""
    plan, factors = weight_cache.plan, dict[str, Tensor]()
    tasks = [list(embed_task(runner, task, request.focus, plan)) for task in request.tasks]
    for depth, layer in enumerate(model.layers):
        run, modules, fitted = runner.layer(depth), runner.linear_modules(depth), dict[str, tuple[Tensor, Tensor]]()
        merged = {
            role: t for role, t in layer.lazy_tensors if isinstance(t, MergedTensor) and weight_cache.is_computed(t)
        }
        for roles in input_groups(run, {role: modules[role] for role in modules if role in merged}, tasks[0][0]):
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
                factors |= named_factors(str(TensorKey(depth, role)), modules[role], outer, stack)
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


def _grams(run: LayerFunction, module: torch.nn.Module, batches: Sequence[Activations], offloads: bool) -> Grams:
    sums: list[Tensor] = []
    for batch in batches:
        inputs = input_of(run, module, batch)
        sums = sums or list(torch.zeros(2, inputs.shape[1], inputs.shape[1], device=inputs.device))
        for total, (rows, weights) in zip(sums, batch.parts, strict=True):
            chosen = inputs.index_select(0, rows).float()
            chosen *= row_factors(chosen, weights)
            add_gram(total, chosen)
    prompts, answers = sums
    grams = Grams(prompts.add_(answers), answers)
    return Grams(*(each.cpu() for each in grams)) if offloads else grams
