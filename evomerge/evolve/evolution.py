"""The optimiser's loop: ask, score, tell, until the budget is spent or nothing improves."""

import math
import sys
from collections.abc import Sequence
from itertools import count

import numpy as np

from evomerge.evolve.documents import FIRST_SAMPLE, ROUND, Deck, in_rounds
from evomerge.evolve.optimizer import Outcome, Setup, default_population
from evomerge.evolve.optimizers import OPTIMIZERS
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
        population = stage.population or default_population(chart.dimensions) * (2 if stage.keeps_a_front else 1)
        pace = stage.pace or (_PACE_OF_CHOICES if space.has_discrete_genes else 1.0)

        def landmarks() -> list[np.ndarray]:
            return [chart.nearest(genes) for genes in space.corners().values()]

        self._optimizer = OPTIMIZERS[stage.optimizer](Setup(chart.dimensions, population, pace, landmarks, rng))
        self._deck = Deck(pools, rng)
        self._size = float(sample_size(stage, bench.device))
        self._is_adaptive = stage.documents is None and not self._stage.keeps_a_front
        whole = all(len(pool.documents) <= self._size for pool in pools)
        self._fixed = self._deck.deal(int(self._size)) if whole or self._stage.keeps_a_front else None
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
        if self._stage.keeps_a_front and favourites:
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
        first, finished, outcomes = self.candidates, dict[int, Finished](), dict[int, Outcome]()
        for each in race(self._bench.evaluator, self._objective, models, rounds):
            layers = len(models[each.place].layers)
            finished[each.place], outcomes[each.place] = each, self._outcome(each, layers)
            self._rank(generation, outcomes[each.place], points[each.place], is_complete=each.rounds == len(rounds))
            self._record(generation, first + each.place, each.result, outcomes[each.place], layers)
            self._bench.forecast.observe(each.result.seconds, sum(len(sample.documents) for sample in samples))
            if clock.left <= 0:
                break
        self._bench.keeper.end_generation()
        if len(finished) < len(points):
            return False
        self._optimizer.tell([outcomes[place] for place in range(len(models))])
        self._bench.keep_best(self._space.decode(self._chart.genes(self._optimizer.favourites()[0])))
        survivors = [each.result for each in finished.values() if each.rounds == len(rounds)]
        if self._is_adaptive and is_mostly_noise(self._objective, survivors):
            self._size = min(self._size * _GROWTH, FIRST_SAMPLE[self._bench.device] * _MOST_GROWTH)
        return True

    def _rank(self, generation: int, outcome: Outcome, point: np.ndarray, is_complete: bool) -> None:
        if generation not in self._leaders or outcome.rank_key > self._leaders[generation][0]:
            self._leaders[generation] = outcome.rank_key, point.copy()  # a view would keep the whole generation
        if is_complete:
            self._best = max(self._best, outcome.rank_key[1])

    def _record(self, generation: int, number: int, result: Result, outcome: Outcome, layers: int) -> None:
        line = {
            "stage": self._stage.name,
            "candidate": number,
            "generation": generation,
            "fitness": outcome.rank_key[1],
            "scores": result.scores,
            "ranked_by": {marks.sample.task.name: marks.sample.by for marks in result.marks},
            "cut_off": result.cut_off,
            "documents": result.documents,
            "layers": layers,
            "elapsed": self._bench.elapsed,
            "seconds": round(result.seconds, 5),
            "merge_seconds": result.merge_seconds and round(result.merge_seconds, 5),
        }
        self.candidates += 1
        self._bench.keeper.record(line)
        self._bench.progress.advance(self._best)

    def _outcome(self, each: Finished, layers: int) -> Outcome:
        fitness = self._objective.fitness(each.result)
        objectives = trade_offs(self._stage, self._objective, each.result, layers)
        rounds = each.rounds if math.isfinite(fitness) else 0
        return Outcome((rounds, fitness), objectives, self._objective.shortfall(each.result))

    def _model(self, point: np.ndarray) -> Model:
        return self._bench.library.resolve(self._space.decode(self._chart.genes(point)))

    def _measure(self, point: np.ndarray) -> float:
        return self._objective.fitness(next(self._bench.evaluator.run([self._model(point)], self._yardstick)))


def sample_size(stage: Stage, device: str) -> int:
    """Documents per task in the first generation."""
    if stage.documents is None:
        return FIRST_SAMPLE[device] * (_MOST_GROWTH if stage.keeps_a_front else 1)
    return 2**40 if isinstance(stage.documents, str) else stage.documents


def trade_offs(stage: Stage, objective: Objective, result: Result, layers: int) -> list[float]:
    """What a Pareto front is drawn over: each task that has a weight and, in data flow, shortness."""
    merits = [objective.merit(marks) for marks in result.marks if marks.sample.task.settings.weight]
    return [*merits, -layers] if stage.space == "data_flow" else merits
