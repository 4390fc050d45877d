"""What a phase is."""

import logging
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from evomerge.fitness.evaluator import Evaluator
from evomerge.fitness.results import DocumentBatch, Evaluation
from evomerge.optimize.callbacks import Callback
from evomerge.optimize.stage import Stage
from evomerge.optimize.state import StageState

log = logging.getLogger(__name__)


class Work(NamedTuple):
    """Counts the documents that a part of the search expects to score, for the time estimate."""

    ranked: float = 0  # by candidates, with a gradient step counted as several passes
    judged: float = 0  # by the metric, for baselines and finalists
    is_open_ended: bool = False  # it stops when it no longer improves
    seconds: float = math.inf  # the most that the ranked part may take


def expects_a_fit(stage: Stage, search: Sequence[DocumentBatch]) -> bool:
    """Returns whether a fit will probably take the warm start's place, for the time estimate."""
    return bool(stage.fit) and stage.space == "parameters" and len(search) > 1


class Phase:
    """Takes a stage from one state to the next. To add a phase, subclass this and list it in `pipeline.PHASES`.

    A search is resumed by running it again on cached results. A phase must therefore draw random numbers only from
    `state.rng`, read the time only from `state.budget`, and score models only through the evaluator.
    """

    def __init__(self, stage: Stage, evaluator: Evaluator, callback: Callback, device: str) -> None:
        self.stage, self.evaluator, self.callback, self.device = stage, evaluator, callback, device

    def __call__(self, state: StageState) -> StageState:
        """Returns the state after this phase."""
        raise NotImplementedError

    def applies(self, state: StageState) -> bool:
        """Returns whether the phase is run. By default it is, if there is anything to search."""
        return state.space.has_genes

    def work(self, search: Sequence[DocumentBatch], selection: Sequence[DocumentBatch]) -> Work:
        """Returns what the phase expects to score, given the stage's documents."""
        return Work()

    def evaluate(
        self, state: StageState, points: Iterable[np.ndarray], batches: Sequence[DocumentBatch]
    ) -> list[Evaluation]:
        """Returns the scores of the model at each point of the state's space."""
        return list(self.evaluator.evaluate([state.model(genes) for genes in points], batches))

    def report_gain(
        self, state: StageState, what: str, before: Evaluation, after: Evaluation, documents: str, is_kept: bool = True
    ) -> None:
        """Logs and records how a step changed the fitness. `documents` names the split that both were scored on."""
        first, last = map(state.objective.fitness, (before, after))
        outcome = "" if is_kept else ", so it is dropped"
        log.info("%s took the fitness from %.3f to %.3f on %s documents%s.", what, first, last, documents, outcome)
        self.callback.on_comparison(
            {"stage": self.stage.name, "phase": what, "before": first, "after": last, "on": documents, "kept": is_kept}
        )

    def report_best(self, state: StageState, genes: np.ndarray) -> None:
        """Tells the callback that these genes are the best so far."""
        self.callback.on_best(lambda: state.graph.to_saved(state.space.decode(genes)))
