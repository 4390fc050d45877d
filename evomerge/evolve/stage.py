"""One stage, from its inputs to its winner."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from evomerge.errors import InputError, blaming
from evomerge.evolve.documents import FIRST_SAMPLE, Deck, divide
from evomerge.evolve.evolution import Evolution, trade_offs
from evomerge.evolve.route_space import RouteSpace
from evomerge.evolve.screening import screened_space
from evomerge.evolve.settings import Stage
from evomerge.evolve.space import Space
from evomerge.evolve.warm_start import climb, count_steps
from evomerge.evolve.workbench import Clock, Workbench
from evomerge.fitness.cut_off import check_cut_off
from evomerge.fitness.harvest import documents_with_references
from evomerge.fitness.marks import Result, Sample
from evomerge.fitness.objective import Objective
from evomerge.fitness.task import Task
from evomerge.merge.description import Merge, Step, Unchanged

log = logging.getLogger(__name__)

_CAUTION = (0.1, 0.25, 0.5, 0.75)


@dataclass(frozen=True)
class Finalist:
    origin: str
    step: Step
    result: Result
    layers: int
    is_as_published: bool = False  # a source with its own config and tokenizer, and not the result's


@dataclass(frozen=True)
class StageOutcome:
    winner: Finalist
    finalists: list[Finalist]
    front: list[Finalist]  # only under NSGA-II
    candidates: int
    objective: Objective


class StageSearch:
    def __init__(self, bench: Workbench, stage: Stage, tasks: Sequence[Task], clock: Clock) -> None:
        self._bench, self._stage, self._clock = bench, stage, clock
        self._rng = np.random.default_rng([bench.seed, len(bench.library.steps)])
        self._search, self._selection = divide(stage, tasks)
        self._candidates = 0
        bench.progress.begin(f"{stage.name}: scoring the inputs")
        self._baselines = bench.score_sources(self._selection)
        for task in tasks:
            check_cut_off(task, list(self._baselines.values()))
        self._objective = Objective(tasks, self._baselines)
        inputs = {name: Unchanged(name=stage.name, model=name) for name in stage.models or []}
        results = dict(zip(inputs, bench.score_exactly(list(inputs.values()), self._selection), strict=True))
        self._inputs = {name: result for name, result in results.items() if math.isfinite(self._objective.mean(result))}
        if not self._inputs:
            raise InputError(f"every input of stage '{stage.name}' gives NaN")
        for name in results.keys() - self._inputs:
            log.warning("'%s' gives NaN, so stage '%s' leaves it out.", name, stage.name)
        self._best = max(self._inputs, key=lambda name: self._objective.standing(results[name]))
        bench.keep_best(inputs[self._best])

    def run(self, rivals: Sequence[tuple[str, Step]] = (), published: Sequence[str] = ()) -> StageOutcome:
        """`rivals` are unsearched merges to match. The sources in `published` may win with their own tokenizers."""
        bench, stage = self._bench, self._stage
        used = [*self._inputs, *([bench.library.base] if bench.library.base and stage.space == "parameters" else [])]
        bench.crew.prefer(bench.library.models[name] for name in used)
        entrants = [*self._explore(), (f"input {self._best}", Unchanged(name=stage.name, model=self._best)), *rivals]
        if (base := bench.library.base) and base not in (stage.models or []):
            entrants.append(("the base", Unchanged(name=stage.name, model=base)))
        bench.progress.begin(f"{stage.name}: scoring the finalists")
        results = bench.score_exactly([step for _, step in entrants], self._selection)
        finalists = [
            Finalist(origin, step, result, len(bench.library.resolve(step).layers))
            for (origin, step), result in zip(entrants, results, strict=True)
        ]
        as_published = [
            Finalist(f"{name} as published", step, self._baselines[name], len(bench.library.resolve(step).layers), True)
            for name in published
            for step in [Unchanged(name=stage.name, model=name)]
        ]
        winner = max(
            sorted(as_published + finalists, key=lambda each: isinstance(each.step, Unchanged)),
            key=lambda finalist: self._objective.standing(finalist.result),
        )
        log.info(
            "Stage '%s' chose %s: fitness %.3f on its selection documents.",
            stage.name,
            winner.origin,
            self._objective.fitness(winner.result),
        )
        front = self._front(finalists) if stage.keeps_a_front else []
        return StageOutcome(winner, finalists + as_published, front, self._candidates, self._objective)

    def _explore(self) -> list[tuple[str, Step]]:
        bench, stage = self._bench, self._stage
        taught = self._documents_with_references()
        probe = [pool.take(slice(2 * FIRST_SAMPLE[bench.device])) for pool in self._pools(taught, stage.rank_by)]
        space = self._space(probe)
        if not space.changes_anything:
            log.info("The inputs of stage '%s' do not differ in anything that it may change.", stage.name)
            return []
        if not len(space.start):
            return [(f"{stage.method}, which has nothing to search", space.decode(space.start))]
        start = space.start if stage.start is None else self._saved_start(space)
        warm = self._warm_start(space, start, taught, "warm start")
        # What a warm start has left to gain lies in the difference between the likelihood and the metric.
        refines = warm is not None and not space.has_discrete_genes
        pools = self._pools(taught, stage.rank_by or ("metric" if refines else None))
        if warm is not None:
            chart = space.chart(warm, warm - start)
        else:  # scales that a gradient will set for the new path would only blur the ranking of paths
            chart = space.chart(
                start, 0 * start if space.has_discrete_genes and self._can_learn(space, taught) else None
            )
        evolution = Evolution(bench, stage, space, chart, pools, self._objective, self._rng)
        bench.progress.begin(f"{stage.name}: {stage.optimizer}", stage.candidates, "candidates", self._clock.left)
        evolved = evolution.run(self._clock, patience=1 if refines else 3)
        self._candidates = evolution.candidates

        entrants = [("the optimiser's find", genes) for genes in evolved]
        if entrants and space.has_discrete_genes:
            polished = self._warm_start(space, entrants[0][1], taught, "scales for the new path")
            entrants = (
                entrants if polished is None else [("the optimiser's find, with scales learnt", polished), *entrants]
            )
        entrants.append(("the start" if warm is None else "the warm start", chart.origin))
        if self._objective.floors and (safe := space.corners().get(self._best)) is not None:
            # A floor that held on the search documents may not on others; these give up gain for safety by degrees.
            bold = entrants[0][1]
            entrants += [
                (f"a find moved {share:.0%} towards {self._best}", bold + share * (safe - bold)) for share in _CAUTION
            ]
        return [(origin, space.decode(genes)) for origin, genes in entrants]

    def _documents_with_references(self) -> list[Sample]:
        bench, stage = self._bench, self._stage
        if stage.rank_by == "metric" and not stage.warm_start:
            return []
        taught = []
        for pool in self._search:
            marks = [result.of(pool.task) for result in self._baselines.values()]
            if documents := documents_with_references(pool, marks, bench.score_sources):
                taught.append(Sample(pool.task, documents, "likelihood"))
            else:
                log.info("%s has too few reference answers, so only its metric guides the search.", pool.task.name)
        return taught

    def _pools(self, taught: Sequence[Sample], rank_by: str | None) -> list[Sample]:
        """A floor is a number on the metric's scale, and a perplexity is smooth already."""
        smoothed = {p.task: p for p in taught if not p.task.is_smooth and p.task not in self._objective.floors}
        return self._search if rank_by == "metric" else [smoothed.get(pool.task, pool) for pool in self._search]

    def _space(self, probe: Sequence[Sample]) -> Space:
        if self._stage.space == "data_flow":
            return RouteSpace(self._stage, self._bench.library, list(self._inputs), self._best)
        self._bench.progress.begin(f"{self._stage.name}: choosing the start")
        return screened_space(self._bench, self._stage, self._inputs, self._best, probe, self._objective)

    def _saved_start(self, space: Space) -> np.ndarray:
        with blaming(f"stage '{self._stage.name}' cannot start from {self._stage.start}"):
            saved = saved_step(self._stage)
            return space.alone(saved.model) if isinstance(saved, Unchanged) else space.encode(saved)

    def _can_learn(self, space: Space, taught: Sequence[Sample]) -> bool:
        is_possible = taught and space.rates.any() and self._bench.crew.is_fast
        return bool(self._stage.warm_start and is_possible and self._clock.left > 0)

    def _warm_start(self, space: Space, start: np.ndarray, taught: Sequence[Sample], title: str) -> np.ndarray | None:
        bench, objective = self._bench, self._objective
        steps = count_steps(self._stage, taught)
        if not self._can_learn(space, taught):
            return None
        clock = bench.clock(self._clock.left / 2)
        bench.progress.begin(f"{self._stage.name}: {title}", steps, "steps", clock.left)
        warm = climb(bench, space, start, Deck(taught, self._rng), objective, steps, clock, self._stage.name)
        probe = [pool.take(slice(3 * FIRST_SAMPLE[bench.device])) for pool in self._search]
        before, after = map(objective.fitness, bench.try_out([space.decode(start), space.decode(warm)], probe))
        log.info(
            "Gradient steps took the fitness from %.3f to %.3f on search documents%s.",
            before,
            after,
            ", so they are dropped" * (after < before),
        )
        return warm if after >= before and not np.array_equal(warm, start) else None

    def _front(self, finalists: Sequence[Finalist]) -> list[Finalist]:
        objective = self._objective
        allowed = [finalist for finalist in finalists if objective.standing(finalist.result)[0]]
        points = {tuple(trade_offs(self._stage, objective, f.result, f.layers)): f for f in allowed[::-1]}
        beaten = {p for p in points for other in points if other != p and all(np.greater_equal(other, p))}
        return [points[point] for point in sorted(points.keys() - beaten, reverse=True)]


def saved_step(stage: Stage) -> Step:
    """The stage of the same name in the merge that this stage starts from, or else its last."""
    assert stage.start is not None
    steps = Merge.read(stage.start).stages
    by_name = {step.name: step for step in steps}
    step = by_name.get(stage.name, steps[-1])
    while isinstance(step, Unchanged) and step.model in by_name and step.model not in (stage.models or []):
        step = by_name[step.model]
    return step
