"""Takes Adam steps on the input-side factors of a fit, to lower the KL divergence from each task's teacher."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain, count, groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from evomerge.checkpoint.tensors import TensorKey
from evomerge.engine.fit.runner import Batch, LayerFactors, LayerRunner, is_transposed, named_factors
from evomerge.engine.requests import DistillationRequest, FitResult, LoglikelihoodRequest
from evomerge.engine.weight_cache import WeightCache
from evomerge.merge.devices import deterministic, upload
from evomerge.merge.factors import Factors
from evomerge.merge.lazy import LazyLayer, LazyModel, MergedTensor
from evomerge.merge.method import add_up

_MAX_LEARNING_RATE = 0.04  # relative to the teachers' differences from the blend
_TOP_TOKENS = 64  # of a teacher's distribution; the rest is kept as one sum
_LONG_ANSWER = 6  # beyond this many tokens, an answer counts by its mean
_DOCUMENTS_PER_TASK, _TOKENS_PER_TASK, _MAX_ANSWER, _MAX_BATCH_TOKENS = 8, 512, 128, 1024


class _Example(NamedTuple):
    request: LoglikelihoodRequest
    tokens: Tensor  # the teacher's likeliest, at each position of the answer
    probabilities: Tensor


def distill(
    runner_of: Callable[[LazyModel], LayerRunner], model: LazyModel, teachers: Sequence[LazyModel],
    request: DistillationRequest, weight_cache: WeightCache,
) -> FitResult:  # fmt: skip
    """Returns the model's corrections after the gradient steps. Each runner is dropped before the next is made."""
    plan, rng = weight_cache.plan, np.random.default_rng(request.seed)
    batch_tokens = min(plan.chunk_tokens, _MAX_BATCH_TOKENS)
    schedules = [_schedule([*map(_shortened, task.requests)], request.steps, rng) for task in request.tasks]
    examples = [
        dict(_examples(runner_of(teacher), [*dict.fromkeys(chain.from_iterable(schedule))], batch_tokens))
        for teacher, schedule in zip(teachers, schedules, strict=True)
    ]
    runner = runner_of(model.without_corrections(weight_cache.is_computed))
    corrections = [
        _trainable(layer, runner.linear_modules(depth), weight_cache) for depth, layer in enumerate(model.layers)
    ]
    inners = [inner for layer in corrections for _, inner in layer.values()]
    by_shape = groupby(sorted(inners, key=lambda inner: inner.shape), lambda inner: inner.shape)
    groups = [{"params": list(each)} for _, each in by_shape]
    adam, rates = (
        torch.optim.Adam(groups, betas=(0.8, 0.95), eps=1e-12),
        [_learning_rate(*group["params"][0].shape) for group in groups],
    )
    total_weight, divergences = sum(task.weight for task in request.tasks), []
    for step, drawn in enumerate(zip(*schedules, strict=True)):
        weighted = [
            (known[each], task.weight / total_weight / len(requests) / max(1, each.scored / _LONG_ANSWER))
            for task, known, requests in zip(request.tasks, examples, drawn, strict=True)
            for each in requests
        ]
        divergences.append(_backpropagate(runner, corrections, weighted, batch_tokens))
        if math.isfinite(divergences[-1]):
            for group, rate in zip(adam.param_groups, rates, strict=True):
                group["lr"] = rate * (1 - step / request.steps)
            adam.step()
        adam.zero_grad()
    factors: dict[str, Tensor] = {}
    for depth, layer in enumerate(corrections):
        for role, pair in layer.items():
            factors |= named_factors(str(TensorKey(depth, role)), runner.linear_modules(depth)[role], *pair)
    return FitResult(Factors(factors), divergences)


def _learning_rate(rank: int, width: int) -> float:
    """Returns the first step of a factor's entries. Adam moves every row as far, so more rows need smaller steps."""
    return min(_MAX_LEARNING_RATE, 1 / rank) / math.sqrt(width)


def _shortened(request: LoglikelihoodRequest) -> LoglikelihoodRequest:
    excess = max(0, request.scored - _MAX_ANSWER)
    return LoglikelihoodRequest(request.tokens[: len(request.tokens) - excess], request.scored - excess)


def _schedule(
    requests: Sequence[LoglikelihoodRequest], steps: int, rng: np.random.Generator
) -> list[list[LoglikelihoodRequest]]:
    """Returns one task's requests for each step, in random order and all of them before any comes again."""
    endless, schedule = (requests[index] for _ in count() for index in rng.permutation(len(requests))), []
    for _ in range(steps):
        drawn: list[LoglikelihoodRequest] = []
        while len(drawn) < _DOCUMENTS_PER_TASK and sum(each.length for each in drawn) < _TOKENS_PER_TASK:
            drawn.append(next(endless))
        schedule.append(drawn)
    return schedule


def _answer_rows(batch: Batch, requests: Sequence[LoglikelihoodRequest]) -> np.ndarray:
    return np.concatenate([rows[-requests[index].scored :] for index, rows in batch.rows.items()])


def _examples(
    teacher: LayerRunner, requests: Sequence[LoglikelihoodRequest], batch_tokens: int
) -> Iterator[tuple[LoglikelihoodRequest, _Example]]:
    for batch in teacher.batches([request.tokens[:-1] for request in requests], batch_tokens):
        probabilities = teacher.logits(batch, _answer_rows(batch, requests)).softmax(-1, dtype=torch.float32)
        top, own = probabilities.topk(min(_TOP_TOKENS, probabilities.shape[1] - 1)), [requests[i] for i in batch.rows]
        lengths = [request.scored for request in own]
        for parts in zip(own, top.indices.split(lengths), top.values.split(lengths), strict=True):
            yield parts[0], _Example(*parts)


def _trainable(
    layer: LazyLayer, modules: Mapping[str, torch.nn.Module], weight_cache: WeightCache
) -> dict[str, tuple[Tensor, Tensor]]:
    factors = {}
    for role, lazy in layer.lazy_tensors:
        if isinstance(lazy, MergedTensor) and lazy.correction and weight_cache.is_computed(lazy):
            left, right = lazy.correction.load(weight_cache.operand)
            outer, inner = (right.T, left.T) if is_transposed(modules[role]) else (left, right)
            factors[role] = outer.to(weight_cache.plan.dtype), inner.contiguous().requires_grad_()
    return factors


def _backpropagate(
    runner: LayerRunner,
    corrections: Sequence[LayerFactors],
    weighted: Sequence[tuple[_Example, float]],
    batch_tokens: int,
) -> float:
    """Adds the gradient of the examples' weighted divergence to the factors, and returns that divergence."""
    requests, losses = [example.request for example, _ in weighted], []
    for batch in runner.batches([request.tokens[:-1] for request in requests], batch_tokens):
        examples, weights = zip(*(weighted[index] for index in batch.rows), strict=True)
        by_position = np.repeat(np.array(weights, np.float32), [example.request.scored for example in examples])
        wanted = _with_the_rest(torch.cat([example.probabilities for example in examples]))
        with torch.enable_grad(), deterministic():
            logs = runner.logits(batch, _answer_rows(batch, requests), corrections).log_softmax(-1, dtype=torch.float32)
            top = logs.gather(1, torch.cat([example.tokens for example in examples]))
            found = torch.cat([top, _with_the_rest(top.exp())[:, -1:].log()], 1)
            loss = (wanted.xlogy(wanted) - wanted * found).sum(1) @ upload(by_position, logs.device)
            loss.backward()
        losses.append(loss.detach())
    return float(add_up(losses))


def _with_the_rest(probabilities: Tensor) -> Tensor:
    return torch.cat([probabilities, (1 - probabilities.sum(1, keepdim=True)).clamp_min(1e-6)], 1)
