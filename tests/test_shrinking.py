"""A depth budget, and the repair of a path."""

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from parts import engine_of, sources_of, write
from test_fit import TASKS

from evomerge.engine.requests import RepairRequest, SkipRequest
from evomerge.merge.graph import MergeGraph
from evomerge.merge.saved import Fit, Hop, LayerPath
from evomerge.optimize.spaces.orders import FixedLengthOrder


@given(depths=st.lists(st.integers(4, 9), min_size=1, max_size=3), length=st.integers(2, 3), seed=st.integers(0, 99))
def test_every_path_under_a_budget_has_its_length(depths, length, seed):
    order = FixedLengthOrder(depths, len(depths) - 1, length)
    for path in (order.path(3 * np.random.default_rng(seed).normal(size=len(order.start))), *order.cuts()):
        assert len(set(path)) == length and order.path(order.encode(path)) == path


def hidden_states(model, request):
    return [
        each[0].double() for each in model(torch.tensor([request.tokens[:-1]]), output_hidden_states=True).hidden_states
    ]


@pytest.mark.usefixtures("each_device")
def test_a_quick_repair_is_the_regression_of_what_is_skipped(tmp_path, monkeypatch):
    monkeypatch.setattr("evomerge.engine.fit.repair._OUTLIER", 1e9)
    model, inputs = tiny.load(tiny.save(tiny.make_model(layers=4), tmp_path / "a")), []
    sources = sources_of(tmp_path, "a")
    factors = engine_of(sources).fit(sources.models["a"], [], SkipRequest(TASKS[:1], 0.1, 1.0, 2, "a")).factors.tensors
    model.model.layers[0].mlp.down_proj.register_forward_pre_hook(lambda _, given: inputs.append(given[0][0].double()))
    skipped = torch.cat(
        [states[3] - states[1] for states in (hidden_states(model, each) for each in TASKS[0].requests)]
    )
    weighted = (inputs := torch.cat(inputs)) / inputs.square().mean(1, keepdim=True)
    expected = skipped.T @ weighted @ torch.linalg.inv(weighted.T @ inputs + 0.1 * (weighted.T @ inputs).diag().diag())
    left, right = (factors[f"a/0/2/mlp.down_proj.weight.{side}"].double() for side in ("left", "right"))
    assert (left @ right - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize(
    ("family", "layers"),
    [
        ("llama", (0, 1, 3)),
        ("llama", (0, 1)),
        ("llama", (0, 1, 1, 2, 3)),
        ("gpt2", (0, 2, 1, 3)),
        ("gemma2", (0, 1, 3)),
    ],
)
@pytest.mark.usefixtures("each_device")
def test_a_repaired_path_is_closer_to_its_teacher_in_stock_transformers(tmp_path, family, layers):
    teacher = tiny.load(tiny.save(tiny.make_model(family, layers=4), tmp_path / "a"))
    sources, path = sources_of(tmp_path, "a"), LayerPath(name="cut", ends="a", path=[Hop("a", each) for each in layers])
    request, models = RepairRequest(TASKS, ridge=0.1, focus=1.0), [sources.models["a"]] * 2
    factors, _ = engine_of(sources).fit(MergeGraph.of(sources, [path]).result, models, request)

    def error(name, stage):
        model = tiny.load(write(sources, tmp_path / name, stage))
        return sum(
            (hidden_states(model, r)[-1] - hidden_states(teacher, r)[-1]).square().sum() for r in TASKS[0].requests
        )

    repaired = path.model_copy(update={"fit": Fit(teachers={}).with_factors(factors)})
    assert error("repaired", repaired) < (1 if family == "gemma2" else 0.8) * error("cut", path)


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_the_idle_layers_are_cut_and_the_result_stands_beside_the_full_depth(tmp_path, search, cli, family):
    model = tiny.make_model(family, layers=6)
    for name, parameter in model.named_parameters():
        if (".1." in name or ".4." in name) and any(
            part in name for part in ("o_proj", "down_proj", "dense.", "4h_to_h")
        ):
            parameter *= 0.02
    tiny.save(model, tmp_path / "a"), tiny.save(tiny.perturbed(model, 0.001, 1), tmp_path / "b")
    tiny.write_task(tmp_path, "prose", "loglikelihood_rolling", tiny.rows_written_by(model, 150))
    stages = [
        {"name": "blend", "space": "parameters", "warm_start": False, "candidates": 3},
        {"name": "cut", "space": "data_flow", "models": ["blend"], "max_layers": 4, "candidates": 60, "warm_start": 2},
    ]
    run = search(tiny.write_recipe(tmp_path, "ab", ["prose"], stages=stages))
    assert [hop[1] for hop in run.merge["stages"][1]["path"]] == [0, 2, 3, 5] and run.merge["format"] == 2
    assert {line["layers"] for line in run.history if line["stage"] == "cut"} == {4}
    assert "blend, at full depth" in [rival["name"] for rival in run.result["holdout"]["rivals"]]
    cli("apply", run.folder, "--out", tmp_path / "rebuilt")
    assert (tmp_path / "rebuilt" / "model.safetensors").read_bytes() == run.weights
    assert tiny.load(tmp_path / "rebuilt").generate(torch.tensor([[2, 3]]), max_new_tokens=3).shape[1] > 2
