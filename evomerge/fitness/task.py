"""A task of the recipe: one lm-eval task or a whole group, with its documents."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from evomerge.errors import InputError
from evomerge.fitness.document import Document
from evomerge.fitness.lm_eval_task import NOT_APPLICABLE, LmEvalTask
from evomerge.fitness.references import Reference, given_reference
from evomerge.fitness.settings import TaskSettings


@dataclass(eq=False)
class Task:
    settings: TaskSettings
    documents: list[Document]  # all that a search may see, in an order shuffled by the seed
    holdout: list[Document]
    weight_by_size: bool  # how a group averages its tasks
    left_out: int = 0  # documents that are not searched on, because a copy of them is held out
    _references: dict[Document, Reference | None] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.settings.name

    @property
    def metric(self) -> str:
        return self.documents[0].lm_task.metric

    @property
    def sign(self) -> int:
        return 1 if self.documents[0].lm_task.higher_is_better else -1

    @property
    def guides_search(self) -> bool:
        return self.settings.weight > 0 or self.settings.at_least is not None

    @property
    def has_images(self) -> bool:
        return any(document.lm_task.has_images for document in self.documents)

    @property
    def is_smooth(self) -> bool:
        """Whether the metric is itself a likelihood."""
        return self.documents[0].lm_task.output_type == "loglikelihood_rolling" or self.metric.endswith("perplexity")

    def reference(self, document: Document) -> Reference | None:
        if document not in self._references:
            self._references[document] = given_reference(document)
        return self._references[document]

    def score(self, documents: Sequence[Document], values: Sequence[Any]) -> float:
        """The metric over just these documents: one such as perplexity or BLEU is not a mean of their values."""
        by_lm_task: dict[LmEvalTask, list[Any]] = {}
        for document, value in zip(documents, values, strict=True):
            if value is None:
                return math.nan
            if value is not NOT_APPLICABLE:
                by_lm_task.setdefault(document.lm_task, []).append(value)
        return self._average(by_lm_task)

    def scores_of_parts(
        self, documents: Sequence[Document], values: Sequence[Any], masks: Iterable[np.ndarray]
    ) -> Iterator[float]:
        """Yields the score of the documents that each mask selects. For many masks, this is quicker than `score`."""
        is_sound, boxed = all(value is not None for value in values), np.fromiter(values, object, len(values))
        places: dict[LmEvalTask, list[int]] = {}
        for index, (document, value) in enumerate(zip(documents, values, strict=True)):
            if is_sound and value is not NOT_APPLICABLE:
                places.setdefault(document.lm_task, []).append(index)
        arrays = {lm_task: np.array(indices) for lm_task, indices in places.items()}
        for mask in masks:
            parts = {lm_task: boxed[indices[mask[indices]]].tolist() for lm_task, indices in arrays.items()}
            yield self._average({lm_task: part for lm_task, part in parts.items() if part})

    def _average(self, by_lm_task: dict[LmEvalTask, list[Any]]) -> float:
        if not by_lm_task:
            return math.nan
        shares = [len(values) if self.weight_by_size else 1 for values in by_lm_task.values()]
        scores = [_aggregate(lm_task, values) for lm_task, values in by_lm_task.items()]
        return sum(share / sum(shares) * score for share, score in zip(shares, scores, strict=True))


def _aggregate(lm_task: LmEvalTask, values: list[Any]) -> float:
    try:
        return float(lm_task.aggregate(values))
    except OverflowError:  # the perplexity of a model that is no use at all
        return math.inf
    except (TypeError, ValueError) as error:
        raise InputError(f"{lm_task.metric} of {lm_task.name} does not come to one number: {error}") from error
