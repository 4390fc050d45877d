"""The phases around a search for a repaired path: choosing the first cut, and repairing the best paths."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from evomerge.engine.requests import RepairRequest, SkipRequest
from evomerge.fitness.document import Document
from evomerge.fitness.results import DocumentBatch
from evomerge.merge.factors import Factors
from evomerge.merge.saved import Fit, LayerPath
from evomerge.optimize.phases.base import Phase, Work
from evomerge.optimize.phases.distill import Distill
from evomerge.optimize.phases.fit import default_ridge, searching_on, unseen_documents
from evomerge.optimize.phases.teach import ask, choose_teacher
from evomerge.optimize.sampling import FIRST_SAMPLE
from evomerge.optimize.spaces.data_flow import DataFlowSpace
from evomerge.optimize.state import StageState, TaughtTask
from evomerge.optimize.synthetic_prompts import with_synthetic_prompts

_RIDGE_FACTOR = 3  # a repair aims at hidden states, which are noisier than a teacher's matrices
_FOCUS = 2.0
_LONGEST_SKIP = 12  # a longer one gets the quick repair of this many layers
_TRIED_AGAIN = 6  # of the layers that were least missed before the last was dropped
_DOCUMENTS_FOR_SKIPS = 128  # of each task
_PASSES_OF_A_REPAIR = 25  # for the time estimate: the first cut, the written prompts and the repair itself
_TOKENS = {"cpu": 1 << 15, "cuda": 1 << 16}  # of each task; a repair has many more unknowns than a blend's fit


class ChooseCut(Phase):
    """Finds the teachers of a repair, gives every skip a quick repair, and starts from a good cut.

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
        if not space.lengths:
            return state
        self.callback.on_phase_begin(f"{self.stage.name}: choosing the first cut")
        starts = [space.genes_of_cut(state.best_input, layers) for layers in self._cuts(state)]
        if self.stage.start:
            starts[0] = state.start
        return replace(state, start=starts[0], other_starts=starts[1:])

    def _cuts(self, state: StageState) -> list[list[int]]:
        """Returns the best input's layers that are kept at each of the space's lengths.

        The least missed layer is dropped, one at a time, as in SLEB (Song et al., 2024). One whole block may be better.
        """
        space, everything = state.space, list(range(len(state.graph.models[state.best_input].layers)))
        assert isinstance(space, DataFlowSpace)
        probe = [pool.take(slice(2 * FIRST_SAMPLE[self.device])) for pool in state.ranking_pools(self.stage.rank_by)]

        def fitness(cuts: Sequence[Sequence[int]]) -> list[float]:
            models = [state.graph.resolve(space.cut(state.best_input, layers)) for layers in cuts]
            return [*map(state.objective.fitness, self.evaluator.evaluate(models, probe))]

        kept, (current,) = {len(everything): everything}, fitness([everything])
        losses: dict[int, float] = dict.fromkeys(everything[1:], 0.0)
        for length in range(len(everything) - 1, space.lengths[0] - 1, -1):
            tried = sorted(losses, key=losses.__getitem__)[: _TRIED_AGAIN if len(kept) > 1 else None]
            cuts = [[layer for layer in kept[length + 1] if layer != dropped] for dropped in tried]
            values = np.nan_to_num(fitness(cuts), neginf=-1e9)
            losses |= zip(tried, current - values, strict=True)
            kept[length], current = cuts[values.argmax()], values.max()
            del losses[tried[values.argmax()]]

        def best_of(length: int) -> list[int]:
            gap = len(everything) - length
            cuts = [kept[length], *(everything[:first] + everything[first + gap :] for first in range(1, length + 1))]
            return cuts[int(np.argmax(fitness(cuts)))]

        return [*map(best_of, space.lengths)]

    def _ask(self, state: StageState, pool: DocumentBatch) -> TaughtTask:
        """Returns the task with the input that it names, or else the best on it, as its teacher."""
        teacher = choose_teacher(state, pool.task, inputs_only=True)
        return ask(self, state, pool, teacher, state.graph.models[teacher], _TOKENS[self.device])[0]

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
    """Repairs the best path of each length in full, on the tasks' prompts and on more that the base writes."""

    def applies(self, state: StageState) -> bool:
        return bool(state.taught)

    def work(self, search: Sequence[DocumentBatch], selection: Sequence[DocumentBatch]) -> Work:
        documents = sum(min(len(pool.documents), _DOCUMENTS_FOR_SKIPS) for pool in search)
        return Work(judged=_PASSES_OF_A_REPAIR * documents if self.stage.fit else 0)

    def __call__(self, state: StageState) -> StageState:
        space, pools = state.space, state.ranking_pools(self.stage.rank_by)
        assert isinstance(space, DataFlowSpace)
        state = self._with_synthetic_prompts(state) if state.budget.left > 0 else state
        points = [*(genes for _, genes in state.finds), state.start, *state.other_starts]
        for length in [each for each in space.lengths if each < space.depth] or [0]:  # 0 stands for any
            self.callback.on_phase_begin(f"{self.stage.name}: repairing the best path")
            own = [genes for genes in points if length in (0, len(space.decode(genes).path))]
            fitness = [*map(state.objective.fitness, self.evaluate(state, own, pools))]
            path = space.decode(own[int(np.argmax(fitness))])
            entrant = f"the best path of {len(path.path)} layers, repaired", self.repaired(state, path)
            models = [state.graph.resolve(each) for each in (path, entrant[1])]
            before, after = self.evaluator.evaluate(models, state.selection_documents)
            self.report_gain(state, f"The full repair of {len(path.path)} layers", before, after, "selection")
            state = replace(state, entrants=(entrant, *state.entrants))
            # After a whole repair, gradient steps gain nothing that can be measured.
            is_whole = space.has_quick_repairs and entrant[1] is not path
            if self.stage.warm_start and not (is_whole and self.stage.warm_start is True) and state.budget.left > 0:
                state = self._improve_the_best(state, [entrant])
        return state

    def _with_synthetic_prompts(self, state: StageState) -> StageState:
        self.callback.on_phase_begin(f"{self.stage.name}: writing more prompts for the repair")
        taught = [with_synthetic_prompts(self.evaluator, state, each, _TOKENS[self.device]) for each in state.taught]
        return replace(state, taught=taught)

    def repaired(self, state: StageState, path: LayerPath) -> LayerPath:
        """Returns the path with its full repair or, where memory does not allow that, with its quick one."""
        tasks = tuple(each.for_a_fit() for each in state.taught)
        model = state.graph.resolve(path.model_copy(update={"fit": None}))
        request = RepairRequest(tasks, _RIDGE_FACTOR * default_ridge(model, tasks), _FOCUS)
        factors, _ = self.evaluator.fit(model, [each.model for each in state.taught], request)
        return path.model_copy(update={"fit": _described(state).with_factors(factors)}) if factors.tensors else path


def _described(state: StageState) -> Fit:
    return Fit(teachers={each.task.name: each.teacher for each in state.taught})
