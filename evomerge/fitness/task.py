"""A task of the recipe: one lm-eval task or a whole group, with its documents."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from evomerge.errors import InputError
from evomerge.fitness.document import Document
from evomerge.fitness.references import Reference, given_reference
from evomerge.fitness.settings import TaskSettings
from evomerge.fitness.subject import UNMARKED, Subject


@dataclass(eq=False)
class Task:
    settings: TaskSettings
    documents: list[Document]  # all that a search may see, in an order shuffled by the seed
    holdout: list[Document]
    weight_by_size: bool  # how a group averages its tasks
    left_out: int = 0  # documents that are not searched on, because a copy of them is held out
    references: dict[Document, Reference | None] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.settings.name

    @property
    def metric(self) -> str:
        return self.documents[0].subject.metric

    @property
    def sign(self) -> int:
        return 1 if self.documents[0].subject.higher_is_better else -1

    @property
    def guides_search(self) -> bool:
        return self.settings.weight > 0 or self.settings.at_least is not None

    @property
    def has_images(self) -> bool:
        return any(document.subject.has_images for document in self.documents)

    @property
    def is_smooth(self) -> bool:
        """Whether the metric is itself a likelihood."""
        return self.documents[0].subject.output_type == "loglikelihood_rolling" or self.metric.endswith("perplexity")

    def reference(self, document: Document) -> Reference | None:
        if document not in self.references:
            self.references[document] = given_reference(document)
        return self.references[document]

    def score(self, documents: Sequence[Document], values: Sequence[Any]) -> float:
        """The metric over just these documents: one such as perplexity or BLEU is not a mean of their values."""
        by_subject: dict[Subject, list[Any]] = {}
        for document, value in zip(documents, values, strict=True):
            if value is None:
                return math.nan
            if value is not UNMARKED:
                by_subject.setdefault(document.subject, []).append(value)
        return self._average(by_subject)

    def scores_of_parts(
        self, documents: Sequence[Document], values: Sequence[Any], masks: Iterable[np.ndarray]
    ) -> Iterator[float]:
        """Yields the score of the documents that each mask selects. For many masks, this is quicker than `score`."""
        is_sound, boxed = all(value is not None for value in values), np.fromiter(values, object, len(values))
        places: dict[Subject, list[int]] = {}
        for index, (document, value) in enumerate(zip(documents, values, strict=True)):
            if is_sound and value is not UNMARKED:
                places.setdefault(document.subject, []).append(index)
        arrays = {subject: np.array(indices) for subject, indices in places.items()}
        for mask in masks:
            parts = {subject: boxed[indices[mask[indices]]].tolist() for subject, indices in arrays.items()}
            yield self._average({subject: part for subject, part in parts.items() if part})

    def _average(self, by_subject: dict[Subject, list[Any]]) -> float:
        if not by_subject:
            return math.nan
        shares = [len(values) if self.weight_by_size else 1 for values in by_subject.values()]
        scores = [_aggregate(subject, values) for subject, values in by_subject.items()]
        return sum(share / sum(shares) * score for share, score in zip(shares, scores, strict=True))


def _aggregate(subject: Subject, values: list[Any]) -> float:
    try:
        return float(subject.aggregate(values))
    except OverflowError:  # the perplexity of a model that is no use at all
        return math.inf
    except (TypeError, ValueError) as error:
        raise InputError(f"{subject.metric} of {subject.name} does not come to one number: {error}") from error
