"""The selection phase: the finalists are scored as they would be written, and the best wins."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from evomerge.fitness.evaluator import Evaluator
from evomerge.fitness.results import DocumentBatch
from evomerge.merge.saved import SavedStage, Unchanged
from evomerge.optimize.callbacks import Callback
from evomerge.optimize.optimizers import OPTIMIZERS
from evomerge.optimize.phases.base import Phase, Work
from evomerge.optimize.stage import Stage
from evomerge.optimize.state import Finalist, StageOutcome, StageState

log = logging.getLogger(__name__)

_STEPS_TOWARDS_SAFETY = (0.1, 0.25, 0.5, 0.75)
_USUAL_FINALISTS = 4


class Select(Phase):
    """Scores the finds, the start, the best input and the base on the selection documents, and sets the `outcome`."""

    def __init__(
        self, stage: Stage, evaluator: Evaluator, callback: Callback, device: str,
        plain_merges: Mapping[str, SavedStage], published: Sequence[str],
    ) -> None:  # fmt: skip
        """`plain_merges` are further finalists. The sources in `published` may win with their own tokenizers."""
        super().__init__(stage, evaluator, callback, device)
        self._plain_merges, self._published = plain_merges, published

    def applies(self, state: StageState) -> bool:
        return True

    def work(self, search: Sequence[DocumentBatch], selection: Sequence[DocumentBatch]) -> Work:
        finalists = _USUAL_FINALISTS + len(self._plain_merges)
        return Work(judged=finalists * sum(len(batch.documents) for batch in selection))

    def __call__(self, state: StageState) -> StageState:
        graph, objective, most = state.graph, state.objective, state.space.max_layers or math.inf
        entrants = [entrant for entrant in self._entrants(state) if len(graph.resolve(entrant[1]).layers) <= most]
        self.callback.on_phase_begin(f"{self.stage.name}: scoring the finalists")
        models = [graph.as_written(merge) for _, merge in entrants]
        scored = zip(entrants, self.evaluator.evaluate(models, state.selection_documents), models, strict=True)
        finalists = [Finalist(*entrant, evaluation, len(model.layers)) for entrant, evaluation, model in scored]
        published = [
            Finalist(
                f"{name} as published", self._alone(name), state.baselines[name], len(graph.models[name].layers), True
            )
            for name in self._published
            if len(graph.models[name].layers) <= most
        ]
        # Of equals, a merge comes first, and then a source as it was published.
        in_order = sorted(published + finalists, key=lambda finalist: isinstance(finalist.merge, Unchanged))
        winner = max(in_order, key=lambda finalist: objective.rank_key(finalist.evaluation))
        fitness = objective.fitness(winner.evaluation)
        log.info(
            "Stage '%s' chose %s: fitness %.3f on its selection documents.", self.stage.name, winner.origin, fitness
        )
        front = _pareto_front(state, finalists) if OPTIMIZERS[self.stage.optimizer].keeps_a_front else []
        return replace(
            state, outcome=StageOutcome(winner, finalists + published, front, state.num_candidates, objective)
        )

    def _entrants(self, state: StageState) -> Iterator[tuple[str, SavedStage]]:
        space, base = state.space, state.graph.sources.base
        yield from state.entrants
        if not space.changes_anything:
            log.info("The inputs of stage '%s' do not differ in anything that it may change.", self.stage.name)
        elif not space.has_genes:
            yield f"{self.stage.method}, which has nothing to search", space.decode(space.start)
        else:
            yield from ((origin, space.decode(genes)) for origin, genes in _searched_points(state))
        yield f"input {state.best_input}", self._alone(state.best_input)
        yield from self._plain_merges.items()
        if base and base not in self.stage.inputs:
            yield "the base", self._alone(base)

    def _alone(self, model: str) -> Unchanged:
        return Unchanged(name=self.stage.name, model=model)


def _searched_points(state: StageState) -> list[tuple[str, np.ndarray]]:
    start = (state.space.start_name, state.start) if state.warm_genes is None else ("the warm start", state.warm_genes)
    points = [*state.finds, *([] if state.is_start_outdated else [start])]
    if state.objective.floors and (safe := state.space.single_model_genes().get(state.best_input)) is not None:
        # A floor that held on the search documents may not on others; these give up gain for safety by degrees.
        bold = points[0][1]
        for share in _STEPS_TOWARDS_SAFETY:
            points.append((f"a find moved {share:.0%} towards {state.best_input}", bold + share * (safe - bold)))
    return points


def _pareto_front(state: StageState, finalists: Sequence[Finalist]) -> list[Finalist]:
    objective, space = state.objective, state.space
    allowed = [finalist for finalist in finalists if objective.rank_key(finalist.evaluation)[0]]
    points = {
        (*objective.normalized_scores(each.evaluation), *space.size_objectives(each.layers)): each
        for each in allowed[::-1]
    }
    dominated = {
        point for point in points for other in points if other != point and all(np.greater_equal(other, point))
    }
    return [points[point] for point in sorted(points.keys() - dominated, reverse=True)]
