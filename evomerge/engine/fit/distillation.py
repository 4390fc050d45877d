"""Takes Adam steps on the input-side factors of a fit, to lower the KL divergence from each task's teacher."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain, count, groupby, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from evomerge.checkpoint.tensors import TensorKey
from evomerge.engine.fit.runner import Batch, LayerFactors, LayerRunner, is_transposed, named_factors
from evomerge.engine.prefix_tree import balanced_cuts
from evomerge.engine.requests import DistillationRequest, FitResult, LoglikelihoodRequest
from evomerge.engine.weight_cache import WeightCache
from evomerge.merge.devices import deterministic, upload
from evomerge.merge.factors import Factors
from evomerge.merge.lazy import LazyLayer, LazyModel, MergedTensor
from evomerge.merge.method import add_up

_MAX_LEARNING_RATE = 0.04  # relative to the teachers' differences from the blend
_TOP_TOKENS = 64  # of a teacher's distribution; the rest is kept as one sum
_MIN_PIECE_TOKENS = 128
_LONG_ANSWER = 6  # beyond this many tokens, an answer counts by its mean
_DOCUMENTS_PER_TASK, _TOKENS_PER_TASK, _MAX_ANSWER, _MAX_BATCH_TOKENS = 8, 512, 128, 1024


class _Example(NamedTuple):
    request: LoglikelihoodRequest
    tokens: Tensor  # the teacher's likeliest, at each position of the answer
    probabilities: Tensor


Inners = dict[str, Tensor]  # the input-side factors that are trained, by the key of their matrix
# Calls a method of `Distiller` with each tuple of arguments, on whichever workers there are, and keeps their order.
CallEach = Callable[[str, Sequence[tuple[Any, ...]]], Iterable[Any]]


def distill(
    call_each: CallEach, model: LazyModel, teachers: Sequence[LazyModel], request: DistillationRequest, device: str
) -> FitResult:
    """Returns the model's corrections after the gradient steps.

    On a CPU the documents are cut into pieces that workers can share. The cut does not depend on their number.
    """
    rng, total_weight = np.random.default_rng(request.seed), sum(task.weight for task in request.tasks)
    schedules = [_schedule([*map(_shortened, task.requests)], request.steps, rng) for task in request.tasks]
    lessons = [
        (teacher, piece)
        for teacher, schedule in zip(teachers, schedules, strict=True)
        for piece in _pieces([*dict.fromkeys(chain.from_iterable(schedule))], lambda each: each, device, most=2)
    ]
    known: dict[LazyModel, dict[LoglikelihoodRequest, _Example]] = {teacher: {} for teacher in teachers}
    for (teacher, _), examples in zip(lessons, call_each("examples", lessons), strict=True):
        known[teacher] |= {example.request: example for example in examples}
    by_task = [known[teacher] for teacher in teachers]
    (inners,) = call_each("inner_factors", [(model,)])
    by_shape = groupby(sorted(inners.values(), key=lambda inner: inner.shape), lambda inner: inner.shape)
    groups = [{"params": list(each)} for _, each in by_shape]
    adam, divergences = torch.optim.Adam(groups, betas=(0.8, 0.95), eps=1e-12), []
    for step, drawn in enumerate(zip(*schedules, strict=True)):
        weighted = [
            (own[each], task.weight / total_weight / len(requests) / max(1, each.scored / _LONG_ANSWER))
            for task, own, requests in zip(request.tasks, by_task, drawn, strict=True)
            for each in requests
        ]
        pieces = _pieces(weighted, lambda pair: pair[0].request, device)
        divergences.append(0.0)
        for divergence, grads in call_each("gradient", [(model, inners, piece) for piece in pieces]):
            divergences[-1] += divergence
            for key, grad in grads.items():
                inners[key].grad = grad if inners[key].grad is None else inners[key].grad.add_(grad)
        if math.isfinite(divergences[-1]):
            for group in adam.param_groups:
                group["lr"] = _learning_rate(*group["params"][0].shape) * (1 - step / request.steps)
            adam.step()
        adam.zero_grad()
    (factors,) = call_each("factors", [(model, inners)])
    return FitResult(factors, divergences)


class Distiller:
    """Does the parts of a distillation that need the weights. It keeps the student's runner from call to call."""

    def __init__(self, runner_of: Callable[[LazyModel], LayerRunner], weight_cache: WeightCache) -> None:
        self._runner_of, self._weight_cache = runner_of, weight_cache
        self._student: tuple[LazyModel, LayerRunner, list[LayerFactors]] | None = None

    def examples(self, teacher: LazyModel, requests: Sequence[LoglikelihoodRequest]) -> list[_Example]:
        """Returns the teacher's likeliest tokens along each request's answer."""
        self._student = None  # before the teacher needs its memory
        runner, examples = self._runner_of(teacher), []
        for batch in runner.batches([request.tokens[:-1] for request in requests], self._batch_tokens):
            probabilities = runner.logits(batch, _answer_rows(batch, requests)).softmax(-1, dtype=torch.float32)
            top = probabilities.topk(min(_TOP_TOKENS, probabilities.shape[1] - 1))
            lengths = [requests[index].scored for index in batch.rows]
            # Copies, because pickling a view would send all that it is a view of.
            parts = zip(batch.rows, top.indices.split(lengths), top.values.split(lengths), strict=True)
            examples += [_Example(requests[index], tokens.clone(), each.clone()) for index, tokens, each in parts]
        return examples

    def inner_factors(self, model: LazyModel) -> Inners:
        """Returns the input-side factors of the model's own corrections."""
        layers = enumerate(self._loaded(model)[1])
        return {str(TensorKey(depth, role)): pair[1].clone() for depth, layer in layers for role, pair in layer.items()}

    def gradient(
        self, model: LazyModel, inners: Inners, weighted: Sequence[tuple[_Example, float]]
    ) -> tuple[float, Inners]:
        """Returns the examples' weighted divergence, and its gradient in these factors."""
        leaves = {key: inner.detach().requires_grad_() for key, inner in inners.items()}
        divergence = _backpropagate(*self._with(model, leaves), weighted, self._batch_tokens)
        return divergence, {key: leaf.grad for key, leaf in leaves.items() if leaf.grad is not None}

    def factors(self, model: LazyModel, inners: Inners) -> Factors:
        """Returns the model's corrections with these input-side factors."""
        (runner, corrections), tensors = self._with(model, inners), dict[str, Tensor]()
        for depth, layer in enumerate(corrections):
            for role, pair in layer.items():
                tensors |= named_factors(str(TensorKey(depth, role)), runner.linear_modules(depth)[role], *pair)
        return Factors(tensors)

    @property
    def _batch_tokens(self) -> int:
        return min(self._weight_cache.plan.chunk_tokens, _MAX_BATCH_TOKENS)

    def _with(self, model: LazyModel, inners: Inners) -> tuple[LayerRunner, list[LayerFactors]]:
        runner, corrections = self._loaded(model)
        return runner, [
            {role: (outer, inners[str(TensorKey(depth, role))]) for role, (outer, _) in layer.items()}
            for depth, layer in enumerate(corrections)
        ]

    def _loaded(self, model: LazyModel) -> tuple[LayerRunner, list[LayerFactors]]:
        if self._student is None or self._student[0] != model:
            self._student, cache = None, self._weight_cache
            runner = self._runner_of(model.without_corrections(cache.is_computed))
            layers = enumerate(model.layers)
            self._student = model, runner, [_trainable(layer, runner.linear_modules(n), cache) for n, layer in layers]
        return self._student[1:]


def _pieces[T](
    items: Sequence[T], request_of: Callable[[T], LoglikelihoodRequest], device: str, most: int | None = None
) -> list[Sequence[T]]:
    """Returns the items in pieces. A GPU gets one, as sending its factors would take longer than a step."""
    ordered = sorted(items, key=lambda item: request_of(item).tokens[:-1])
    sequences = [request_of(item).tokens[:-1] for item in ordered]
    count = most or 2 * max(1, sum(map(len, sequences)) // _MAX_BATCH_TOKENS)
    cuts = balanced_cuts(sequences, count, _MIN_PIECE_TOKENS) if device == "cpu" else []
    return [ordered[start:stop] for start, stop in pairwise([0, *cuts, len(ordered)])]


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
    endless, schedule = (requests[index] for _ in count() for index in rng.permutation(len(requests)).tolist()), []
    for _ in range(steps):
        drawn: list[LoglikelihoodRequest] = []
        while len(drawn) < _DOCUMENTS_PER_TASK and sum(each.length for each in drawn) < _TOKENS_PER_TASK:
            drawn.append(next(endless))
        schedule.append(drawn)
    return schedule


def _answer_rows(batch: Batch, requests: Sequence[LoglikelihoodRequest]) -> np.ndarray:
    return np.concatenate([rows[-requests[index].scored :] for index, rows in batch.rows.items()])


def _trainable(layer: LazyLayer, modules: Mapping[str, torch.nn.Module], weight_cache: WeightCache) -> LayerFactors:
    factors = {}
    for role, lazy in layer.lazy_tensors:
        if isinstance(lazy, MergedTensor) and lazy.correction and weight_cache.is_computed(lazy):
            left, right = lazy.correction.load(weight_cache.operand)
            outer, inner = (right.T, left.T) if is_transposed(modules[role]) else (left, right)
            factors[role] = outer.to(weight_cache.plan.dtype), inner.contiguous()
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
