"""The selection phase: the finalists are scored as they would be written, and the best wins."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np

from evomerge.fitness.evaluator import Evaluator
from evomerge.fitness.results import DocumentBatch
from evomerge.merge.lazy import LazyModel
from evomerge.merge.saved import SavedStage, Unchanged
from evomerge.optimize.callbacks import Callback
from evomerge.optimize.optimizers import OPTIMIZERS
from evomerge.optimize.phases.base import Phase, Work
from evomerge.optimize.phases.teach import prompt_tokens
from evomerge.optimize.stage import Stage
from evomerge.optimize.state import Finalist, StageOutcome, StageState

log = logging.getLogger(__name__)

_STEPS_TOWARDS_SAFETY = (0.1, 0.25, 0.5, 0.75)
_USUAL_FINALISTS = 4
_TIMED = 64  # documents of each task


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
        has_a_front = OPTIMIZERS[self.stage.optimizer].keeps_a_front
        entrants = [each for each in self._entrants(state) if has_a_front or len(graph.resolve(each[1]).layers) <= most]
        self.callback.on_phase_begin(f"{self.stage.name}: scoring the finalists")
        models = [graph.as_written(merge) for _, merge in entrants]
        scored = zip(entrants, self.evaluator.evaluate(models, state.selection_documents), models, strict=True)
        finalists = [Finalist(*entrant, evaluation, *_size(model)) for entrant, evaluation, model in scored]
        published = [
            Finalist(f"{name} as published", self._alone(name), state.baselines[name], *_size(graph.models[name]), True)
            for name in self._published
            if len(graph.models[name].layers) <= most
        ]
        # Of equals, a merge comes first, and then a source as it was published.
        in_order = sorted(published + finalists, key=lambda finalist: isinstance(finalist.merge, Unchanged))
        winner = max(
            (each for each in in_order if each.layers <= most), key=lambda each: objective.rank_key(each.evaluation)
        )
        fitness = objective.fitness(winner.evaluation)
        log.info(
            "Stage '%s' chose %s: fitness %.3f on its selection documents.", self.stage.name, winner.origin, fitness
        )
        front = _pareto_front(state, finalists) if has_a_front else []
        if front and state.space.max_layers:
            front = self._timed(state, _best_of_each_depth(state, finalists))
        outcome = StageOutcome(winner, finalists + published, front, state.num_candidates, objective, state.baselines)
        return replace(state, outcome=outcome)

    def _timed(self, state: StageState, points: Sequence[Finalist]) -> list[Finalist]:
        prompts = [prompt_tokens(each) for batch in state.selection_documents for each in batch.documents[:_TIMED]]
        if not (prompts := [each for each in prompts if len(each) > 1]):
            return list(points)
        # A device prepares its kernels in the first pass of a shape, so that pass is a path of a single layer.
        models = [state.graph.as_written(each.merge) for each in points]
        models.insert(0, models[0]._replace(layers=models[0].layers[:1]))
        _, *speeds = (self.evaluator.tokens_per_second(model, prompts) for model in models)
        return [replace(each, tokens_per_second=speed) for each, speed in zip(points, speeds, strict=True)]

    def _entrants(self, state: StageState) -> Iterator[tuple[str, SavedStage]]:
        space, base = state.space, state.graph.sources.base
        yield from state.entrants
        if not space.changes_anything:
            log.info("The inputs of stage '%s' do not differ in anything that it may change.", self.stage.name)
        elif not space.has_genes:
            yield f"{self.stage.method}, which has nothing to search", space.decode(space.start)
        else:
            yield from ((origin, space.decode(genes)) for origin, genes in _searched_points(state))
        others = state.inputs if OPTIMIZERS[self.stage.optimizer].keeps_a_front else []  # a front reaches out to each
        yield from ((f"input {name}", self._alone(name)) for name in dict.fromkeys([state.best_input, *others]))
        yield from self._plain_merges.items()
        if base and base not in self.stage.inputs:
            yield "the base", self._alone(base)

    def _alone(self, model: str) -> Unchanged:
        return Unchanged(name=self.stage.name, model=model)


def _size(model: LazyModel) -> tuple[int, int]:
    return len(model.layers), model.size


def _best_of_each_depth(state: StageState, finalists: Sequence[Finalist]) -> list[Finalist]:
    """Returns a point for each depth, the deepest first. One that a shallower beats stays, as that may be chance."""
    by_depth = groupby(sorted(finalists, key=lambda each: -each.layers), lambda each: each.layers)
    return [max(own, key=lambda each: state.objective.rank_key(each.evaluation)) for _, own in by_depth]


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
    points = {tuple(space.objectives(objective, each.evaluation, each.layers)): each for each in allowed[::-1]}
    dominated = {
        point for point in points for other in points if other != point and all(np.greater_equal(other, point))
    }
    return [points[point] for point in sorted(points.keys() - dominated, reverse=True)]
