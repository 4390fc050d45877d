"""The gradient phases: Adam raises the likelihood of reference answers. Only a merge's coefficients are learnt."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch

from evomerge.fitness.references import Reference, ScoreReference
from evomerge.fitness.results import DocumentBatch
from evomerge.fitness.task import Task
from evomerge.optimize.phases.base import Phase, Work, expects_a_fit
from evomerge.optimize.sampling import FIRST_SAMPLE, EpochSampler
from evomerge.optimize.spaces import SPACES
from evomerge.optimize.spaces.data_flow import DataFlowSpace
from evomerge.optimize.stage import Stage
from evomerge.optimize.state import StageState

_DOCUMENTS_PER_STEP = 36
_PASSES_PER_STEP = 4  # what a gradient costs, in forward passes
_EPOCHS, _STEP_RANGE = 9, (30, 150)
_MAX_TOKENS = 4096
_FLOOR_CHECK_EVERY, _FLOOR_DOCUMENTS = 10, 128
_FLOOR_MARGIN = 0.05  # scores on the documents being learnt from run high
_FLOOR_FACTOR = 1.4
_MORE_STEPS_FOR_LAYERS = 2  # than for scales


def can_take_gradient_steps(stage: Stage, state: StageState) -> bool:
    """Returns whether the stage wants gradient steps, and has the references, genes, backend and time for them."""
    is_possible = state.labelled and state.space.learning_rates.any() and state.supports_gradients
    return bool(stage.warm_start and is_possible and state.budget.left > 0)


class WarmStart(Phase):
    """Takes gradient steps from the start, and sets the state's `warm_genes` unless the real metric fell."""

    title = "warm start"
    reports_its_steps = True  # as the best merge so far

    def applies(self, state: StageState) -> bool:
        return state.needs_warm_start and can_take_gradient_steps(self.stage, state)

    def __call__(self, state: StageState) -> StageState:
        genes = self._train_and_validate(state, state.start)
        return replace(state, warm_genes=genes, needs_warm_start=False, has_tried_warm_start=True)

    def work(self, search: Sequence[DocumentBatch], selection: Sequence[DocumentBatch]) -> Work:
        steps = 0 if expects_a_fit(self.stage, search) else self._count_steps(search)
        return Work(ranked=steps * _DOCUMENTS_PER_STEP * _PASSES_PER_STEP)

    def _count_steps(self, pools: Sequence[DocumentBatch]) -> int:
        if not isinstance(self.stage.warm_start, bool):
            return self.stage.warm_start
        documents = sum(len(pool.documents) for pool in pools)
        steps = np.clip(_EPOCHS * documents / _DOCUMENTS_PER_STEP, *_STEP_RANGE)
        return round(steps * SPACES[self.stage.space].share_of_gradient_steps) if self.stage.warm_start else 0

    def _train_and_validate(self, state: StageState, start: np.ndarray) -> np.ndarray | None:
        return self._if_no_worse(state, start, self._ascend(state, start, self._count_steps(state.labelled)))

    def _if_no_worse(self, state: StageState, start: np.ndarray, genes: np.ndarray) -> np.ndarray | None:
        probe = [pool.take(slice(3 * FIRST_SAMPLE[self.device])) for pool in state.search_documents]
        before, after = self.evaluate(state, [start, genes], probe)
        is_kept = state.objective.fitness(after) >= state.objective.fitness(before)
        self.report_gain(state, f"Gradient descent ({self.title})", before, after, "search", is_kept)
        return genes if is_kept and not np.array_equal(genes, start) else None

    def _ascend(self, state: StageState, start: np.ndarray, steps: int) -> np.ndarray:
        budget = state.budget.part(1 / 2)
        self.callback.on_phase_begin(f"{self.stage.name}: {self.title}", steps, "steps", budget.left)
        space, sampler = state.space, EpochSampler(state.labelled, state.rng)
        # Adam's steps have about the same size for every gene, so it moves genes measured in their learning rates.
        offsets, rates = torch.zeros(len(start), dtype=torch.float64), space.learning_rates
        adam = torch.optim.Adam([offsets], betas=(0.8, 0.95), maximize=True)
        task_weights = {pool.task: pool.task.settings.weight for pool in state.labelled}
        floor_weights = {
            task: max(task_weights.values()) or 1.0 for task in state.objective.floors if task in task_weights
        }
        genes, recent = start, list[float]()
        for step in range(steps):
            if (progress := max(step / steps, budget.share_used)) >= 1:
                break
            began = budget.elapsed
            if floor_weights and step % _FLOOR_CHECK_EVERY == _FLOOR_CHECK_EVERY - 1:
                floor_weights = self._adjusted(floor_weights, state, genes)
            weights = {task: task_weights[task] + floor_weights.get(task, 0) for task in task_weights}
            # No path answers every document, and the log-likelihood would spend its few genes on the hopeless ones.
            if batch := _next_batch(sampler, weights, by_score=self.stage.space == "data_flow"):
                gradient = self.evaluator.gradient(state.model(genes), batch, steps)
                if np.isfinite(grads := space.gene_gradient(genes, gradient)).all():
                    offsets.grad = torch.from_numpy(grads)
                    adam.param_groups[0]["lr"] = 1 - progress
                    adam.step()
                    genes = space.clip(start + rates * offsets.numpy())
                    # Adam goes on from the clipped genes.
                    offsets.copy_(torch.from_numpy((genes - start) / np.where(rates, rates, 1)))
                    recent = [*recent[-9:], gradient.value]
                    line = {"stage": self.stage.name, "step": step, "likelihood": gradient.value}
                    self.callback.on_gradient_step(line | {"elapsed": round(budget.elapsed, 2)})
                if step:  # the first one compiles
                    self.callback.on_work(budget.elapsed - began, _DOCUMENTS_PER_STEP * _PASSES_PER_STEP)
            if self.reports_its_steps:
                self.report_best(state, genes)
            self.callback.on_progress(float(np.mean(recent)) if recent else None)
        return genes

    def _adjusted(self, floor_weights: Mapping[Task, float], state: StageState, genes: np.ndarray) -> dict[Task, float]:
        """Returns weights by which a task counts more while it is near its floor (`at_least`), and less otherwise."""
        pools = [pool for pool in state.labelled if pool.task in floor_weights]
        batches = [DocumentBatch(pool.task, pool.documents[:_FLOOR_DOCUMENTS]) for pool in pools]
        (evaluation,) = self.evaluate(state, [genes], batches)
        is_near = {task: state.objective.margin(evaluation.of(task)) < _FLOOR_MARGIN for task in floor_weights}
        return {
            task: weight * (_FLOOR_FACTOR if is_near[task] else 1 / _FLOOR_FACTOR)
            for task, weight in floor_weights.items()
        }


class LateWarmStart(WarmStart):
    """Runs the warm start after all, if the fit that was to take its place is dropped."""

    def work(self, search: Sequence[DocumentBatch], selection: Sequence[DocumentBatch]) -> Work:
        return Work()


class ChooseLayers(WarmStart):
    """Takes gradient steps on a mixture of each depth's layers until one is left, and starts from that path."""

    title = "choosing each depth's layer"
    reports_its_steps = False  # a mixture is no path

    def applies(self, state: StageState) -> bool:
        assert isinstance(state.space, DataFlowSpace)
        is_possible = state.space.is_comparable and len(state.inputs) > 1 and not state.space.max_layers
        return is_possible and self._is_wanted and can_take_gradient_steps(self.stage, self._mixed(state))

    def work(self, search: Sequence[DocumentBatch], selection: Sequence[DocumentBatch]) -> Work:
        return super().work(search, selection) if self._is_wanted and len(self.stage.inputs) > 1 else Work()

    def __call__(self, state: StageState) -> StageState:
        mixed = self._mixed(state)
        assert isinstance(state.space, DataFlowSpace)
        weights = self._ascend(mixed, mixed.space.start, self._count_steps(state.labelled))
        genes = self._if_no_worse(state, state.start, state.space.genes_of_mixture(weights))
        return state if genes is None else replace(state, start=genes)

    @property
    def _is_wanted(self) -> bool:
        return bool(self.stage.warm_start) and not self.stage.paper_start and self.stage.start is None

    def _count_steps(self, pools: Sequence[DocumentBatch]) -> int:
        return super()._count_steps(pools) * (_MORE_STEPS_FOR_LAYERS if self.stage.warm_start is True else 1)

    def _mixed(self, state: StageState) -> StageState:
        assert isinstance(state.space, DataFlowSpace)
        return replace(state, space=state.space.as_mixture(state.graph, self._count_steps(state.labelled)))


class FirstScales(WarmStart):
    """Takes gradient steps on the scales of an aligned start. Those of a stacked one would not suit other hops."""

    title = "scales for the first path"

    def applies(self, state: StageState) -> bool:
        return self.stage.order == "aligned" and super().applies(state)


class LearnScales(WarmStart):
    """Takes gradient steps on the layer scales of evolution's best path, and puts the result first in `finds`."""

    title = "scales for the new path"

    def applies(self, state: StageState) -> bool:
        return bool(state.finds) and can_take_gradient_steps(self.stage, state)

    def __call__(self, state: StageState) -> StageState:
        origin, genes = state.finds[0]
        if (learnt := self._train_and_validate(state, genes)) is None:
            return state
        return replace(state, finds=((f"{origin}, with scales learnt", learnt), *state.finds))


def _next_batch(
    sampler: EpochSampler, task_weights: Mapping[Task, float], by_score: bool
) -> list[tuple[Reference, float]]:
    """Returns references with their shares of the objective: as many as fit, and at least one for each task."""
    batch = []
    for drawn in sampler.next_batches(max(2, _DOCUMENTS_PER_STEP // len(task_weights))):
        references, tokens = list[Reference](), 0
        for reference in filter(None, map(drawn.reference, drawn.documents)):
            tokens += len(reference.requests[0].tokens) + sum(request.scored for request in reference.requests[1:])
            if references and tokens > _MAX_TOKENS / len(task_weights):
                break
            references.append(
                ScoreReference(reference) if by_score and not drawn.task.is_likelihood_metric else reference
            )
        batch += [
            (each, task_weights[drawn.task] / sum(task_weights.values()) / len(references)) for each in references
        ]
    return batch
