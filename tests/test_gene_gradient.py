"""Each space's gradient with respect to its genes, against finite differences of the likelihood."""

import numpy as np
import pytest
from parts import engine_of, run_model, sources_of
from test_engine import requests

from evomerge.engine.requests import GradientRequest
from evomerge.merge.graph import MergeGraph
from evomerge.optimize.spaces import SPACES
from evomerge.optimize.stage import Stage

BLEND = {"space": "parameters", "method": "task_arithmetic"}


@pytest.mark.parametrize(
    "keys",
    [
        BLEND | {"genes": "model"},
        BLEND | {"genes": "tensor"},
        BLEND | {"genes": 2, "smooth": True},
        BLEND | {"genes": "layer", "filters": ["mlp"]},
        BLEND | {"genes": "layer", "method": "dare_linear"},
        {"space": "data_flow", "order": "aligned", "scaling": "matrix"},
        {"space": "data_flow", "order": "aligned", "scaling": "neural"},
        {"space": "data_flow", "order": "stacked", "scaling": "matrix"},
    ],
    ids=lambda keys: " ".join(map(str, keys.values())),
)
def test_the_gradient_predicts_the_change_along_random_directions(planted, keys):
    sources, rng = sources_of(planted, "base", "a", "b"), np.random.default_rng(0)
    graph, engine, asked = MergeGraph.of(sources), engine_of(sources), requests(6)[0]
    space = SPACES[keys["space"]].of(Stage(name="x", warm_start=True, **keys), graph, ["a", "b"], "a", seed=0)

    def model(genes):
        return graph.resolve(space.decode(genes))

    def likelihood(genes):
        return sum(response.value for response in run_model(engine, model(genes), asked))

    def direction():
        return space.learning_rates * rng.normal(size=len(space.start))

    genes = space.start + direction()
    gradient = engine.gradient(model(genes), GradientRequest(asked, lambda sums: (sums.sum(), np.ones(len(sums)))))
    steps = [direction() / 10 for _ in range(4)]
    measured = [(likelihood(genes + step) - likelihood(genes - step)) / 2 for step in steps]
    largest = np.abs(measured).max()
    assert largest > 1e-3
    np.testing.assert_allclose(np.array(steps) @ space.gene_gradient(genes, gradient), measured, atol=0.03 * largest)
