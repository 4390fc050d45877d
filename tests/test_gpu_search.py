"""Whole searches through the CUDA path, each beside the same search on the CPU."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import pytest
import simulated_gpu
import tiny
import torch
from test_adapter_output import TOKENS, with_adapter, write_adapters, write_merge
from test_search import BLEND, ROUTE, files_of

from evomerge.engine.memory_plan import plan_memory

TASKS = [{"name": "prose", "limit": 32}, {"name": "choice", "limit": 32}, "write"]
SHORT = {"warm_start": 2, "candidates": 6, "documents": 8, "selection": 8, "population": 8}


@pytest.fixture
def as_on_the_cpu(search, cli):
    """Searches on the GPU. The CPU must rebuild the same files, and give the winner the same scores."""

    def run(recipe, *options, rebuilt_on="cpu"):
        found = search(recipe, "--device", "cuda:0", *options)
        assert "Memory on cuda:0" in found.output.err and "transformers backend" not in found.output.err
        cli("apply", found.folder, "--out", recipe.parent / "again", "--device", rebuilt_on)
        assert files_of(recipe.parent / "again") == files_of(found.folder / "model")
        (scores,) = json.loads(cli("eval", recipe, found.folder, "--holdout", "--json", "--device", "cpu").out).values()
        assert scores == pytest.approx(found.result["holdout"]["winner"]["scores"], rel=1e-3)
        return found

    return run


def test_both_spaces_with_warm_starts_give_the_cpus_history(planted, gpu, search, as_on_the_cpu):
    recipe = tiny.write_recipe(planted, "ab", TASKS, stages=[BLEND | SHORT, ROUTE | SHORT])
    found, expected = as_on_the_cpu(recipe), search(recipe, "--device", "cpu", out="cpu")
    assert (found.folder / "warm_start.jsonl").read_text()
    assert found.result["verdict"] == expected.result["verdict"]
    on_gpu, on_cpu = ([line["fitness"] for line in run.history] for run in (found, expected))
    assert on_gpu == pytest.approx(on_cpu, abs=2e-3)


def test_the_default_population_fills_eight_gpus(planted, gpu, search):
    stage = {
        "name": "blend",
        "space": "parameters",
        "warm_start": False,
        "genes": "layer",
        "candidates": 10,
        "documents": 4,
    }
    history = search(tiny.write_recipe(planted, "ab", TASKS[1:2], stages=[stage])).history
    assert [line["generation"] for line in history] == [0] * 8 + [1] * 2


@pytest.mark.parametrize(("tasks", "plan"), [(TASKS, "one candidate"), (TASKS[:2], "layer by layer")])
def test_streamed_sources(planted, gpu, as_on_the_cpu, monkeypatch, tasks, plan):
    changes = {"resident": 40_000} | ({} if "write" in tasks else {"live": 0})
    monkeypatch.setattr("evomerge.runtime.launch.plan_memory", lambda *given: replace(plan_memory(*given), **changes))
    stages = [BLEND | SHORT | {"method": "della"}, ROUTE | SHORT]
    log = as_on_the_cpu(tiny.write_recipe(planted, "ab", tasks, stages=stages)).output.err
    assert "streamed from the host" in log and plan in log


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_adapters_in_and_out(planted, gpu, as_on_the_cpu, cli):
    for name in "ab":
        (planted / name).rename(planted / f"full_{name}")
    write_adapters(planted, "llama", {"target_modules": ["q_proj", "up_proj"]}, {"target_modules": ["q_proj"]})
    # An adapter's product is summed in another order on a GPU, so a CPU's weights differ by rounding.
    found = as_on_the_cpu(tiny.write_recipe(planted, "ab", TASKS, stages=[BLEND | SHORT]), rebuilt_on="cuda")
    cli("apply", found.folder, "--out", planted / "rounded", "--device", "cpu")
    rebuilt, written = (tiny.load(folder).state_dict() for folder in (planted / "rounded", found.folder / "model"))
    torch.testing.assert_close(rebuilt, written, rtol=0, atol=1e-6)
    merge = write_merge(planted, "ties", {"a": 0.7, "b": 0.4})
    cli("apply", merge, "--out", planted / "whole", "--device", "cpu")
    cli("apply", merge, "--out", planted / "adapter", "--adapter", "--rank", 32, "--device", "cuda")
    expected = tiny.load(planted / "whole")(TOKENS).logits
    torch.testing.assert_close(with_adapter(planted)(TOKENS).logits, expected, atol=1e-3, rtol=0)


def test_sources_with_different_vocabularies(planted, gpu, as_on_the_cpu):
    tiny.save_with_tokens(tiny.load(planted / "b"), planted / "wider", ["<tool>"], padding=3)
    as_on_the_cpu(tiny.write_recipe(planted, ["a", "wider"], TASKS[:2], stages=[BLEND | SHORT]))


def test_generation_replays_its_graphs_from_one_blend_to_the_next(planted, simulate, as_on_the_cpu):
    gpu = simulate()
    stage = BLEND | {"warm_start": False, "rank_by": "metric", "documents": "all", "candidates": 24}
    as_on_the_cpu(tiny.write_recipe(planted, "ab", ["write"], stages=[stage]))
    assert gpu.counts["replays"] > 24 * 4 and gpu.counts["captures"] < 12 and gpu.counts["triton_launches"]


def test_two_workers_give_the_search_of_one(planted, simulate, search):
    recipe = tiny.write_recipe(planted, "ab", TASKS, stages=[BLEND | SHORT, ROUTE | SHORT])
    variables = os.environ | simulated_gpu.environment(simulated_gpu.Card(count=2)) | {"OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "evomerge", "search", recipe, "--out", planted / "two"]
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert done.returncode == 0 and "Starting 2 workers on cuda" in done.stderr, done.stderr
    assert "slower" not in done.stderr and "A worker" not in done.stderr, done.stderr
    simulate()
    assert files_of(search(recipe).folder / "model") == files_of(planted / "two" / "model")
