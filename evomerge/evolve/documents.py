"""Which documents a stage uses for what."""

from collections.abc import Sequence

import numpy as np

from evomerge.errors import InputError
from evomerge.evolve.settings import Stage
from evomerge.fitness.marks import Sample
from evomerge.fitness.splitting import whole_families
from evomerge.fitness.task import Task

_SELECTION_SHARE, _MOST_SELECTION, _LEAST_TO_DIVIDE = 0.2, 500, 10
# A round of fewer documents a task would leave the device half idle.
ROUND = {"cpu": 8, "cuda": 64}
FIRST_SAMPLE = {"cpu": 24, "cuda": 64}


def divide(stage: Stage, tasks: Sequence[Task]) -> tuple[list[Sample], list[Sample]]:
    """The search documents and the selection documents. All stages draw the latter from the same end."""
    search, selection = [], []
    for task in tasks:
        documents, count = tuple(task.documents), stage.selection
        if count is None:
            divisible = stage.documents != "all" and len(documents) >= _LEAST_TO_DIVIDE
            count = divisible * min(_MOST_SELECTION, round(_SELECTION_SHARE * len(documents)))
        count = whole_families(documents, count) if count < len(documents) else count
        if count == len(documents) and stage.selection is None:  # they are all of one family
            count = 0
        if count >= len(documents):
            raise InputError(
                f"stage '{stage.name}': a selection of {count} leaves none of {task.name}'s {len(documents)} documents"
            )
        selection.append(Sample(task, documents[:count] or documents))
        if task.guides_search:
            search.append(Sample(task, documents[count:]))
    return search, selection


class Deck:
    """Deals each task's documents in a fresh order, and all of them before any comes again."""

    def __init__(self, pools: Sequence[Sample], rng: np.random.Generator) -> None:
        self.pools, self._rng = pools, rng
        self._left: list[list[int]] = [[] for _ in pools]

    def deal(self, count: int) -> list[Sample]:
        samples = []
        for pool, left in zip(self.pools, self._left, strict=True):
            if count >= len(pool.documents):
                samples.append(pool)
                continue
            if len(left) < count:
                waiting = set(left)
                left += [index for index in self._rng.permutation(len(pool.documents)).tolist() if index not in waiting]
            samples.append(pool._replace(documents=tuple(pool.documents[index] for index in left[:count])))
            del left[:count]
        return samples


def in_rounds(samples: Sequence[Sample], least: int) -> list[list[Sample]]:
    """Up to three rounds of at least `least` documents a task."""
    count = max(1, min(3, max(len(sample.documents) for sample in samples) // least))
    return [[sample.take(slice(start, None, count)) for sample in samples] for start in range(count)]
