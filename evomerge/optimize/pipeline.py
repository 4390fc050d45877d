"""A whole search: each stage's phases in turn, and then the verdict."""

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from evomerge.checkpoint.output import Output
from evomerge.errors import InputError, error_context
from evomerge.fitness.baselines import anticipate_baselines, check_cut_off, evaluate_baselines
from evomerge.fitness.evaluator import Evaluator
from evomerge.fitness.examples import Sample, sample_answers
from evomerge.fitness.objective import Objective
from evomerge.fitness.results import DocumentBatch
from evomerge.fitness.verdict import NotFinite, Verdict, compute_verdict
from evomerge.merge.graph import MergeGraph
from evomerge.merge.lazy import LazyModel
from evomerge.merge.saved import Blend, SavedMerge, SavedStage, Unchanged
from evomerge.merge.sources import Sources
from evomerge.optimize.callbacks import Callback
from evomerge.optimize.phases.base import Phase, Work
from evomerge.optimize.phases.distill import Distill
from evomerge.optimize.phases.evolve import Evolve
from evomerge.optimize.phases.fit import FitLeastSquares
from evomerge.optimize.phases.label import Label
from evomerge.optimize.phases.repair import ChooseCut, Repair
from evomerge.optimize.phases.screen import Screen
from evomerge.optimize.phases.select import Select
from evomerge.optimize.phases.teach import Teach
from evomerge.optimize.phases.warm_start import ChooseLayers, FirstScales, LateWarmStart, LearnScales, WarmStart
from evomerge.optimize.plan import SearchPlan
from evomerge.optimize.sampling import split_documents
from evomerge.optimize.spaces import SPACES
from evomerge.optimize.stage import Stage
from evomerge.optimize.state import StageOutcome, StageState
from evomerge.runtime.clock import TimeBudget, WorkClock
from evomerge.runtime.executor import Executor

log = logging.getLogger(__name__)

# Every stage begins with `Label` and ends with `Select`. These lie between.
PHASES: dict[str, tuple[type[Phase], ...]] = {
    "parameters": (Screen, Teach, WarmStart, FitLeastSquares, LateWarmStart, Evolve, Distill),
    "data_flow": (ChooseCut, ChooseLayers, FirstScales, Evolve, LearnScales, Repair),
}


Judge = Callable[[LazyModel, str | None], Verdict]  # of a model, and the source that it is as published, if any


@dataclass(frozen=True)
class SearchResult:
    """Holds what a search found."""

    graph: MergeGraph  # its last stage is the model to write
    stages: dict[str, StageOutcome]
    fronts: dict[str, list[SavedMerge]]  # by stage
    verdict: Verdict | None  # None if nothing was held out
    front_verdicts: dict[str, list[Verdict | None]]  # by stage, for each point of its front
    samples: list[Sample]


class Pipeline:
    """Runs a plan. All scoring goes through the evaluator; the executor is only told which weights to keep at hand."""

    def __init__(self, plan: SearchPlan, evaluator: Evaluator, executor: Executor, callback: Callback) -> None:
        self._plan, self._evaluator, self._executor, self._callback = plan, evaluator, executor, callback

    def phases(self, stage: Stage) -> list[Phase]:
        """Returns a stage's phases, in order."""
        plan = self._plan
        common = stage, self._evaluator, self._callback, self._executor.plan.device.type
        plain_merges = plan.plain_merges(stage.name) if plan.is_default else {}
        published = plan.may_win_as_published() if stage is plan.stages[-1] else []
        between = [phase(*common) for phase in PHASES[stage.space]]
        return [Label(*common, plan.baselines), *between, Select(*common, plain_merges, published)]

    def planned_work(self) -> list[Work]:
        """Returns what each stage's phases expect to score, and last what the verdict does."""
        plan, planned = self._plan, []
        depths = [len(model.layers) for model in plan.sources.models.values()]
        for stage in plan.stages:
            if stage.space == "data_flow":
                stage = stage.model_copy(update={"fit": stage.repairs(depths)})
            works = [phase.work(*split_documents(stage, plan.stage_tasks[stage.name])) for phase in self.phases(stage)]
            ranked, judged, open_ended, _ = map(sum, zip(*works, strict=True))
            minutes = min(stage.minutes or math.inf, (plan.minutes or math.inf) / len(plan.stages))
            planned.append(Work(ranked, judged, bool(open_ended), 60 * minutes))
        models = len(plan.baselines) + 2  # the best plain merge, and the winner
        return [*planned, Work(judged=models * sum(len(task.holdout) for task in plan.tasks))]

    def run(self, clock: WorkClock) -> SearchResult:
        """Runs every stage, and judges the last winner on the holdout."""
        plan, graph, outcomes, fronts = self._plan, MergeGraph.of(self._plan.sources), {}, {}
        whole = TimeBudget(clock, 60 * (plan.minutes or math.inf))
        points: dict[str, list[LazyModel]] = {}
        holdout = [DocumentBatch(task, tuple(task.holdout)) for task in plan.tasks]
        if has_verdict := all(batch.documents for batch in holdout):
            anticipate_baselines(self._evaluator, plan.baselines, holdout)
        for index, stage in enumerate(plan.stages):
            budget = whole.part(1 / (len(plan.stages) - index), most=60 * (stage.minutes or math.inf))
            state = self._initial_state(stage, graph, budget)
            for phase in self.phases(stage):
                state = phase(state) if phase.applies(state) else state
            assert state.outcome is not None
            outcomes[stage.name] = outcome = state.outcome
            fronts[stage.name] = [graph.to_saved(point.merge) for point in outcome.front]
            points[stage.name] = [graph.as_written(point.merge) for point in outcome.front]
            graph = graph.with_stage(outcome.winner.merge)

        published = outcome.winner.merge.inputs[0] if outcome.winner.is_as_published else None
        verdict, samples = None, []
        front_verdicts: dict[str, list[Verdict | None]] = {name: [None] * len(own) for name, own in points.items()}
        if has_verdict:
            judge = self._judge(graph, holdout)
            verdict = judge(graph.result, published)
            front_verdicts = {name: [_if_finite(judge, model) for model in own] for name, own in points.items()}
            samples = [] if published else sample_answers(self._evaluator, graph.result, holdout)
        if published:
            alone = Sources({published: plan.sources.originals[published]}, Output(dtype=plan.sources.output.dtype))
            graph = MergeGraph.of(alone, [outcome.winner.merge])
        return SearchResult(graph, outcomes, fronts, verdict, front_verdicts, samples)

    def _initial_state(self, stage: Stage, graph: MergeGraph, budget: TimeBudget) -> StageState:
        """Scores the sources and the stage's inputs, and builds the space over those that give no NaN."""
        plan, tasks = self._plan, self._plan.stage_tasks[stage.name]
        search, selection = split_documents(stage, tasks)
        self._callback.on_phase_begin(f"{stage.name}: scoring the inputs")
        baselines = evaluate_baselines(self._evaluator, plan.baselines, selection)
        self._callback.on_baselines(list(baselines.values()))
        for task in tasks:
            check_cut_off(task, list(baselines.values()))
        objective, inputs = Objective(tasks, baselines), {}
        models = [plan.sources.folded(graph.models[name]) for name in stage.inputs]
        for name, evaluation in zip(stage.inputs, self._evaluator.evaluate(models, selection), strict=True):
            if math.isfinite(objective.mean(evaluation)):
                inputs[name] = evaluation
            else:
                log.warning("'%s' gives NaN, so stage '%s' leaves it out.", name, stage.name)
        if not inputs:
            raise InputError(f"every input of stage '{stage.name}' gives NaN")
        best = max(inputs, key=lambda name: objective.rank_key(inputs[name]))
        self._callback.on_best(lambda: graph.to_saved(Unchanged(name=stage.name, model=best)))

        space = SPACES[stage.space].of(stage, graph, list(inputs), best, plan.seed)
        self._executor.prefer(graph.models[name] for name in space.models)
        start, entrants = space.start, list[tuple[str, SavedStage]]()
        if space.has_genes and (saved := stage.saved_start()):
            with error_context(f"stage '{stage.name}' cannot start from {stage.start}"):
                space, start = space.starting_from(saved)
            if (
                isinstance(saved, Blend) and saved.fit and stage.fit and graph.models.keys() >= {*saved.inputs}
            ):  # no genes give it
                entrants.append(("the saved start", saved.model_copy(update={"name": stage.name})))
        rng = np.random.default_rng([plan.seed, len(graph.stages)])
        return StageState(
            graph, search, selection, baselines, inputs, best, objective, rng, budget,
            self._executor.supports_gradients, space, start, entrants=tuple(entrants),
        )  # fmt: skip

    def _judge(self, graph: MergeGraph, holdout: Sequence[DocumentBatch]) -> Judge:
        """Scores the alternatives on the holdout, and returns a function that gives a model's verdict against them."""
        plan, evaluate, last = self._plan, self._evaluator.evaluate, self._plan.stages[-1]
        self._callback.on_phase_begin("choosing the best plain merge")
        self._executor.prefer(plan.sources.models.values())
        _, selection = split_documents(Stage(name=last.name, space=last.space) if last.fitness else last, plan.tasks)
        objective = Objective(plan.tasks, evaluate_baselines(self._evaluator, plan.baselines, selection))
        plain = {name: graph.as_written(merge) for name, merge in plan.plain_merges(last.name).items()}
        tried = dict(zip(plain, evaluate(list(plain.values()), selection), strict=True))

        self._callback.on_phase_begin("scoring the holdout")
        rivals = evaluate_baselines(self._evaluator, plan.baselines, holdout)
        names = {each.model: name for name, each in plan.baselines.items() if each.tokenizer is None}
        if plain:
            best = max(plain, key=lambda name: objective.rank_key(tried[name]))
            (rivals[best],) = evaluate([plain[best]], holdout)
            names.setdefault(plain[best], best)
        for name in last.inputs:  # a result that is cut to a depth budget must stand beside what it was cut from
            if name not in plan.baselines and last.shrinks([len(graph.models[name].layers)]):
                (rivals[f"{name}, at full depth"],) = evaluate([plan.sources.folded(graph.models[name])], holdout)

        def judge(model: LazyModel, published: str | None) -> Verdict:
            # A model that is one of its rivals shares that evaluation, so that their difference is known to be zero.
            same = published or names.get(model)
            (own,) = [rivals[same]] if same else evaluate([model], holdout)
            return compute_verdict(own, rivals, tried, objective)

        return judge


def _if_finite(judge: Judge, model: LazyModel) -> Verdict | None:
    with suppress(NotFinite):
        return judge(model, None)
    return None
