"""Data-flow space: paths, scales, and their folding into a stock checkpoint."""

import copy
from itertools import combinations_with_replacement

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from parts import blend_of, engine_of, resolve, run_model, sources_of, write
from test_engine import assert_answers_as_stock, mixed_requests

from evomerge.merge.graph import MergeGraph
from evomerge.merge.saved import Hop, LayerPath
from evomerge.optimize.spaces.data_flow import DataFlowSpace
from evomerge.optimize.spaces.orders import AlignedOrder, StackedOrder, StackedRunsOrder
from evomerge.optimize.stage import Stage

PATH = [Hop("a", 0), Hop("b", 2, 1.4), Hop("a", 1, 0.6), Hop("a", 1, 1.5), Hop("b", 0, 0.9)]
DEPTHS = st.lists(st.integers(2, 7), min_size=1, max_size=3)


def layers_of(model):
    return next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))


def scaled_explicitly(folder, path, tokens):
    """The sources' own layer modules in the path's order, each given what its own model would give it."""
    sources, calls = {name: tiny.load(folder / name) for name in "ab"}, {}
    for name, model in sources.items():
        for index, layer in enumerate(layers_of(model)):
            keep = lambda _, args, kwargs, key=(name, index): calls.setdefault(key, (args, kwargs)) and None  # noqa: E731
            layer.register_forward_pre_hook(keep, with_kwargs=True)
        model(tokens, use_cache=False)
    hidden = calls["a", 0][0][0]
    for hop in path:
        args, kwargs = calls[hop[:2]]
        hidden = layers_of(sources[hop.model])[hop.layer](hidden * hop.scale, *args[1:], **kwargs)
    layers_of(sources["a"])[-1].register_forward_hook(lambda *_: hidden)
    return sources["a"](tokens, use_cache=False).logits


@pytest.mark.parametrize("family", [family for family in tiny.FAMILIES if family != "bloom"])
def test_the_folded_checkpoint_is_the_explicitly_scaled_path(tmp_path, family):
    for seed, name in enumerate("ab"):
        tiny.save(tiny.make_model(family, seed=seed), tmp_path / name)
    sources = sources_of(tmp_path, "a", "b")
    stage = LayerPath(name="route", ends="a", path=PATH)
    folded, tokens = tiny.load(write(sources, tmp_path / "out", stage)), torch.arange(2, 22)[None]
    torch.testing.assert_close(folded(tokens).logits, scaled_explicitly(tmp_path, PATH, tokens), rtol=0, atol=2e-3)
    asked = mixed_requests(3)  # the stock model generates with its cache, and the engine scales as it goes
    assert_answers_as_stock(run_model(engine_of(sources), resolve(sources, stage), asked), folded, asked, atol=0.02)


def test_a_blend_after_a_route_keeps_its_path_and_mixes_each_slots_versions(planted):
    sources = sources_of(planted, "base", "a", "b")
    stages = [LayerPath(name="route", ends="a", path=PATH), blend_of("task_arithmetic", {"b": 0.3, "route": 0.8})]
    written, stream = tiny.load(write(sources, planted / "out", *stages)), np.cumprod([hop.scale for hop in PATH])
    models = {name: tiny.load(planted / name) for name in ("base", "a", "b")}
    for slot, hop in enumerate(PATH):
        base, b, own = (models[name].model.layers[hop.layer].mlp.down_proj.weight for name in ("base", "b", hop.model))
        expected = (base + 0.3 * (b - base) + 0.8 * (own - base)) / stream[slot]
        torch.testing.assert_close(written.model.layers[slot].mlp.down_proj.weight, expected)


@given(depths=DEPTHS, seed=st.integers(0, 99), most=st.none() | st.integers(2, 9), shift=st.floats(-9, 9))
def test_any_genes_give_a_path_that_can_run(depths, seed, most, shift):
    for order in (AlignedOrder(depths, 0, most), StackedOrder(depths, 2, most), StackedRunsOrder(depths, 2, most)):
        path = order.path(order.start + shift + 3 * np.random.default_rng(seed).normal(size=len(order.start)))
        assert 1 <= len(path) <= (most or order.longest) and set(path) <= set(range(sum(depths)))
        assert order.path(order.encode(path)) == path
    assert (path[0], path[-1]) == (0, depths[0] - 1)


@given(DEPTHS)
def test_orders_start_from_a_whole_input(depths):
    aligned, stacked = AlignedOrder(depths, len(depths) - 1, None), StackedOrder(depths, 3, None)
    assert aligned.path(aligned.start) == list(range(sum(depths[:-1]), sum(depths)))
    for order in (stacked, StackedRunsOrder(depths, 3, None), StackedRunsOrder(depths, 1, None)):
        assert order.path(order.start) == list(range(depths[0]))


def test_stacked_candidates_hand_runs_of_layers_to_other_models_and_keep_their_depth():
    order, rng = StackedRunsOrder([30, 30, 30], 3, None), np.random.default_rng(0)
    paths = [order.path(order.start + rng.normal(size=len(order.start))) for _ in range(200)]
    whole = [path for path in paths if [layer % 30 for layer in path] == list(range(30))]
    assert len(whole) > 130 and {layer // 30 for path in whole for layer in path} == {0, 1, 2}


def test_the_papers_genes(tmp_path):
    for name in "ab":
        tiny.save(tiny.make_model(layers=32), tmp_path / name)
    sources = sources_of(tmp_path, "a", "b")

    def space(**keys):
        return DataFlowSpace(
            Stage(name="x", space="data_flow", order="stacked", paper_start=True, **keys),
            MergeGraph.of(sources),
            ["a", "b"],
            "b",
        )

    paper = space()
    assert paper.start.tolist() == [2.0] * 32 + [0.0] * (4288 - 32)
    assert len(space(scaling="neural").start) == 192 + 80
    genes = paper.start.copy()
    genes[32 + 5], genes[192 + 30 * 64 + 37] = 0.1, 0.25
    assert paper.decode(genes).path[-3:] == (Hop("a", 30), Hop("b", 5, 1.25), Hop("a", 31))
    stream = np.cumprod([hop.scale for hop in paper.decode(paper.start + 0.9).path])
    assert stream.max() == pytest.approx(10, rel=1e-4)


def plant(folder, path, layers=(4, 4)):
    """Two related models, and a task that this path through them is best at."""
    first = tiny.make_model(layers=layers[0])
    second = tiny.perturbed(tiny.make_model(layers=layers[1]), 0.15, 7, only="layers")
    second.load_state_dict({name: t for name, t in first.state_dict().items() if "layers" not in name}, strict=False)
    tiny.save(first, folder / "a"), tiny.save(second, folder / "b")
    sources = sources_of(folder, "a", "b")
    stage = LayerPath(name="target", ends="a", path=path)
    target = tiny.load(write(sources, folder / "target", stage))
    tiny.write_task(folder, "prose", "loglikelihood_rolling", tiny.rows_written_by(copy.deepcopy(target), 400))


def route(search, folder, models=("a", "b"), **keys):
    stage = {"name": "route", "space": "data_flow", **keys}
    return search(tiny.write_recipe(folder, models, ["prose"], holdout=0.1, stages=[stage])).merge["stages"][0]["path"]


@pytest.mark.parametrize(
    ("keys", "path", "layers"),
    [
        ({"order": "aligned"}, [("a", 0), ("b", 1), ("a", 2), ("b", 3)], (4, 4)),
        ({"order": "aligned"}, [("a", 0), ("a", 1), ("a", 1), ("a", 3)], (4, 4)),
        ({"order": "aligned"}, [("b", 0), ("a", 1), ("a", 2), ("b", 1)], (4, 2)),
        ({"order": "stacked", "repeats": 2, "paper_start": True}, [("a", 0), ("a", 1), ("b", 1), ("a", 2)], (3, 3)),
        ({"order": "stacked", "repeats": 2}, [("a", 0), ("a", 1), ("b", 2), ("b", 3), ("a", 4), ("a", 5)], (6, 6)),
    ],
    ids=["swaps", "a skip and a repeat", "different depths", "the paper's start", "stacked"],
)
def test_a_planted_path_is_found(tmp_path, search, keys, path, layers):
    plant(tmp_path, [Hop(*hop) for hop in path], layers)
    found = route(search, tmp_path, scaling="none", candidates=480, population=24, documents=16, **keys)
    assert [tuple(hop[:2]) for hop in found] == path


@given(depth=st.integers(2, 6), inputs=st.integers(2, 3), repeats=st.integers(1, 2), seed=st.integers(0, 99))
def test_the_stacked_choice_is_the_best_that_its_runs_allow(depth, inputs, repeats, seed):
    order, weights = (
        StackedRunsOrder([depth] * inputs, repeats, None),
        np.random.default_rng(seed).random((depth, inputs)),
    )
    allowed = (
        [0, *np.array(runs, int) % inputs, 0]
        for runs in combinations_with_replacement(range(inputs * repeats), depth - 2)
    )
    best = max(allowed, key=lambda chosen: weights[range(depth), chosen].sum())
    assert order.choose(weights).tolist() == best
    assert order.path(order.around(np.array(best))) == [depth * each + layer for layer, each in enumerate(best)]


@pytest.mark.parametrize(("order", "first"), [("aligned", "b"), ("stacked", "a")])
@pytest.mark.usefixtures("each_device")
def test_gradients_choose_each_depths_layer_before_evolution(tmp_path, search, order, first):
    path = [(first, 0), ("a", 1), ("b", 2), ("a", 3)]
    plant(tmp_path, [Hop(*hop) for hop in path])
    found = route(search, tmp_path, order=order, scaling="none", warm_start=20, candidates=1)
    assert [tuple(hop[:2]) for hop in found] == path


@pytest.mark.parametrize("warm_start", [False, 80])
@pytest.mark.parametrize(("order", "scaling"), [("aligned", "matrix"), ("aligned", "neural"), ("stacked", "matrix")])
def test_a_planted_scale_is_recovered(tmp_path, search, order, scaling, warm_start):
    plant(tmp_path, [Hop("a", 0), Hop("a", 1, 1.0), Hop("a", 2, 2.0)], (3, 3))
    keys = {"order": order, "scaling": scaling, "warm_start": warm_start, "max_layers": 3, "documents": 48}
    keys |= {"candidates": 10} if warm_start else {"candidates": 400, "sigma": 0.1}
    found = route(search, tmp_path, ["a"], **keys, **({"repeats": 1} if order == "stacked" else {}))
    assert [hop[1] for hop in found] == [0, 1, 2]
    assert [hop[2] for hop in found] == pytest.approx([1, 1, 2], rel=0.2)
