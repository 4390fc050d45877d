"""A depth budget, and the repair of a path."""

from types import SimpleNamespace

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from parts import engine_of, sources_of, write
from test_fit import TASKS, save_sources

from evomerge.checkpoint.tensors import TensorKey
from evomerge.commands.prepare import prepare
from evomerge.engine.fit.activations import add_gram
from evomerge.engine.native.layerwise_model import LayerwiseModel
from evomerge.engine.requests import RepairRequest, SkipRequest
from evomerge.errors import InputError
from evomerge.merge.factors import Factors
from evomerge.merge.graph import MergeGraph
from evomerge.merge.saved import Fit, Hop, LayerPath
from evomerge.optimize.phases.repair import Repair
from evomerge.optimize.pipeline import Pipeline
from evomerge.optimize.spaces.orders import FixedLengthOrder
from evomerge.recipe.loading import open_recipe
from evomerge.runtime.options import Options


@given(depths=st.lists(st.integers(4, 9), min_size=1, max_size=3), length=st.integers(2, 3), seed=st.integers(0, 99))
def test_every_path_under_a_budget_has_its_length(depths, length, seed):
    order = FixedLengthOrder(depths, len(depths) - 1, [length])
    for path in (order.path(3 * np.random.default_rng(seed).normal(size=len(order.start))), order.path(order.start)):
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
        ("bloom", (0, 1, 3)),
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

    repaired = path.model_copy(update={"fit": fit_of(factors)})
    assert error("repaired", repaired) < (1 if family == "gemma2" else 0.8) * error("cut", path)


@pytest.mark.parametrize(
    ("family", "role"),
    [("qwen2", "self_attn.v_proj"), ("gpt2", "attn.c_attn"), ("bloom", "self_attention.query_key_value")],
)
def test_a_repaired_matrix_is_the_regression_of_each_teachers_outputs(tmp_path, family, role):
    save_sources(tmp_path, family)
    sources, path = sources_of(tmp_path, "base", "a", "b"), LayerPath(name="cut", ends="a", path=[Hop("base", 0)])
    request, teachers = RepairRequest(TASKS, ridge=0.1, focus=1.0), [sources.models[name] for name in "ab"]
    factors = engine_of(sources).fit(MergeGraph.of(sources, [path]).result, teachers, request).factors.tensors

    def inputs_and_outputs(folder, task):
        model, seen = tiny.load(folder), []
        module = next(each for name, each in model.named_modules() if name.endswith(f".0.{role}"))
        module.register_forward_hook(lambda _, given, output: seen.append((given[0][0].double(), output[0].double())))
        for each in task.requests:
            model(torch.tensor([each.tokens[:-1]]))
        return map(torch.cat, zip(*seen, strict=True))

    gram, products, cut = 0, 0, write(sources, tmp_path / "cut", path)
    for name, task in zip("ab", TASKS, strict=True):
        (inputs, outputs), (_, wanted) = inputs_and_outputs(cut, task), inputs_and_outputs(tmp_path / name, task)
        weighted = task.weight / len(inputs) * inputs / inputs.square().mean(1, keepdim=True)
        gram, products = gram + weighted.T @ inputs, products + (wanted - outputs).T @ weighted
    expected = products @ torch.linalg.inv(gram + 0.1 * gram.diag().diag())
    left, right = (factors[f"{TensorKey(0, role + '.weight')}.{side}"].double() for side in ("left", "right"))
    assert (left @ right - (expected.T if family == "gpt2" else expected)).norm() < 0.01 * expected.norm()


@given(width=st.integers(1, 900), seed=st.integers(0, 99))
def test_a_gram_matrix_in_blocks_is_the_plain_product(width, seed):
    rows, total = torch.randn(2, 5, width, generator=torch.Generator().manual_seed(seed)), torch.zeros(width, width)
    for batch in rows:
        add_gram(total, batch)
    torch.testing.assert_close(total, rows.flatten(0, 1).T @ rows.flatten(0, 1), rtol=0.02, atol=0.2)


def test_a_repair_does_not_try_to_build_an_attention_sink(tmp_path):
    model = tiny.make_model(layers=4)
    # One neuron of layer 1 fires for one token alone, and writes a huge state.
    sink, mlp = TASKS[0].requests[0].tokens[0], model.model.layers[1].mlp
    model.model.embed_tokens.weight[sink, 0] = 15
    mlp.gate_proj.weight[0], mlp.up_proj.weight[0] = (torch.eye(32)[0].clone() for _ in range(2))
    mlp.gate_proj.weight[0] *= 3
    mlp.down_proj.weight[:, 0] *= 30
    sizes = hidden_states(model, TASKS[0].requests[0])[2].norm(dim=1)
    assert sizes[0] > 50 * sizes.median()
    tiny.save(model, tmp_path / "a")
    sources, path = sources_of(tmp_path, "a"), LayerPath(name="cut", ends="a", path=[Hop("a", n) for n in (0, 2, 3)])
    request, models = RepairRequest(TASKS, ridge=0.1, focus=1.0), [sources.models["a"]] * 2
    factors, _ = engine_of(sources).fit(MergeGraph.of(sources, [path]).result, models, request)
    repaired = tiny.load(write(sources, tmp_path / "out", path.model_copy(update={"fit": fit_of(factors)})))
    assert hidden_states(repaired, TASKS[0].requests[0])[1][0].norm() < 4 * sizes.median()


@pytest.mark.usefixtures("each_device")
def test_paths_with_quick_repairs_share_their_first_layers(tmp_path, monkeypatch):
    tiny.save(tiny.make_model(layers=5), tmp_path / "a")
    sources, calls, run_layer = sources_of(tmp_path, "a"), [], LayerwiseModel.run_layer
    engine, role = engine_of(sources), "mlp.down_proj.weight"
    sides = {"left": torch.full((32, 1), 0.1).bfloat16(), "right": torch.full((1, 48), 0.1).bfloat16()}
    fit = fit_of(Factors({f"{TensorKey(2, role)}.{side}": each for side, each in sides.items()}))
    paths = [LayerPath(name="cut", ends="a", path=[Hop("a", n) for n in (0, 1, 2, last)], fit=fit) for last in (3, 4)]
    models, shards = [MergeGraph.of(sources, [path]).result for path in paths], [TASKS[0].requests]
    alone = [output.responses for model in models for output in engine.run([model], shards)]
    monkeypatch.setattr(LayerwiseModel, "run_layer", lambda *given: calls.append(1) or run_layer(*given))
    assert [output.responses for output in engine.run(models, shards)] == alone and len(calls) == 3 + 2


def fit_of(factors):
    return Fit(teachers={}).with_factors(factors)


def test_a_step_of_a_path_may_blend_in_the_next_layer(tmp_path):
    layers = tiny.load(tiny.save(tiny.make_model(), tmp_path / "a")).model.layers
    sources, hops = sources_of(tmp_path, "a"), [Hop("a", 0), Hop("a", 2)]
    path = LayerPath(name="cut", ends="a", path=hops, blend_next={0: 0.25})
    written = tiny.load(write(sources, tmp_path / "out", path)).model.layers
    for ours, first, second in zip(*(each.parameters() for each in (written[0], *layers[:2])), strict=True):
        torch.testing.assert_close(ours, 0.75 * first + 0.25 * second)
    assert b"format: 2" in MergeGraph.of(sources, [path]).to_saved().files()["merge.yaml"]
    with pytest.raises(InputError, match="follows layer 2"):
        MergeGraph.of(sources, [LayerPath(name="cut", ends="a", path=hops, blend_next={1: 0.25})])


def test_a_planted_blend_of_neighbours_is_found_without_a_repair(tmp_path, search, cli):
    tiny.save(tiny.make_model(), tmp_path / "a")
    path = LayerPath(name="cut", ends="a", path=[Hop("a", 0), Hop("a", 2)], blend_next={0: 0.3})
    target = tiny.load(write(sources_of(tmp_path, "a"), tmp_path / "target", path))
    tiny.write_task(tmp_path, "prose", "loglikelihood_rolling", tiny.rows_written_by(target, 200))
    stage = {"name": "cut", "space": "data_flow", "max_layers": 2, "fit": False, "scaling": "none", "candidates": 300}
    run = search(tiny.write_recipe(tmp_path, "a", ["prose"], stages=[stage | {"population": 20, "documents": 32}]))
    assert run.merge["stages"][0]["blend_next"] == {"0": pytest.approx(0.3, abs=0.1)}
    cli("apply", run.folder, "--out", tmp_path / "rebuilt")
    assert (tmp_path / "rebuilt" / "model.safetensors").read_bytes() == run.weights


def test_written_prompts_keep_the_tasks_frame_and_get_the_teachers_answers(planted, search, monkeypatch):
    requests, repaired = [], Repair.repaired

    def recording(self, state, path):
        requests.extend(state.taught[0].synthetic)
        return repaired(self, state, path)

    monkeypatch.setattr(Repair, "repaired", recording)
    stage = {"name": "cut", "space": "data_flow", "models": ["a"], "max_layers": 2, "candidates": 3}
    search(tiny.write_recipe(planted, "a", ["choice"], stages=[stage]))
    texts, teacher = [tiny.make_tokenizer().decode(each.tokens[:-1]) for each in requests], tiny.load(planted / "a")
    assert len(set(texts)) == len(texts) > 200
    assert all(text.startswith("Q:") and text.endswith("\nA:") for text in texts)
    for each in requests[:10]:
        assert teacher(torch.tensor([each.tokens[:-1]])).logits[0, -1].argmax() == each.tokens[-1]


def test_the_time_estimate_counts_a_repair_only_where_there_is_one(planted):
    def judged(**keys):
        stage = {"name": "cut", "space": "data_flow"} | keys
        recipe = open_recipe(tiny.write_recipe(planted, "ab", ["choice"], stages=[stage])).validated()
        executor = SimpleNamespace(plan=SimpleNamespace(device=torch.device("cpu")))
        return Pipeline(prepare(recipe, Options("cpu")).plan, None, executor, None).planned_work()[0].judged

    assert judged(max_layers=2) == judged(fit=True) > 10 * judged(max_layers=4) == 10 * judged(max_layers=2, fit=False)


def plant_idle_layers(folder, family="llama"):
    """Two near copies of a model in which layers 1 and 4 add next to nothing."""
    model, outputs = tiny.make_model(family, layers=6), ("o_proj", "down_proj", "dense.", "4h_to_h")
    for name, parameter in model.named_parameters():
        if (".1." in name or ".4." in name) and any(part in name for part in outputs):
            parameter *= 0.02
    tiny.save(model, folder / "a"), tiny.save(tiny.perturbed(model, 0.001, 1), folder / "b")
    tiny.write_task(folder, "prose", "loglikelihood_rolling", tiny.rows_written_by(model, 150))


def test_the_front_runs_from_the_full_depth_to_the_budget(tmp_path, search, cli):
    plant_idle_layers(tmp_path)
    stage = {"name": "cut", "space": "data_flow", "max_layers": 3, "optimizer": "nsga2", "candidates": 60}
    run = search(tiny.write_recipe(tmp_path, "ab", ["prose"], stages=[stage | {"documents": 16}]))
    front = run.result["stages"][0]["pareto"]
    assert [point["layers"] for point in front] == [6, 5, 4, 3] and run.result["stages"][0]["winner"]["layers"] == 3
    assert front[2]["fitness"] > 0.98 > front[3]["fitness"]
    for point in front:
        cli("apply", run.folder / point["merge"], "--out", folder := tmp_path / str(point["layers"]))
        assert tiny.load(folder).num_parameters() == point["parameters"] and point["tokens_per_second"] > 0
    assert "fitness against depth" in (run.folder / "report.html").read_text()


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_the_idle_layers_are_cut_and_the_result_stands_beside_the_full_depth(tmp_path, search, cli, family):
    plant_idle_layers(tmp_path, family)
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
