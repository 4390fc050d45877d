"""The fitting phase: least squares on each matrix of a blend."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from evomerge.engine.requests import FitTask, LeastSquaresRequest
from evomerge.fitness.document import Document
from evomerge.fitness.results import DocumentBatch, Evaluation
from evomerge.fitness.splitting import whole_families
from evomerge.merge.lazy import LazyModel
from evomerge.optimize.phases.base import Phase, Work, expects_a_fit
from evomerge.optimize.phases.teach import MAX_DOCUMENTS, MAX_TOKENS, ask
from evomerge.optimize.sampling import FIRST_SAMPLE
from evomerge.optimize.spaces.fit import FitSpace
from evomerge.optimize.spaces.parameters import ParameterSpace
from evomerge.optimize.state import StageState, TaughtTask
from evomerge.optimize.synthetic_prompts import with_synthetic_prompts

_FOCUS = 8.0
_RIDGE_PER_WIDTH, _RIDGE_RANGE = 0.25, (0.02, 1.0)  # the fewer tokens there are for each unknown, the more ridge
_UNSEEN_SHARE, _FEWEST_TO_DIVIDE = 0.25, 40
_MAX_WEIGHT, _MAX_TOTAL_WEIGHT = 0.5, 1.5  # of the teachers, in the blend that is fitted
_PASSES_OF_A_FIT = 6


class FitLeastSquares(Phase):
    """Fits a blend to the teachers. If that beats the start, evolution goes on in the space of the fit's settings."""

    def applies(self, state: StageState) -> bool:
        return len(state.taught) > 1

    def work(self, search: Sequence[DocumentBatch], selection: Sequence[DocumentBatch]) -> Work:
        documents = sum(min(len(pool.documents), MAX_DOCUMENTS) for pool in search)
        return Work(judged=_PASSES_OF_A_FIT * documents if expects_a_fit(self.stage, search) else 0)

    def __call__(self, state: StageState) -> StageState:
        blends, start = state.space, state.start if state.warm_genes is None else state.warm_genes
        assert isinstance(blends, ParameterSpace)
        (before,) = self.evaluate(state, [start], state.selection_documents)
        taught = [self._with_best_teacher(state, each, before) for each in state.taught]
        taught = self._with_synthetic_prompts(state, taught)
        self.callback.on_phase_begin(f"{self.stage.name}: fitting")
        anchor = start if state.warm_genes is not None or self.stage.start else self._anchor(state, blends)
        # Evolution judges on documents that the fit has not seen, or it would favour overfitting.
        unseen = unseen_documents(state, self.device)
        tasks = tuple(each.for_a_fit(without=unseen) for each in taught)
        model = state.model(anchor)
        request = LeastSquaresRequest(tasks, default_ridge(model, tasks), _FOCUS)
        factors, _ = self.evaluator.fit(model, [each.model for each in taught], request)
        space = FitSpace(blends, anchor, {each.task.name: each.teacher for each in taught}, request, factors)
        fitted = replace(state, space=space, start=space.start, warm_genes=None, taught=taught, needs_warm_start=False)
        (after,) = self.evaluate(fitted, [space.start], state.selection_documents)
        is_kept = bool(factors.tensors) and state.objective.rank_key(after) > state.objective.rank_key(before)
        self.report_gain(state, "The fit", before, after, "selection", is_kept)
        if not is_kept:
            return replace(state, taught=(), needs_warm_start=not state.has_tried_warm_start)
        self.report_best(fitted, space.start)

        unfitted = blends.start_name if state.warm_genes is None else "the warm start", blends.decode(start)
        return searching_on(unseen, replace(fitted, entrants=(*state.entrants, unfitted)))

    def _with_synthetic_prompts(self, state: StageState, taught: list[TaughtTask]) -> list[TaughtTask]:
        """Returns the tasks with more prompts, where a chat model that is not the base must learn them from others.

        Their skills are rebuilt in a distant model, and a few prompts of one pattern would teach it only that pattern.
        """
        chat_model, most_tokens = _chat_model(state), MAX_TOKENS[self.device] // 2
        if chat_model in (None, state.graph.sources.base):
            return taught
        self.callback.on_phase_begin(f"{self.stage.name}: writing more prompts for the fit")
        return [
            each if each.teacher == chat_model else with_synthetic_prompts(self.evaluator, state, each, most_tokens)
            for each in taught
        ]

    def _with_best_teacher(self, state: StageState, taught: TaughtTask, warm: Evaluation) -> TaughtTask:
        """Returns the task with the warm start as its teacher, if that beats the source on the selection documents."""
        task, source = taught.task, {**state.baselines, **state.inputs}[taught.teacher]
        ours, theirs = (state.objective.normalized_score(each.of(task)) for each in (warm, source))
        if state.warm_genes is None or task.settings.teacher or not ours > theirs:
            return taught
        (pool,) = (pool for pool in state.search_documents if pool.task is task)
        return ask(self, state, pool, "the warm start", state.model(state.warm_genes), MAX_TOKENS[self.device])[0]

    def _anchor(self, state: StageState, blends: ParameterSpace) -> np.ndarray:
        """Returns the blend to fit, which the result stays close to wherever the prompts say nothing.

        A chat model has its full weight, because the fit leaves embeddings and norms as they are.
        """
        genes, teachers = blends.start, {each.teacher for each in state.taught}
        for name in teachers:
            weight = 1.0 if name == _chat_model(state) else min(_MAX_WEIGHT, _MAX_TOTAL_WEIGHT / len(teachers))
            genes = np.where(blends.weights_of(name), weight, genes)
        return genes


def _chat_model(state: StageState) -> str | None:
    """Returns the teacher of the tasks that use the chat template, if they all have the same one."""
    teachers = {each.teacher for each in state.taught if each.task.settings.uses_chat}
    return teachers.pop() if len(teachers) == 1 else None


def default_ridge(model: LazyModel, tasks: Sequence[FitTask]) -> float:
    """Returns the ridge that suits the number of the tasks' tokens."""
    width = max(max(lazy.shape[-2:], default=0) for _, lazy in model.layers[0].lazy_tensors)
    tokens = sum(request.length for task in tasks for request in task.requests)
    return float(np.clip(_RIDGE_PER_WIDTH * width / tokens, *_RIDGE_RANGE))


def unseen_documents(state: StageState, device: str) -> set[Document]:
    """Returns the documents that least squares leave to evolution: each task's last few, in whole families."""
    unseen: set[Document] = set()
    for pool in (pool for pool in state.search_documents if len(pool.documents) >= _FEWEST_TO_DIVIDE):
        backwards = pool.documents[::-1]
        count = min(round(_UNSEEN_SHARE * len(backwards)), 2 * FIRST_SAMPLE[device])
        unseen.update(backwards[: whole_families(backwards, count)])
    return unseen


def searching_on(documents: Collection[Document], state: StageState) -> StageState:
    """Returns the state in which evolution ranks on these documents alone, in each task that has any of them."""

    def narrowed(pools: Sequence[DocumentBatch]) -> list[DocumentBatch]:
        return [
            pool._replace(documents=tuple(each for each in pool.documents if each in documents) or pool.documents)
            for pool in pools
        ]

    return replace(state, search_documents=narrowed(state.search_documents), labelled=narrowed(state.labelled))
