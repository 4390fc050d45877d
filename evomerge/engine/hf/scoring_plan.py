"""Lays log-likelihood requests out as forward passes of a whole transformers model.

A prefix tree needs our own attention. Any other model shares a prefix as beam search does: the prefix runs once, and
its row of transformers' cache is copied for each continuation.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from evomerge.engine.hf.batching import batches
from evomerge.engine.prefix_tree import common_prefix_length
from evomerge.engine.requests import LoglikelihoodRequest, Tokens

_MAX_CACHE_ROWS = 256  # a recurrent layer keeps megabytes for each
_CACHE_FACTOR = 16  # the cache may hold this many times the tokens of a pass
_FEW_SHOT_TOKENS = 64  # contexts that agree in so many tokens are batched together


class ForwardPass(NamedTuple):
    """Holds the sequences of one forward pass, and for each scored token where its logits are and whose it is."""

    sequences: list[Tokens]
    start: int  # the number of tokens that are already in the cache
    cache_rows: list[int]  # the row of the cache that each sequence continues
    places: np.ndarray  # row × longest length + position
    targets: np.ndarray
    owners: np.ndarray  # the index of the request


class _Group(NamedTuple):
    context: Tokens
    inputs: list[Tokens]  # all begin with the context


def plan_passes(
    requests: Sequence[LoglikelihoodRequest], batch_tokens: int, threshold: float, shares_prefixes: bool
) -> list[list[ForwardPass]]:
    """Returns batches that score every request, each as passes that continue one cache.

    An input that is longer than `threshold` runs alone.
    """
    inputs = {index: request.tokens[:-1] for index, request in enumerate(requests) if request.scored}
    readers: dict[Tokens, list[int]] = {}  # a request whose input begins another's is read from that one's row
    longer: Tokens = ()
    for index in sorted(inputs, key=inputs.__getitem__, reverse=True):
        if len(longer) > threshold or longer[: len(inputs[index])] != inputs[index]:
            longer = inputs[index]
        readers.setdefault(longer, []).append(index)

    by_context: dict[Tokens, list[Tokens]] = {}
    for tokens, (first, *_) in readers.items():
        if shares_prefixes and len(tokens) <= threshold:
            by_context.setdefault(requests[first].tokens[: -requests[first].scored], []).append(tokens)
    planned = list(_batches_with_shared_prefixes([_Group(*each) for each in by_context.items()], batch_tokens))
    shared = {tokens for batch, _ in planned for tokens in batch}
    rest = [tokens for tokens in readers if tokens not in shared]
    for batch in batches(dict(enumerate(map(len, rest))), batch_tokens, threshold):
        planned.append(([rest[index] for index in batch], []))
    return [list(_passes(batch, cuts, readers, requests)) for batch, cuts in planned]


def _batches_with_shared_prefixes(groups: list[_Group], batch_tokens: int) -> Iterator[tuple[list[Tokens], list[int]]]:
    """Yields the batches in which sharing pays: their inputs, and the positions at which these branch."""
    overhead = batch_tokens // 8  # what one more pass costs, in tokens
    by_opening: dict[Tokens, list[_Group]] = {}
    for group in groups:
        by_opening.setdefault(group.context[:_FEW_SHOT_TOKENS], []).append(group)
    pools = [pool for pool in by_opening.values() if len(pool) > 1]
    pools.append([pool[0] for pool in by_opening.values() if len(pool) == 1 and len(pool[0].inputs) > 1])
    for pool in filter(None, pools):
        common = common_prefix_length(min(pool).context, max(pool).context)
        for batch in _similar_contexts(pool, common, batch_tokens, overhead):
            inputs, context = [tokens for group in batch for tokens in group.inputs], len(batch[-1].context)
            cuts = [common] if (len(batch) - 1) * common > overhead else []
            if (len(inputs) - len(batch)) * (context - sum(cuts)) > overhead:
                cuts.append(context)
            if cuts:
                yield inputs, cuts


def _similar_contexts(pool: list[_Group], common: int, batch_tokens: int, overhead: int) -> Iterator[list[_Group]]:
    """Yields batches of groups, the longest context first. All of a batch branch where its shortest context ends.

    Padding inside a sequence would change a recurrent layer's state, and so the rest of a context is repeated.
    """
    most_rows = max(2, min(_MAX_CACHE_ROWS, batch_tokens // 2))

    def fits(groups: list[_Group]) -> bool:
        cut, rows = len(groups[-1].context), sum(len(group.inputs) for group in groups)
        longest = max(len(tokens) for group in groups for tokens in group.inputs)
        repeated = sum((len(group.context) - cut) * (len(group.inputs) - 1) for group in groups)
        tokens = max(len(groups) * (cut - common), rows * (longest - cut), rows * longest // _CACHE_FACTOR)
        return rows <= most_rows and repeated <= overhead and tokens <= batch_tokens

    batch: list[_Group] = []
    for context, inputs in sorted(pool, key=lambda group: -len(group.context)):
        longest = max(map(len, inputs))
        size = max(1, min(most_rows, batch_tokens // max(1, longest - len(context), longest // _CACHE_FACTOR)))
        for group in (_Group(context, inputs[start : start + size]) for start in range(0, len(inputs), size)):
            if batch and not fits([*batch, group]):
                yield batch
                batch = []
            batch.append(group)
    yield batch


def _passes(
    inputs: list[Tokens], cuts: list[int], readers: dict[Tokens, list[int]], requests: Sequence[LoglikelihoodRequest]
) -> Iterator[ForwardPass]:
    earlier: dict[Tokens, int] = {(): 0}
    for start, stop in pairwise(dict.fromkeys([0, *cuts, max(map(len, inputs))])):
        going = [tokens for tokens in inputs if len(tokens) > start]
        rows = {prefix: row for row, prefix in enumerate(dict.fromkeys(tokens[:stop] for tokens in going))}
        scored = [
            (rows[tokens[:stop]] * (stop - start) + position - start, request.tokens[position + 1], reader)
            for tokens in going
            for reader in readers[tokens]
            for request in [requests[reader]]
            for position in range(max(start, request.length - request.scored), min(stop, request.length))
        ]
        continued = [earlier[prefix[:start]] for prefix in rows]
        yield ForwardPass(
            [prefix[start:] for prefix in rows], start, continued, *np.array(scored, int).reshape(-1, 3).T.copy()
        )
        earlier = rows
