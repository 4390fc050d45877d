"""The evolution phase: ask the optimiser, score, tell, until the budget is spent or nothing improves."""

import logging
import math
import sys
from collections.abc import Sequence
from dataclasses import replace
from itertools import count

import numpy as np

from evomerge.fitness.results import DocumentBatch, Evaluation
from evomerge.optimize.optimizer import CandidateScore, OptimizerConfig
from evomerge.optimize.optimizers import OPTIMIZERS
from evomerge.optimize.phases.base import Phase, Work
from evomerge.optimize.phases.warm_start import can_take_gradient_steps
from evomerge.optimize.racing import RaceResult, is_mostly_noise, race
from evomerge.optimize.sampling import FIRST_SAMPLE, SampleSchedule, first_sample_size
from evomerge.optimize.state import StageState
from evomerge.runtime.sharding import DEVICES

log = logging.getLogger(__name__)

_CHECK_EVERY = 3  # generations, in a stage with no budget
_MIN_GAIN, _MIN_GAIN_ON_A_FIT = 0.002, 0.05  # the gradient steps that follow a fit make up for less than that
_MAX_GENERATIONS = 300  # likewise
_LEADERS, _FINALISTS = 4, 2
_USUAL_POPULATION = 10


class Evolve(Phase):
    """Runs the optimiser around the warm start or the start, and sets the state's `finds`."""

    def __call__(self, state: StageState) -> StageState:
        # Gradient steps follow the evolution of a fit, and need time too.
        budget = state.budget.part(1 / 2) if state.taught and self.stage.warm_start else state.budget
        evolution, stage = _Evolution(self, replace(state, budget=budget)), self.stage
        title = f"{stage.name}: evolving with {stage.optimizer}"
        self.callback.on_phase_begin(title, stage.candidates, "candidates", budget.left)
        finds = tuple(("the optimiser's find", genes) for genes in evolution.run())
        if finds:  # later phases score these two anyway
            origin = state.start if state.warm_genes is None else state.warm_genes
            models = [state.graph.as_written(state.space.decode(genes)) for genes in (origin, finds[0][1])]
            before, after = self.evaluator.evaluate(models, state.selection_documents)
            self.report_gain(state, "Evolution", before, after, "selection")
        return replace(state, finds=finds, num_candidates=evolution.candidates)

    def work(self, search: Sequence[DocumentBatch], selection: Sequence[DocumentBatch]) -> Work:
        stage = self.stage
        documents = sum(min(len(pool.documents), first_sample_size(stage, self.device)) for pool in search)
        usual = math.inf if stage.minutes else _CHECK_EVERY * _USUAL_POPULATION * (1 if stage.warm_start else 6)
        return Work(ranked=(stage.candidates or usual) * documents, is_open_ended=not stage.has_budget)


class _Evolution:
    """Runs the optimiser once. A point is a vector in the subspace, where one unit is one σ."""

    def __init__(self, phase: Evolve, state: StageState) -> None:
        self._phase, self._stage, self._callback, self._state = phase, phase.stage, phase.callback, state
        stage, space, kind = phase.stage, state.space, OPTIMIZERS[phase.stage.optimizer]
        self._subspace = subspace = space.subspace(state.start, state.warm_genes, can_take_gradient_steps(stage, state))
        # What a warm start has left to gain lies in the difference between the likelihood and the metric.
        only_refines = space.starts_refined or (state.warm_genes is not None and not space.has_discrete_genes)
        self._min_gain = _MIN_GAIN_ON_A_FIT if space.starts_refined and stage.warm_start else _MIN_GAIN
        self._patience = 1 if only_refines else 3

        def initial_points() -> list[np.ndarray]:
            return [subspace.nearest(genes) for genes in (*state.other_starts, *space.single_model_genes().values())]

        population = stage.population or kind.default_population(subspace.dimensions)
        if phase.device == "cuda" and not stage.population:  # a GPU takes whole candidates when they generate
            population = DEVICES * max(1, round(population / DEVICES))
        pace = stage.pace or space.default_pace
        self._optimizer = kind(OptimizerConfig(subspace.dimensions, population, pace, initial_points, state.rng))
        pools = state.ranking_pools(stage.rank_by or ("metric" if only_refines else None))
        if space.starts_refined and stage.documents is None:  # racing would merge each candidate several times
            stage = stage.model_copy(update={"documents": 2 * FIRST_SAMPLE[phase.device]})
        self._samples = SampleSchedule(stage, pools, phase.device, state.rng)
        self._leaders: dict[int, tuple[tuple[int, float], np.ndarray]] = {}  # the best of each generation
        self.candidates, self._best = 0, -math.inf

    def run(self) -> list[np.ndarray]:
        """Returns the genes that deserve a place in the final, the most promising first."""
        stage, origin = self._stage, np.zeros(self._subspace.dimensions)
        is_checked = not (stage.has_budget and self._samples.is_fixed)
        record = self._check(origin) if is_checked else -math.inf
        if not stage.has_budget and not self._optimizer.keeps_a_front and self._is_nearly_perfect(origin):
            log.info("The start is too close to a perfect score for evolution to improve it.")
            return []
        checkpoint, checks_without_gain = origin, 0
        for generation in count():
            if self.candidates == stage.candidates or self._state.budget.left <= 0 or not self._generation(generation):
                break
            # With a budget, checks serve only the report, and so grow rare: after 2, 4, 8 ... generations.
            if is_checked and stage.has_budget and generation and (generation + 1).bit_count() == 1:
                self._check(self._optimizer.best_solutions()[0])
            if not stage.has_budget and generation % _CHECK_EVERY == _CHECK_EVERY - 1:
                point = self._optimizer.best_solutions()[0]
                fitness = self._check(point)
                checks_without_gain = 0 if fitness > record + self._min_gain else checks_without_gain + 1
                record, checkpoint = max((record, checkpoint), (fitness, point), key=lambda pair: pair[0])
                if checks_without_gain == self._patience or generation >= _MAX_GENERATIONS:
                    break
        return [self._subspace.genes(point) for point in self._best_points(checkpoint)]

    def _best_points(self, checkpoint: np.ndarray) -> list[np.ndarray]:
        solutions, leaders = self._optimizer.best_solutions(), list(self._leaders.values())
        if self._optimizer.keeps_a_front and solutions:
            return solutions
        if self._samples.is_fixed:
            return [*solutions[:1], *(point for _, point in sorted(leaders, key=lambda pair: pair[0])[-1:])]
        # Fitness on different samples cannot be compared, so the latest leaders meet on the validation batches.
        points = [*solutions, *(point for _, point in leaders[-_LEADERS:]), *([checkpoint] if checkpoint.any() else [])]
        distinct = list({self._state.model(self._subspace.genes(point)): point for point in points}.values())
        ranked = sorted(zip(self._validate(distinct), distinct, strict=True), key=lambda pair: -pair[0])
        return [point for _, point in ranked[:_FINALISTS]]

    def _generation(self, generation: int) -> bool:
        """Scores one generation, and returns whether the budget lasted for all of it."""
        state, points = self._state, self._optimizer.ask()
        allowed = (self._stage.candidates or sys.maxsize) - self.candidates
        models = [state.model(self._subspace.genes(point)) for point in points[:allowed]]
        rounds = self._samples.next_rounds(len(models))
        documents = sum(len(batch.documents) for batches in rounds for batch in batches)
        first, results, scores = self.candidates, list[RaceResult](), dict[int, CandidateScore]()
        for each in race(self._phase.evaluator, state.objective, models, rounds):
            layers = len(models[each.place].layers)
            results.append(each)
            scores[each.place] = score = self._score(each, layers)
            if generation not in self._leaders or score.rank_key > self._leaders[generation][0]:
                self._leaders[generation] = score.rank_key, points[each.place].copy()  # a view would keep all points
            if each.rounds == len(rounds):
                self._best = max(self._best, score.rank_key[1])
            self.candidates += 1
            self._callback.on_candidate(self._line(generation, first + each.place, each.evaluation, layers))
            self._callback.on_progress(self._best)
            self._callback.on_work(each.evaluation.seconds, documents)
            if state.budget.left <= 0:
                break
        self._callback.on_generation_end()
        if len(results) < len(points):
            return False
        self._optimizer.tell([scores[place] for place in range(len(models))])
        self._phase.report_best(state, self._subspace.genes(self._optimizer.best_solutions()[0]))
        survivors = [each.evaluation for each in results if each.rounds == len(rounds)]
        if self._samples.is_adaptive and is_mostly_noise(state.objective, survivors):
            self._samples.grow()
        return True

    def _score(self, result: RaceResult, layers: int) -> CandidateScore:
        objective, evaluation = self._state.objective, result.evaluation
        fitness = objective.fitness(evaluation)
        objectives = self._state.space.objectives(objective, evaluation, layers)
        rounds = result.rounds if math.isfinite(fitness) else 0
        return CandidateScore((rounds, fitness), objectives, objective.shortfall(evaluation))

    def _line(self, generation: int, number: int, evaluation: Evaluation, layers: int) -> dict[str, object]:
        return {
            "stage": self._stage.name,
            "candidate": number,
            "generation": generation,
            "fitness": self._state.objective.fitness(evaluation),
            "scores": evaluation.scores,
            "ranked_by": {result.batch.task.name: result.batch.by for result in evaluation.tasks},
            "cut_off": evaluation.cut_off,
            "documents": evaluation.documents,
            "layers": layers,
            "elapsed": round(self._state.budget.elapsed, 2),
            "seconds": round(evaluation.seconds, 5),
            "merge_seconds": evaluation.merge_seconds and round(evaluation.merge_seconds, 5),
        }

    def _check(self, point: np.ndarray) -> float:
        """Returns and records a point's fitness on the validation documents, which stay the same."""
        (fitness,) = self._validate([point])
        self._callback.on_comparison({"stage": self._stage.name, "candidates": self.candidates, "fitness": fitness})
        return fitness

    def _is_nearly_perfect(self, point: np.ndarray) -> bool:
        (evaluation,) = self._phase.evaluate(self._state, [self._subspace.genes(point)], self._samples.validation)
        return self._state.objective.headroom(evaluation) <= self._min_gain

    def _validate(self, points: Sequence[np.ndarray]) -> list[float]:
        evaluations = self._phase.evaluate(self._state, map(self._subspace.genes, points), self._samples.validation)
        return [self._state.objective.fitness(each) for each in evaluations]
