"""The phase that follows a fit: gradient steps on the divergence from the teachers."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from evomerge.engine.requests import DistillationRequest
from evomerge.fitness.results import DocumentBatch
from evomerge.merge.saved import SavedStage, Unchanged
from evomerge.optimize.optimizers import OPTIMIZERS
from evomerge.optimize.phases.base import Phase, Work, expects_a_fit
from evomerge.optimize.racing import is_clearly_ahead
from evomerge.optimize.spaces.fit import FitSpace
from evomerge.optimize.state import StageState

_DOCUMENTS_PER_STEP, _EPOCHS, _STEP_RANGE, _PASSES_PER_STEP = 8, 3, (15, 100), 3


class Distill(Phase):
    """Takes gradient steps on the factors of evolution's best fit, and enters the result for the final."""

    def applies(self, state: StageState) -> bool:
        return isinstance(state.space, FitSpace) and bool(self.stage.warm_start) and state.budget.left > 0

    def work(self, search: Sequence[DocumentBatch], selection: Sequence[DocumentBatch]) -> Work:
        steps = self._count_steps(len(pool.documents) for pool in search) * expects_a_fit(self.stage, search)
        return Work(ranked=steps * _DOCUMENTS_PER_STEP * len(search) * _PASSES_PER_STEP)

    def __call__(self, state: StageState) -> StageState:
        points = [(state.space.start_name, state.start), *state.finds[:1]]
        return self._improve_the_best(state, [(origin, state.space.decode(genes)) for origin, genes in points])

    def _improve_the_best(self, state: StageState, fits: Sequence[tuple[str, SavedStage]]) -> StageState:
        self.callback.on_phase_begin(f"{self.stage.name}: gradient steps on the fit")
        objective, tasks = state.objective, tuple(each.for_a_fit() for each in state.taught)
        scores = self.evaluator.evaluate([state.graph.resolve(merge) for _, merge in fits], state.selection_documents)
        (origin, merge), before = max(zip(fits, scores, strict=True), key=lambda pair: objective.rank_key(pair[1]))
        if isinstance(merge, Unchanged) or merge.fit is None:
            return state
        step_seconds = before.seconds / before.documents * _DOCUMENTS_PER_STEP * len(tasks) * _PASSES_PER_STEP
        steps = int(
            min(self._count_steps(len(each.requests) for each in state.taught), 1 + state.budget.left / step_seconds)
        )
        request = DistillationRequest(tasks, steps, int(state.rng.integers(1 << 31)))
        began = state.budget.elapsed
        factors, divergences = self.evaluator.fit(
            state.graph.resolve(merge), [each.model for each in state.taught], request
        )
        for step, (divergence, elapsed) in enumerate(
            zip(divergences, np.linspace(began, state.budget.elapsed, steps), strict=True)
        ):
            self.callback.on_gradient_step(
                {"stage": self.stage.name, "step": step, "divergence": divergence, "elapsed": round(elapsed, 2)}
            )
        merge = merge.model_copy(update={"fit": merge.fit.with_factors(factors)})
        (after,) = self.evaluator.evaluate([state.graph.resolve(merge)], state.selection_documents)
        is_kept = not is_clearly_ahead(objective, before, after)
        self.report_gain(state, "Gradient descent on the fit", before, after, "selection", is_kept)
        if not is_kept:
            return state
        state = replace(state, entrants=((f"{origin}, with gradient steps", merge), *state.entrants))
        # The steps gain less than the selection documents can show, so what they began from does not compete by luck.
        has_trade_offs = objective.floors or OPTIMIZERS[self.stage.optimizer].keeps_a_front
        others = tuple(each for each in state.entrants if each not in fits)
        return state if has_trade_offs else replace(state, entrants=others, finds=(), is_start_outdated=True)

    def _count_steps(self, sizes: Iterable[int]) -> int:
        if not isinstance(self.stage.warm_start, bool):
            return self.stage.warm_start
        return int(np.clip(_EPOCHS * max(sizes) / _DOCUMENTS_PER_STEP, *_STEP_RANGE)) if self.stage.warm_start else 0
