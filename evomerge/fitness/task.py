"""Defines a recipe's task: one lm-eval task or a whole group, with its documents."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from evomerge.engine.requests import LoglikelihoodRequest
from evomerge.errors import InputError
from evomerge.fitness.document import Document
from evomerge.fitness.lm_eval_task import NOT_APPLICABLE, LmEvalTask
from evomerge.fitness.references import Reference, answer_request, target_reference
from evomerge.fitness.settings import TaskSettings
from evomerge.fitness.tokenization import RequestTokenizer


@dataclass(eq=False)
class Task:
    """Holds one recipe task's search and holdout documents, and aggregates per-document values into its score."""

    settings: TaskSettings
    documents: list[Document]  # the search split, shuffled by the seed
    holdout: list[Document]
    weight_by_size: bool  # whether a group's mean weights its subtasks by their number of documents
    left_out: int = 0  # number of documents dropped from the search split because a duplicate is held out
    _references: dict[Document, Reference | None] = field(default_factory=dict)
    _teachers_requests: dict[tuple[Document, RequestTokenizer | None], LoglikelihoodRequest] = field(
        default_factory=dict
    )

    @property
    def name(self) -> str:
        """Returns the task's name in the recipe."""
        return self.settings.name

    @property
    def metric(self) -> str:
        """Returns the name of the metric that scores the task."""
        return self.documents[0].lm_task.metric

    @property
    def sign(self) -> int:
        """Returns 1 if a higher score is better, and -1 if a lower one is."""
        return 1 if self.documents[0].lm_task.higher_is_better else -1

    @property
    def guides_search(self) -> bool:
        """Returns whether the task affects the search, through a weight or a floor (`at_least`)."""
        return self.settings.weight > 0 or self.settings.at_least is not None

    @property
    def has_images(self) -> bool:
        """Returns whether any of the task's documents comes from a multimodal lm-eval task."""
        return any(document.lm_task.has_images for document in self.documents)

    @property
    def is_likelihood_metric(self) -> bool:
        """Returns whether the metric is itself a likelihood, such as a perplexity."""
        return self.documents[0].lm_task.output_type == "loglikelihood_rolling" or self.metric.endswith("perplexity")

    def reference(self, document: Document) -> Reference | None:
        """Returns the document's reference answer from the task's own labels, if it has one, and caches it."""
        if document not in self._references:
            self._references[document] = target_reference(document)
        return self._references[document]

    def teachers_request(self, document: Document, tokenizer: RequestTokenizer | None = None) -> LoglikelihoodRequest:
        """Returns the request that scores the teacher's answer to a document, which it must have been asked."""
        if (document, tokenizer) not in self._teachers_requests:
            assert document.teachers_answer is not None
            self._teachers_requests[document, tokenizer] = answer_request(document, document.teachers_answer, tokenizer)
        return self._teachers_requests[document, tokenizer]

    def score(self, documents: Sequence[Document], values: Sequence[Any]) -> float:
        """Returns the metric aggregated over just these documents, or NaN if any value is None.

        It uses lm-eval's aggregation, because a metric such as perplexity or BLEU is not a mean of per-document values.
        """
        by_lm_task: dict[LmEvalTask, list[Any]] = {}
        for document, value in zip(documents, values, strict=True):
            if value is None:
                return math.nan
            if value is not NOT_APPLICABLE:
                by_lm_task.setdefault(document.lm_task, []).append(value)
        return self._average(by_lm_task)

    def scores_of_subsets(
        self, documents: Sequence[Document], values: Sequence[Any], masks: Iterable[np.ndarray]
    ) -> Iterator[float]:
        """Yields the score of the documents that each mask selects. For many masks, this is faster than `score`."""
        is_valid, boxed = all(value is not None for value in values), np.fromiter(values, object, len(values))
        positions: dict[LmEvalTask, list[int]] = {}
        for index, (document, value) in enumerate(zip(documents, values, strict=True)):
            if is_valid and value is not NOT_APPLICABLE:
                positions.setdefault(document.lm_task, []).append(index)
        arrays = {lm_task: np.array(indices) for lm_task, indices in positions.items()}
        for mask in masks:
            parts = {lm_task: boxed[indices[mask[indices]]].tolist() for lm_task, indices in arrays.items()}
            yield self._average({lm_task: part for lm_task, part in parts.items() if part})

    def _average(self, by_lm_task: dict[LmEvalTask, list[Any]]) -> float:
        if not by_lm_task:
            return math.nan
        weights = [len(values) if self.weight_by_size else 1 for values in by_lm_task.values()]
        scores = [_aggregate(lm_task, values) for lm_task, values in by_lm_task.items()]
        return sum(weight / sum(weights) * score for weight, score in zip(weights, scores, strict=True))


def _aggregate(lm_task: LmEvalTask, values: list[Any]) -> float:
    try:
        return float(lm_task.aggregate(values))
    except OverflowError:  # the perplexity of a broken model can overflow
        return math.inf
    except (TypeError, ValueError) as error:
        raise InputError(f"{lm_task.metric} of {lm_task.name} does not come to one number: {error}") from error
