"""Mends a path that skips, repeats or swaps layers, by least squares on what its full-depth teachers compute."""

import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain, pairwise

import torch
from torch import Tensor

from evomerge.checkpoint.tensors import TensorKey
from evomerge.engine.fit.activations import (
    Activations,
    LayerFunction,
    add_gram,
    add_product,
    embed_task,
    input_and_result,
    input_groups,
    input_of,
    row_factors,
    weights_of,
)
from evomerge.engine.fit.runner import LayerRunner, Linear, named_factors, with_weights
from evomerge.engine.fit.solver import RidgeSolver
from evomerge.engine.memory_plan import MemoryPlan
from evomerge.engine.requests import FitResult, RepairRequest, SkipRequest
from evomerge.merge.factors import Factors
from evomerge.merge.lazy import LazyModel

_RANK_OF_A_REPAIR, _RANK_OF_A_SKIP = 256, 128
_OUTLIER = 4  # times the median: a token with a larger error counts less, and one with a larger state is left alone


class _Teacher:
    """Runs a task's teacher beside the path, as far as it is asked to."""

    def __init__(self, runner: LayerRunner, student: Sequence[Activations]) -> None:
        self.runner, self._student, self._depth, self._batches = runner, student, math.inf, list[Activations]()

    def entering(self, depth: int) -> list[Activations]:
        """Returns the batches as they enter this layer."""
        if depth < self._depth:
            self._depth = 0
            self._batches = [
                Activations(*self.runner.embed(each.batch), each.batch, each.parts) for each in self._student
            ]
        for index in range(int(self._depth), depth):
            self._batches = _through(self.runner.layer(index), self._batches)
        self._depth = depth
        return self._batches


class _Statistics:
    """Adds up the Gram matrix of one input, and its products with the errors of several outputs."""

    def __init__(self) -> None:
        self._sums: list[Tensor] = []

    def add(self, inputs: Tensor, errors: Sequence[Tensor], weights: Tensor, has_outliers: bool) -> None:
        """Adds a batch, which has a row for each token."""
        inputs, errors = inputs.float(), [each.float() for each in errors]
        if has_outliers:
            sizes = errors[-1].square().mean(1)
            weights = weights / (sizes / (_OUTLIER * _median(sizes) + 1e-12)).clamp_min(1)
        factors = row_factors(inputs, weights)
        inputs = inputs * factors
        self._sums = self._sums or [
            torch.zeros(each.shape[1], inputs.shape[1], device=inputs.device) for each in (inputs, *errors)
        ]
        add_gram(self._sums[0], inputs)
        for total, each in zip(self._sums[1:], errors, strict=True):
            add_product(total, each * factors, inputs)

    def add_outputs(self, inputs: "_Statistics", ours: Sequence[Linear], theirs: Sequence[Linear]) -> None:
        """Adds the errors of matrices' outputs, given sums over the error of their input and over a column of ones.

        That takes far fewer products than computing each output of the path and of the teacher.
        """
        gram, differences, ones = inputs._sums
        sums = [gram]
        for own, wanted in zip(ours, theirs, strict=True):
            weight = wanted.weight.float()
            sums.append(weight @ differences + (weight - own.weight) @ gram)
            if own.bias is not None and wanted.bias is not None:
                sums[-1] += (wanted.bias.float() - own.bias)[:, None] * ones
        self._sums = [*map(Tensor.add_, self._sums, sums)] or sums

    def solve(self, ridge: float, rank: int) -> list[tuple[Tensor, Tensor]]:
        """Returns the factors of each output's correction, or none if the inputs are not finite."""
        gram, *products = self._sums
        solver = RidgeSolver(gram, ridge)
        return [solver.regress(each, min(rank, *each.shape)) for each in products if solver.is_solvable]


class _LayerRepair:
    """Holds one layer of the path, and each task's batches before it and before the teacher's layer."""

    def __init__(
        self, runner: LayerRunner, depth: int, tasks: Sequence[Sequence[Activations]],
        teachers: Sequence[_Teacher], origin: int, following: int,
    ) -> None:  # fmt: skip
        self.run, self.modules = runner.layer(depth), runner.linear_modules(depth)
        self._tasks, self._teachers, self._origin = tasks, teachers, origin
        self._entering = [each.entering(origin) for each in teachers]
        self._leaving = [each.entering(max(following, origin + 1)) for each in teachers]

    def output_errors(self, weights: Mapping[str, Linear]) -> _Statistics:
        """Returns how the outputs of these matrices, which share an input, differ from the teachers'."""
        statistics, first = _Statistics(), next(iter(weights))
        for batches, teacher, entering in zip(self._tasks, self._teachers, self._entering, strict=True):
            their_run, theirs = teacher.runner.layer(self._origin), teacher.runner.linear_modules(self._origin)
            of_the_task = _Statistics()
            for batch, their_batch in zip(batches, entering, strict=True):
                inputs = input_of(self.run, self.modules[first], batch)
                errors = [input_of(their_run, theirs[first], their_batch) - inputs, torch.ones_like(inputs[:, :1])]
                of_the_task.add(inputs, errors, batch.weights, has_outliers=False)
            wanted = weights_of(their_run, {role: theirs[role] for role in weights}, entering[0])
            statistics.add_outputs(of_the_task, list(weights.values()), list(wanted.values()))
        return statistics

    def hidden_state_errors(self, role: str) -> _Statistics:
        """Returns how the layer's output differs from the teachers' hidden states, on this matrix's input."""
        statistics = _Statistics()
        for batch, theirs in zip(chain(*self._tasks), chain(*self._leaving), strict=True):
            inputs, hidden = input_and_result(self.run, self.modules[role], batch)
            statistics.add(inputs, [_missing(hidden, theirs.hidden)], batch.weights, has_outliers=True)
        return statistics


def repair(
    runner: LayerRunner, runner_of: Callable[[LazyModel], LayerRunner], model: LazyModel,
    teachers: Sequence[LazyModel], request: RepairRequest, plan: MemoryPlan,
) -> FitResult:  # fmt: skip
    """Returns corrections with which each matrix gives what it gives in the teacher, on the inputs that it gets now.

    A layer's last matrix aims at the teacher's hidden state where the path goes on, which cancels earlier errors.
    """
    runners, factors = {each: runner_of(each) for each in dict.fromkeys(teachers)}, dict[str, Tensor]()
    tasks = [list(embed_task(runner, task, request.focus, plan)) for task in request.tasks]
    beside = [_Teacher(runners[teacher], batches) for teacher, batches in zip(teachers, tasks, strict=True)]
    for depth, (origin, following) in enumerate(pairwise([*model.origins, len(teachers[0].layers)])):
        layer = _LayerRepair(runner, depth, tasks, beside, origin, following)
        run, modules, sample = layer.run, layer.modules, tasks[0][0]
        is_unchanged = all(each.layers[: depth + 1] == model.layers[: depth + 1] for each in teachers)
        groups = [] if is_unchanged and following == depth + 1 else input_groups(run, modules, sample)
        last = groups and _adds_to_the_stream(run, modules, groups, sample)
        if is_unchanged:  # only what is skipped after this layer is missing
            groups = [roles for roles in groups if roles == [last]]
        with ExitStack() as repaired:
            for roles in groups:
                weights = weights_of(run, {role: modules[role] for role in roles}, sample)
                errors = layer.hidden_state_errors(roles[0]) if roles == [last] else layer.output_errors(weights)
                for role, pair in zip(roles, errors.solve(request.ridge, _RANK_OF_A_REPAIR), strict=False):
                    repaired.enter_context(with_weights(modules[role], weights[role].plus(*pair)))
                    factors |= named_factors(str(TensorKey(depth, role)), modules[role], *pair)
            del layer  # it holds the teachers' earlier hidden states
            tasks = [_through(run, batches) for batches in tasks]
    return FitResult(Factors(factors))


def fit_skips(runner: LayerRunner, model: LazyModel, request: SkipRequest, plan: MemoryPlan) -> FitResult:
    """Returns, for each layer and each number of layers skipped after it, a correction of its last matrix alone."""
    ahead = deque([[batch for task in request.tasks for batch in embed_task(runner, task, request.focus, plan)]])
    factors: dict[str, Tensor] = {}
    for depth in range(len(model.layers) - 1):
        while len(ahead) < min(request.longest + 2, len(model.layers) - depth + 1):
            ahead.append(_through(runner.layer(depth + len(ahead) - 1), ahead[-1]))
        run, modules, entering = runner.layer(depth), runner.linear_modules(depth), ahead.popleft()
        if (role := _adds_to_the_stream(run, modules, input_groups(run, modules, entering[0]), entering[0])) is None:
            continue
        statistics = _Statistics()
        for batch, own, *later in zip(entering, *ahead, strict=True):
            errors = [_missing(own.hidden, each.hidden) for each in later]
            statistics.add(input_of(run, modules[role], batch), errors, batch.weights, has_outliers=True)
        for skipped, pair in enumerate(statistics.solve(request.ridge, _RANK_OF_A_SKIP), 1):
            factors |= named_factors(f"{request.name}/{depth}/{skipped}/{role}", modules[role], *pair)
    return FitResult(Factors(factors))


def _missing(ours: Tensor, theirs: Tensor) -> Tensor:
    """Returns what each token's hidden state lacks, and zero for attention sinks.

    No regression can build a sink's huge state. One that tries spoils the other tokens, and so the whole model.
    """
    ours, theirs = ours.flatten(0, -2), theirs.flatten(0, -2)
    our_sizes, sizes = (torch.linalg.vector_norm(each, dim=1).float() for each in (ours, theirs))
    is_sink = sizes.maximum(our_sizes) > _OUTLIER * _median(sizes)
    return (theirs - ours).masked_fill_(is_sink[:, None], 0)


def _median(values: Tensor) -> Tensor:
    return values.sort().values[len(values) // 2]  # `median` is not deterministic on a GPU


def _through(run: LayerFunction, batches: Sequence[Activations]) -> list[Activations]:
    return [replace(each, hidden=run(each.hidden, each.arguments)) for each in batches]


def _adds_to_the_stream(
    run: LayerFunction, modules: Mapping[str, torch.nn.Module], groups: list[list[str]], batch: Activations
) -> str | None:
    """Returns the layer's last matrix if a trial shows that its output is added to the hidden state as it is."""
    if not groups or len(groups[-1]) > 1:
        return None
    (role,), plain = groups[-1], run(batch.hidden, batch.arguments).float()
    shift = plain.abs().mean()
    with modules[role].register_forward_hook(lambda _, __, output: output + shift.to(output.dtype)):
        shifted = run(batch.hidden, batch.arguments).float()
    return role if (shifted - plain - shift).abs().mean() < 0.05 * shift else None
