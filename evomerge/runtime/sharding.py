"""Cutting a round of work so that it fills eight devices.

What shares a batch changes the rounding, so the cut never depends on how many workers there are. Only the models that
are left over after the last full eight are cut. On a GPU, they are cut only between the passes that a whole model runs
in anyway, which costs one GPU nothing.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from evomerge.engine.memory_plan import MemoryPlan
from evomerge.engine.native.scoring import sort_requests
from evomerge.engine.prefix_tree import balanced_cuts, in_passes
from evomerge.engine.requests import GenerateRequest, LoglikelihoodRequest, ModelOutput, Request, Tokens
from evomerge.merge.lazy import LazyModel
from evomerge.runtime.executor import Executor, WorkItem

DEVICES = 8
MIN_TOKENS, MIN_SEQUENCES = 512, 24  # in a shard, on a CPU
_BUSY_ENOUGH = 0.85


def execute_in_shards(
    executor: Executor, models: Sequence[LazyModel], wanted: Sequence[int], requests: Sequence[Request], may_shard: bool
) -> Iterator[tuple[int, ModelOutput]]:
    """Yields the outputs of the models at the `wanted` places, each with its place, as they come.

    The cut follows from all the models, so that a resumed search cuts its work as an undisturbed one does.
    """
    plan = ShardPlan(len(models), requests, executor.plan, may_shard)
    whole = [models[place] for place in wanted if place < plan.whole_models]
    cut = [models[place] for place in wanted if place >= plan.whole_models]
    uncut = [[request for shard in plan.shards for request in shard]]
    for index, output in executor.execute([WorkItem(whole, uncut), WorkItem(cut, plan.shards)]):
        yield wanted[index], output._replace(responses=[output.responses[place] for place in plan.places])


class ShardPlan:
    """Sorts requests so that shared prefixes lie together, and cuts them into shards.

    The first `whole_models` models run all shards as one. `places` has each request's place among those of the shards.
    """

    def __init__(self, models: int, requests: Sequence[Request], plan: MemoryPlan, may_shard: bool = True) -> None:
        # Without a live model, each shard would stream and merge every layer again.
        wanted, parts_by_kind = shards_wanted(models) if may_shard and plan.live else 1, []
        for kind, rule in _RULES.items():
            prefixes = {index: rule.prefix(request) for index, request in enumerate(requests) if type(request) is kind}
            order = sorted(prefixes, key=prefixes.__getitem__)
            cuts = rule.cuts([requests[index] for index in order], wanted, plan) if wanted > 1 else []
            parts_by_kind.append([order[start:stop] for start, stop in pairwise([0, *cuts, len(order)])])
        indices: list[list[int]] = [[] for _ in range(max(map(len, parts_by_kind)))]
        for number, parts in enumerate(parts_by_kind):
            # Where kinds have fewer parts than there are shards, they lie at opposite ends.
            for shard, part in zip(indices[-len(parts) :] if number % 2 else indices, parts, strict=False):
                shard += part
        self.shards = [[requests[index] for index in shard] for shard in indices]
        self.places: list[int] = np.argsort([index for shard in indices for index in shard]).tolist()
        self.whole_models = models - models % DEVICES if len(self.shards) > 1 else models


def shards_wanted(models: int) -> int:
    """Returns the fewest shards for each left-over model that keep the devices busy."""
    return next(
        shards
        for shards in range(1, DEVICES + 1)
        if models * shards >= _BUSY_ENOUGH * DEVICES * math.ceil(models * shards / DEVICES)
    )


def _loglikelihood_cuts(requests: Sequence[LoglikelihoodRequest], shards: int, plan: MemoryPlan) -> list[int]:
    if plan.device.type == "cuda":
        return _between_passes(requests, shards, plan.pass_tokens)
    return balanced_cuts([request.tokens[:-1] for request in requests], shards, MIN_TOKENS)


def _generation_cuts(requests: Sequence[GenerateRequest], shards: int, plan: MemoryPlan) -> list[int]:
    count = 1 if plan.device.type == "cuda" else max(1, min(shards, len(requests) // MIN_SEQUENCES))
    return [len(requests) * part // count for part in range(1, count)]


class _Rule(NamedTuple):
    """Says how one kind of request is sorted, and where a sorted list of them is cut into at most so many shards."""

    prefix: Callable[[Any], Tokens]
    cuts: Callable[[Any, int, MemoryPlan], list[int]]


_RULES = {
    LoglikelihoodRequest: _Rule(lambda request: request.tokens[:-1], _loglikelihood_cuts),
    GenerateRequest: _Rule(lambda request: request.prompt, _generation_cuts),
}


def _between_passes(requests: Sequence[LoglikelihoodRequest], shards: int, pass_tokens: int) -> list[int]:
    """Returns where to cut sorted requests into shards of about equally many whole passes."""
    order = sort_requests(requests)
    starts = [order[part.start] for part in in_passes([requests[index].tokens[:-1] for index in order], pass_tokens)]
    count = min(shards, len(starts))
    return [starts[len(starts) * part // count] for part in range(1, count)]
