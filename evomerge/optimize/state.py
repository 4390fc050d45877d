"""The state of a stage, which each phase takes and returns, and the outcome that it ends in."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from evomerge.engine.requests import FitTask, LoglikelihoodRequest
from evomerge.fitness.document import Document
from evomerge.fitness.objective import Objective
from evomerge.fitness.results import DocumentBatch, Evaluation
from evomerge.fitness.task import Task
from evomerge.merge.graph import MergeGraph
from evomerge.merge.lazy import LazyModel
from evomerge.merge.saved import SavedStage
from evomerge.optimize.spaces.base import Space
from evomerge.runtime.clock import TimeBudget


@dataclass(frozen=True)
class Finalist:
    """Holds a model that may win a stage, with its scores on the selection documents."""

    origin: str  # where it comes from, in words
    merge: SavedStage
    evaluation: Evaluation
    layers: int
    parameters: int
    is_as_published: bool = False  # a source with its own config and tokenizer, and not the result's
    tokens_per_second: float | None = None  # of prompts; measured for the points of a front over depth


@dataclass(frozen=True)
class StageOutcome:
    """Holds what a stage chose, and what it chose from."""

    winner: Finalist
    finalists: list[Finalist]
    front: list[Finalist]  # only under NSGA-II
    candidates: int
    objective: Objective
    sources: Mapping[str, Evaluation]  # as published, on the selection documents


class TaughtTask(NamedTuple):
    """Holds a task's teacher, and for each search document its prompt with that teacher's answer."""

    task: Task
    teacher: str
    model: LazyModel
    requests: dict[Document, LoglikelihoodRequest]
    synthetic: tuple[LoglikelihoodRequest, ...] = ()  # further prompts that a model wrote, likewise answered

    def for_a_fit(self, without: Collection[Document] = ()) -> FitTask:
        """Returns the task as the engine takes it. A task that has only a floor counts as much as a usual one."""
        requests = tuple(request for document, request in self.requests.items() if document not in without)
        return FitTask((*(requests or self.requests.values()), *self.synthetic), self.task.settings.weight or 1.0)


@dataclass(frozen=True)
class StageState:
    """Holds all that is known of a stage so far. A phase returns a copy with its own findings filled in."""

    graph: MergeGraph  # the sources, and the winners of earlier stages
    search_documents: Sequence[DocumentBatch]  # each task's search documents
    selection_documents: Sequence[DocumentBatch]
    baselines: Mapping[str, Evaluation]  # the sources as published, on the selection documents
    inputs: Mapping[str, Evaluation]  # the stage's inputs that give no NaN, likewise
    best_input: str
    objective: Objective
    rng: np.random.Generator
    budget: TimeBudget
    supports_gradients: bool
    space: Space
    start: np.ndarray  # the genes that the search starts from
    other_starts: Sequence[np.ndarray] = ()  # further points that a Pareto front begins with
    labelled: Sequence[DocumentBatch] = ()  # the search documents that have reference answers
    taught: Sequence[TaughtTask] = ()  # the tasks, if a fit is to come or has been kept
    needs_warm_start: bool = True  # false while a fit takes its place
    has_tried_warm_start: bool = False
    is_start_outdated: bool = False  # an entrant has taken its place in the final
    entrants: tuple[tuple[str, SavedStage], ...] = ()  # finalists that the space cannot express
    warm_genes: np.ndarray | None = None  # the genes after a warm start that helped
    finds: tuple[tuple[str, np.ndarray], ...] = ()  # genes worth a place in the final, the most promising first
    num_candidates: int = 0  # that evolution scored
    outcome: StageOutcome | None = None

    def model(self, genes: np.ndarray) -> LazyModel:
        """Returns the model that these genes describe."""
        return self.graph.resolve(self.space.decode(genes))

    def ranking_pools(self, rank_by: str | None) -> list[DocumentBatch]:
        """Returns the documents that rank candidates: by likelihood where a task allows it, or by the metric."""
        # A floor is a number on the metric's scale, and a perplexity is smooth already.
        by_likelihood = {
            pool.task: pool
            for pool in self.labelled
            if rank_by != "metric" and not pool.task.is_likelihood_metric and pool.task not in self.objective.floors
        }
        return [by_likelihood.get(pool.task, pool) for pool in self.search_documents]
