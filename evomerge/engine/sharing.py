"""Cutting a round of work so that it fills eight devices.

What shares a batch changes the rounding, so the cut never depends on how many workers there are. Only the models that
are left over after the last full eight are cut. On a GPU, they are cut only between the passes that a whole model runs
in anyway, which costs one GPU nothing.
"""

import math
from collections.abc import Sequence
from itertools import zip_longest
from typing import TypeVar

import numpy as np

from evomerge.engine.memory import MemoryPlan
from evomerge.engine.packing import in_passes, shared_lengths
from evomerge.engine.requests import Answers, Batch, Generate, Likelihood
from evomerge.engine.scoring import sort_requests

T = TypeVar("T")
DEVICES = 8
LEAST_TOKENS, LEAST_SEQUENCES = 512, 24  # in a piece, on a CPU
_BUSY_ENOUGH = 0.85
_MOST_REPEATED = 0.05  # of the tokens: each piece computes its own copy of a shared prefix


class Shares:
    def __init__(
        self, models: int, likelihoods: Sequence[Likelihood], generations: Sequence[Generate], plan: MemoryPlan | None
    ) -> None:
        self._scored = sorted(range(len(likelihoods)), key=lambda index: likelihoods[index].tokens[:-1])
        self._written = sorted(range(len(generations)), key=lambda index: generations[index].prompt)
        self.batch = Batch([likelihoods[i] for i in self._scored], [generations[i] for i in self._written])
        # Without a live model, each piece would stream and merge every layer again.
        if plan is not None and plan.live and (pieces := pieces_wanted(models)) > 1:
            if plan.device.type == "cuda":
                scored, parts = _between_passes(self.batch.likelihoods, pieces, plan.pass_tokens), 1
            else:
                scored = _between_prefixes(self.batch.likelihoods, pieces, LEAST_TOKENS)
                parts = max(1, min(pieces, len(generations) // LEAST_SEQUENCES))
            written = [len(generations) * part // parts for part in range(1, parts)]
            # Where one kind has fewer pieces, the two lie at opposite ends.
            cuts = zip_longest(scored, [0] * (len(scored) - len(written)) + written, fillvalue=len(likelihoods))
            self.batch = self.batch._replace(cuts=list(cuts))
        self._whole = models - models % DEVICES if self.batch.cuts else models

    def split(self, models: list[T]) -> tuple[list[T], list[T]]:
        """Those that run whole, and those that run in the batch's pieces."""
        return models[: self._whole], models[self._whole :]

    def as_asked(self, answers: Answers) -> Answers:
        scored, written = np.argsort(self._scored), np.argsort(self._written)
        return answers._replace(
            log_likelihoods=answers.log_likelihoods[scored],
            greedy=answers.greedy[scored],
            completions=[answers.completions[index] for index in written],
        )


def pieces_wanted(models: int) -> int:
    """The fewest pieces for each left-over model that keep the devices busy."""
    return next(
        pieces
        for pieces in range(1, DEVICES + 1)
        if models * pieces >= _BUSY_ENOUGH * DEVICES * math.ceil(models * pieces / DEVICES)
    )


def _between_passes(requests: Sequence[Likelihood], pieces: int, pass_tokens: int) -> list[int]:
    """Where to cut sorted requests into parts of about equally many whole passes."""
    order = sort_requests(requests)
    starts = [order[part.start] for part in in_passes([requests[index].tokens[:-1] for index in order], pass_tokens)]
    count = min(pieces, len(starts))
    return [starts[len(starts) * part // count] for part in range(1, count)]


def _between_prefixes(requests: Sequence[Likelihood], pieces: int, least_tokens: int) -> list[int]:
    """Where to cut sorted requests into parts of about equal work, at the places where neighbours share least."""
    shared = np.array(shared_lengths([request.tokens[:-1] for request in requests]), int)
    new = np.array([len(request.tokens) - 1 for request in requests], int) - shared
    before, total = new.cumsum() - new, int(new.sum())
    for count in range(min(pieces, total // least_tokens), 1, -1):
        costs = (np.abs(before - total * part / count) + 4 * shared for part in range(1, count))
        cuts = sorted({int(cost.argmin()) for cost in costs} - {0})
        if shared[cuts].sum() <= _MOST_REPEATED * total:
            return cuts
    return []
