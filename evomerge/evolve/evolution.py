"""The optimiser's loop: ask, score, tell, until the budget is spent or nothing improves."""

import math
import sys
from collections.abc import Sequence
from itertools import count

import numpy as np

from evomerge.evolve.documents import FIRST_SAMPLE, ROUND, Deck, in_rounds
from evomerge.evolve.optimizers import OPTIMIZERS, Outcome, Setup, default_population
from evomerge.evolve.racing import Finished, is_mostly_noise, race
from evomerge.evolve.settings import Stage
from evomerge.evolve.space import Chart, Space
from evomerge.evolve.workbench import Clock, Workbench
from evomerge.fitness.marks import Result, Sample
from evomerge.fitness.objective import Objective
from evomerge.merge.terms import Model

_GROWTH, _MOST_GROWTH = 1.2, 3
CHECK_EVERY = 3  # generations, in a stage with no budget
_LEAST_GAIN = 0.002
_MOST_GENERATIONS = 300  # likewise
_PACE_OF_CHOICES = 0.6  # at full pace, chance carries most genes past their thresholds before the evidence is in
_LEADERS, _FINALISTS = 4, 2


class Evolution:
    def __init__(
        self,
        bench: Workbench,
        stage: Stage,
        space: Space,
        chart: Chart,
        pools: Sequence[Sample],
        objective: Objective,
        rng: np.random.Generator,
    ) -> None:
        self._bench, self._stage, self._space, self._chart, self._objective = bench, stage, space, chart, objective
        population = stage.population or default_population(chart.dimensions) * (2 if stage.optimizer == "nsga2" else 1)
        pace = _PACE_OF_CHOICES if space.has_discrete_genes else 1.0
        landmarks = [chart.nearest(genes) for genes in space.corners().values()]
        self._optimizer = OPTIMIZERS[stage.optimizer](Setup(chart.dimensions, population, pace, landmarks, rng))
        self._deck = Deck(pools, rng)
        self._size = float(sample_size(stage, bench.device))
        self._is_adaptive = stage.documents is None and not self._optimizer.needs_fixed_documents
        whole = all(len(pool.documents) <= self._size for pool in pools)
        self._fixed = self._deck.deal(int(self._size)) if whole or self._optimizer.needs_fixed_documents else None
        self._yardstick = self._fixed or self._deck.deal(int(self._size * (_MOST_GROWTH + 1)))
        self._leaders: dict[int, tuple[tuple[int, float], np.ndarray]] = {}  # the best of each generation
        self.candidates, self._best = 0, -math.inf

    def run(self, clock: Clock, patience: int) -> list[np.ndarray]:
        """The finalists' genes, the most promising first."""
        stage, origin = self._stage, np.zeros(self._chart.dimensions)
        record = -math.inf if stage.has_budget else self._measure(origin)
        checkpoint, checks_without_gain = origin, 0
        for generation in count():
            if self.candidates == stage.candidates or clock.left <= 0 or not self._generation(generation, clock):
                break
            if not stage.has_budget and generation % CHECK_EVERY == CHECK_EVERY - 1:
                point = self._optimizer.favourites()[0]
                fitness = self._measure(point)
                checks_without_gain = 0 if fitness > record + _LEAST_GAIN else checks_without_gain + 1
                record, checkpoint = max((record, checkpoint), (fitness, point), key=lambda pair: pair[0])
                if checks_without_gain == patience or generation >= _MOST_GENERATIONS:
                    break
        return [self._chart.genes(point) for point in self._play_off(checkpoint)]

    def _play_off(self, checkpoint: np.ndarray) -> list[np.ndarray]:
        """The few best of the likely points, on one large sample of search documents."""
        favourites, leaders = self._optimizer.favourites(), list(self._leaders.values())
        if self._optimizer.needs_fixed_documents and favourites:
            return favourites
        if self._fixed:
            return [*favourites[:1], *(point for _, point in sorted(leaders, key=lambda pair: pair[0])[-1:])]
        # Fitness on different samples cannot be compared, so the latest leaders stand for the best.
        points = [
            *favourites,
            *(point for _, point in leaders[-_LEADERS:]),
            *([checkpoint] if checkpoint.any() else []),
        ]
        entrants = {self._model(point): point for point in points}
        fitness = map(self._objective.fitness, self._bench.evaluator.run(list(entrants), self._yardstick))
        ranked = sorted(zip(fitness, entrants.values(), strict=True), key=lambda pair: -pair[0])
        return [point for _, point in ranked[:_FINALISTS]]

    def _generation(self, generation: int, clock: Clock) -> bool:
        """Returns whether the whole generation was scored."""
        points = self._optimizer.ask()
        models = [self._model(point) for point in points[: (self._stage.candidates or sys.maxsize) - self.candidates]]
        samples = self._fixed or self._deck.deal(int(self._size))
        rounds = in_rounds(samples, ROUND[self._bench.device]) if self._is_adaptive and len(models) > 2 else [samples]
        first, finished = self.candidates, dict[int, Finished]()
        for each in race(self._bench.evaluator, self._objective, models, rounds):
            finished[each.place] = each
            self._record(generation, first + each.place, each, len(rounds), points[each.place], models[each.place])
            self._bench.forecast.observe(each.result.seconds, sum(len(sample.documents) for sample in samples))
            if clock.left <= 0:
                break
        if len(finished) < len(points):
            return False
        self._optimizer.tell([self._outcome(finished[place], model) for place, model in enumerate(models)])
        self._bench.keep_best(self._space.decode(self._chart.genes(self._optimizer.favourites()[0])))
        survivors = [each.result for each in finished.values() if each.rounds == len(rounds)]
        if self._is_adaptive and is_mostly_noise(self._objective, survivors):
            self._size = min(self._size * _GROWTH, FIRST_SAMPLE[self._bench.device] * _MOST_GROWTH)
        return True

    def _record(
        self, generation: int, number: int, each: Finished, rounds: int, point: np.ndarray, model: Model
    ) -> None:
        result, key = each.result, self._outcome(each, model).rank_key
        if generation not in self._leaders or key > self._leaders[generation][0]:
            self._leaders[generation] = key, point.copy()  # not a view, which would keep the whole generation
        if each.rounds == rounds:
            self._best = max(self._best, key[1])
        line = {
            "stage": self._stage.name,
            "candidate": number,
            "generation": generation,
            "fitness": key[1],
            "scores": result.scores,
            "ranked_by": {marks.sample.task.name: marks.sample.by for marks in result.marks},
            "cut_off": result.cut_off,
            "documents": result.documents,
            "layers": len(model.layers),
            "seconds": round(result.seconds, 5),
            "merge_seconds": result.merge_seconds and round(result.merge_seconds, 5),
        }
        self.candidates += 1
        self._bench.keeper.record(line)
        self._bench.progress.advance(self._best)

    def _outcome(self, each: Finished, model: Model) -> Outcome:
        fitness = self._objective.fitness(each.result)
        objectives = trade_offs(self._stage, self._objective, each.result, model)
        rounds = each.rounds if math.isfinite(fitness) else 0
        return Outcome((rounds, fitness), objectives, self._objective.shortfall(each.result))

    def _model(self, point: np.ndarray) -> Model:
        return self._bench.library.resolve(self._space.decode(self._chart.genes(point)))

    def _measure(self, point: np.ndarray) -> float:
        return self._objective.fitness(next(self._bench.evaluator.run([self._model(point)], self._yardstick)))


def sample_size(stage: Stage, device: str) -> int:
    """Documents per task in the first generation."""
    if stage.documents is None:
        return FIRST_SAMPLE[device] * (_MOST_GROWTH if stage.optimizer == "nsga2" else 1)
    return 2**40 if isinstance(stage.documents, str) else stage.documents


def trade_offs(stage: Stage, objective: Objective, result: Result, model: Model) -> list[float]:
    """What a Pareto front is drawn over: each task that has a weight and, in data flow, shortness."""
    merits = [objective.merit(marks) for marks in result.marks if marks.sample.task.settings.weight]
    return [*merits, -len(model.layers)] if stage.space == "data_flow" else merits
