"""Which documents a stage uses for what."""

from collections.abc import Sequence

import numpy as np

from evomerge.errors import InputError
from evomerge.fitness.results import DocumentBatch
from evomerge.fitness.splitting import whole_families
from evomerge.fitness.task import Task
from evomerge.optimize.optimizers import OPTIMIZERS
from evomerge.optimize.stage import Stage

_SELECTION_SHARE, _MAX_SELECTION, _MIN_TO_DIVIDE = 0.2, 500, 10
# A round of fewer documents a task would leave the device half idle.
_MIN_ROUND = {"cpu": 8, "cuda": 64}
FIRST_SAMPLE = {"cpu": 24, "cuda": 64}
_GROWTH, _MAX_GROWTH = 1.2, 3


def split_documents(stage: Stage, tasks: Sequence[Task]) -> tuple[list[DocumentBatch], list[DocumentBatch]]:
    """Returns the search documents and the selection documents. All stages draw the latter from the same end."""
    search, selection = [], []
    for task in tasks:
        documents, count = tuple(task.documents), stage.selection
        if count is None:
            divisible = stage.documents != "all" and len(documents) >= _MIN_TO_DIVIDE
            count = divisible * min(_MAX_SELECTION, round(_SELECTION_SHARE * len(documents)))
        count = whole_families(documents, count) if count < len(documents) else count
        if count == len(documents) and stage.selection is None:  # they are all of one family
            count = 0
        if count >= len(documents):
            raise InputError(
                f"stage '{stage.name}': a selection of {count} leaves none of {task.name}'s {len(documents)} documents"
            )
        selection.append(DocumentBatch(task, documents[:count] or documents))
        if task.guides_search:
            search.append(DocumentBatch(task, documents[count:]))
    return search, selection


class EpochSampler:
    """Draws each task's documents in a random order, and all of them before any comes again."""

    def __init__(self, pools: Sequence[DocumentBatch], rng: np.random.Generator) -> None:
        self.pools, self._rng = pools, rng
        self._left: list[list[int]] = [[] for _ in pools]

    def next_batches(self, count: int) -> list[DocumentBatch]:
        """Returns the next `count` documents of each task."""
        batches = []
        for pool, left in zip(self.pools, self._left, strict=True):
            if count >= len(pool.documents):
                batches.append(pool)
                continue
            if len(left) < count:
                waiting = set(left)
                left += [index for index in self._rng.permutation(len(pool.documents)).tolist() if index not in waiting]
            batches.append(pool._replace(documents=tuple(pool.documents[index] for index in left[:count])))
            del left[:count]
        return batches


class SampleSchedule:
    """Chooses the documents that each generation is scored on: the same every time, or fresh and growing in number."""

    def __init__(self, stage: Stage, pools: Sequence[DocumentBatch], device: str, rng: np.random.Generator) -> None:
        self._sampler, self._device = EpochSampler(pools, rng), device
        self._size = float(first_sample_size(stage, device))
        compares_generations = OPTIMIZERS[stage.optimizer].keeps_a_front
        self.is_adaptive = stage.documents is None and not compares_generations
        self.is_fixed = compares_generations or all(len(pool.documents) <= self._size for pool in pools)
        # The batches on which points of different generations are compared.
        self.validation = self._sampler.next_batches(int(self._size * (1 if self.is_fixed else _MAX_GROWTH + 1)))

    def next_rounds(self, candidates: int) -> list[list[DocumentBatch]]:
        """Returns a generation's documents in up to three rounds, between which hopeless candidates may be dropped."""
        batches = self.validation if self.is_fixed else self._sampler.next_batches(int(self._size))
        most = 3 if self.is_adaptive and candidates > 2 else 1
        count = max(1, min(most, max(len(batch.documents) for batch in batches) // _MIN_ROUND[self._device]))
        return [[batch.take(slice(start, None, count)) for batch in batches] for start in range(count)]

    def grow(self) -> None:
        """Makes later samples larger, up to a limit."""
        self._size = min(self._size * _GROWTH, FIRST_SAMPLE[self._device] * _MAX_GROWTH)


def first_sample_size(stage: Stage, device: str) -> int:
    """Returns the documents per task in the first generation."""
    if stage.documents is None:
        return FIRST_SAMPLE[device] * (_MAX_GROWTH if OPTIMIZERS[stage.optimizer].keeps_a_front else 1)
    return 2**40 if isinstance(stage.documents, str) else stage.documents
