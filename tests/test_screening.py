"""The screening phase, on a fitness that is a known formula of the merge weights."""

import numpy as np
import pytest
import tiny
from parts import sources_of
from test_verdict import task_of

from evomerge.fitness.objective import Objective
from evomerge.fitness.results import DocumentBatch, Evaluation, TaskResult
from evomerge.merge.graph import MergeGraph
from evomerge.optimize.callbacks import Callback
from evomerge.optimize.phases.screen import Screen
from evomerge.optimize.spaces.parameters import ParameterSpace
from evomerge.optimize.stage import Stage
from evomerge.optimize.state import StageState

STAGE = Stage(name="blend", space="parameters", method="task_arithmetic", genes="model", warm_start=True)
TASK = task_of(range(48))
BATCH = DocumentBatch(TASK, tuple(TASK.documents))


def evaluation_of(score):
    return Evaluation((TaskResult(BATCH, [score] * 48, [None] * 48, [[]] * 48),), 0, None)


def weights_of(space, genes):
    return {name: parameters["weight"] for name, parameters in space.decode(genes).models.items()}


@pytest.fixture
def screened(tmp_path, monkeypatch):
    """Screens `a`, which is the best input, and `b`. Returns the state before and after."""
    for seed, name in enumerate(["base", "a", "b"]):
        tiny.save(tiny.make_model(seed=seed), tmp_path / name)
    graph = MergeGraph.of(sources_of(tmp_path, "base", "a", "b"))

    def screen(formula):
        def evaluate(_, state, points, batches):
            return [evaluation_of(formula(**{"b": 0.0} | weights_of(state.space, genes))) for genes in points]

        monkeypatch.setattr(Screen, "evaluate", evaluate)
        inputs = {"a": evaluation_of(formula(1, 0)), "b": evaluation_of(formula(0, 1))}
        space = ParameterSpace.of(STAGE, graph, ["a", "b"], "a", seed=0)
        before = StageState(
            graph=graph, search_documents=[BATCH], selection_documents=[BATCH], baselines=inputs, inputs=inputs,
            best_input="a", objective=Objective([TASK], {}), rng=None, budget=None, supports_gradients=True,
            space=space, start=space.start,
        )  # fmt: skip
        return before, Screen(STAGE, None, Callback(), "cpu")(before)

    return screen


def test_an_input_that_helps_starts_at_the_usual_weight(screened):
    before, after = screened(lambda a, b: 0.4 * min(a, 0.5) + 0.1 * b)
    assert weights_of(after.space, after.start) == weights_of(before.space, before.start) == {"a": 0.5, "b": 0.5}


def test_an_input_that_only_harms_is_left_out_and_the_earlier_state_is_unchanged(screened):
    before, after = screened(lambda a, b: 0.5 * a - 10 * b)
    assert weights_of(after.space, after.start).keys() == {"a"}
    assert weights_of(before.space, before.start) == {"a": 0.5, "b": 0.5}


def test_an_input_that_does_nothing_starts_near_zero(screened):
    _, after = screened(lambda a, b: min(a, 0.5))
    assert weights_of(after.space, after.start) == pytest.approx({"a": 0.5, "b": 0}, abs=0.002)


def test_an_input_that_helps_only_a_little_at_a_time_gets_small_steps(screened):
    before, after = screened(lambda a, b: min(a, 0.5) + b - 5 * b * b)
    assert weights_of(after.space, after.start) == {"a": 0.5, "b": 0.1}
    np.testing.assert_allclose(after.space.learning_rates / before.space.learning_rates, [1, 0.2])


def test_skills_that_need_their_full_weight_get_a_larger_start(screened):
    _, after = screened(lambda a, b: 0.5 * (a > 0.9) + 0.01 * b + 0.3 * (b > 0.9))
    assert weights_of(after.space, after.start) == {"a": 1.0, "b": 1.0}
