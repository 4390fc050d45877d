"""The phases around a search for a repaired path: choosing the first cut, and repairing the best paths."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from evomerge.engine.requests import RepairRequest, SkipRequest
from evomerge.fitness.document import Document
from evomerge.fitness.results import DocumentBatch
from evomerge.merge.factors import Factors
from evomerge.merge.saved import Fit, SavedStage
from evomerge.optimize.phases.base import Phase, Work
from evomerge.optimize.phases.distill import Distill
from evomerge.optimize.phases.fit import default_ridge, searching_on, unseen_documents
from evomerge.optimize.phases.teach import ask, choose_teacher
from evomerge.optimize.sampling import FIRST_SAMPLE
from evomerge.optimize.spaces.data_flow import DataFlowSpace
from evomerge.optimize.state import StageState, TaughtTask

log = logging.getLogger(__name__)
_RIDGE_FACTOR = 4  # a repair aims at hidden states, which are noisier than a teacher's matrices
_FOCUS = 2.0
_LONGEST_SKIP = 12  # a longer one gets the quick repair of this many layers
_DOCUMENTS_FOR_SKIPS = 128  # of each task


class ChooseCut(Phase):
    """Finds the teachers of a repair, gives every skip a quick repair, and starts from the best regular cut.

    Evolution then ranks paths with their quick repairs, as a stand-in for how they do after a full one.
    """

    def __call__(self, state: StageState) -> StageState:
        space = state.space
        assert isinstance(space, DataFlowSpace)
        if space.is_repaired and state.supports_gradients:
            self.callback.on_phase_begin(f"{self.stage.name}: asking the teachers")
            pools = [pool for pool in state.search_documents if not pool.task.has_images]
            lessons = (self._ask(state, pool) for pool in pools)
            state = replace(state, taught=[each for each in lessons if each.requests])
        if state.taught and space.max_layers:
            self.callback.on_phase_begin(f"{self.stage.name}: fitting a quick repair for each skip")
            unseen = unseen_documents(state, self.device)  # on its own prompts, any cut looks repaired
            skips = self._skips(state, space.depth - space.max_layers, unseen)
            state = searching_on(unseen, replace(state, space=space.with_skips(_described(state), skips)))
        if self.stage.start is not None or not (cuts := space.cuts()):
            return state
        self.callback.on_phase_begin(f"{self.stage.name}: choosing the first cut")
        probe = [pool.take(slice(FIRST_SAMPLE[self.device])) for pool in state.ranking_pools(self.stage.rank_by)]
        return replace(
            state, start=cuts[int(np.argmax([*map(state.objective.fitness, self.evaluate(state, cuts, probe))]))]
        )

    def _ask(self, state: StageState, pool: DocumentBatch) -> TaughtTask:
        """Returns the task with the input that it names, or else the best on it, as its teacher."""
        teacher = choose_teacher(state, pool.task, inputs_only=True)
        return ask(self, state, pool, teacher, state.graph.models[teacher])[0]

    def _skips(self, state: StageState, skipped: int, unseen: Collection[Document]) -> Factors:
        tasks = tuple(
            task._replace(requests=task.requests[:_DOCUMENTS_FOR_SKIPS])
            for task in (each.for_a_fit(without=unseen) for each in state.taught)
        )
        tensors: dict[str, Tensor] = {}
        for name in state.inputs:
            model = state.graph.models[name]
            request = SkipRequest(
                tasks, _RIDGE_FACTOR * default_ridge(model, tasks), _FOCUS, min(skipped, _LONGEST_SKIP), name
            )
            tensors |= self.evaluator.fit(model, [], request).factors.tensors
        return Factors(tensors)


class Repair(Distill):
    """Repairs the first cut and evolution's best path in full, and takes gradient steps on the better of the two."""

    def applies(self, state: StageState) -> bool:
        return bool(state.taught)

    def work(self, search: Sequence[DocumentBatch], selection: Sequence[DocumentBatch]) -> Work:
        return Work()

    def __call__(self, state: StageState) -> StageState:
        self.callback.on_phase_begin(f"{self.stage.name}: repairing the best paths")
        points = {
            state.model(genes): (origin, genes) for origin, genes in [*state.finds[:1], ("the first cut", state.start)]
        }
        repaired = [(f"{origin}, repaired", self.repaired(state, genes)) for origin, genes in points.values()]
        state = replace(state, entrants=(*repaired, *state.entrants))
        return self._improve_the_best(state, repaired) if self.stage.warm_start and state.budget.left > 0 else state

    def repaired(self, state: StageState, genes: np.ndarray) -> SavedStage:
        """Returns the path with its full repair or, where the backend has none, with its quick one."""
        path, tasks = state.space.decode(genes), tuple(each.for_a_fit() for each in state.taught)
        model = state.graph.resolve(path.model_copy(update={"fit": None}))
        request = RepairRequest(tasks, _RIDGE_FACTOR * default_ridge(model, tasks), _FOCUS)
        factors, _ = self.evaluator.fit(model, [each.model for each in state.taught], request)
        return path.model_copy(update={"fit": _described(state).with_factors(factors)}) if factors.tensors else path


def _described(state: StageState) -> Fit:
    return Fit(teachers={each.task.name: each.teacher for each in state.taught})
