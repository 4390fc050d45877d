"""Racing, on models whose true accuracies are known."""

import math

import numpy as np
import pytest
from test_verdict import task_of

from evomerge.fitness.objective import Objective
from evomerge.fitness.results import DocumentBatch, Evaluation, TaskResult
from evomerge.optimize.racing import is_clearly_ahead, is_mostly_noise, race
from evomerge.optimize.sampling import EpochSampler

TASK = task_of(range(192))
ALL = DocumentBatch(TASK, tuple(TASK.documents))
ROUNDS = [[ALL.take(slice(start, None, 3))] for start in range(3)]
OBJECTIVE = Objective([TASK], {})


class Coins:
    """An evaluator whose models are numbers: the chance of a right answer, or NaN."""

    def __init__(self, seed):
        self.rng, self.scored = np.random.default_rng(seed), 0

    def evaluate(self, models, batches, are_candidates=False):
        (batch,) = batches
        for chance in models:
            count = len(batch.documents)
            values = [None] * count if math.isnan(chance) else (self.rng.random(count) < chance).astype(float).tolist()
            self.scored += count
            yield Evaluation((TaskResult(batch, values, [None] * count, [[]] * count),), 0, None)


@pytest.mark.parametrize("seed", range(10))
def test_the_hopeless_stop_after_one_round_and_the_better_half_runs_to_the_end(seed):
    chances, coins = [0.1, 0.8, math.nan, 0.85, 0.75, 0.15], Coins(seed)
    results = sorted(race(coins, OBJECTIVE, chances, ROUNDS), key=lambda each: each.place)
    assert [each.rounds for each in results] == [1, 3, 1, 3, 3, 1]
    assert [each.evaluation.documents for each in results] == [64, 192, 64, 192, 192, 64]
    assert coins.scored == 12 * 64


def test_at_least_half_of_equal_models_finish_and_most_do():
    finished = [
        sum(each.rounds == 3 for each in race(Coins(seed), OBJECTIVE, [0.5] * 10, ROUNDS)) for seed in range(40)
    ]
    assert min(finished) >= 5 and np.mean(finished) > 8


def test_a_lead_is_seldom_clear_by_chance_and_nearly_always_when_it_is_large():
    def share(*chances):
        return np.mean([is_clearly_ahead(OBJECTIVE, *Coins(seed).evaluate(chances, [ALL])) for seed in range(200)])

    assert share(0.5, 0.5) < 0.15 and share(0.7, 0.5) > 0.95
    assert share(0.1, math.nan) == 1 and share(math.nan, 0.1) == share(math.nan, math.nan) == 0


def test_noise_is_told_from_real_differences():
    def share(chances):
        return np.mean([is_mostly_noise(OBJECTIVE, list(Coins(seed).evaluate(chances, [ALL]))) for seed in range(50)])

    assert share([0.5] * 8) > 0.8 and share(np.linspace(0.3, 0.7, 8)) == 0


def test_every_document_is_drawn_before_any_is_drawn_again():
    sampler = EpochSampler([ALL.take(slice(20))], np.random.default_rng(0))
    batches = [[document.family for document in sampler.next_batches(6)[0].documents] for _ in range(10)]
    drawn = [family for batch in batches for family in batch]
    assert sorted(drawn[:20]) == list(range(20)) and all(len(set(batch)) == 6 for batch in batches)
