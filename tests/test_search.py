"""Whole searches through the command line."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import tiny
import torch
import yaml

CMA = {"name": "blend", "space": "parameters", "warm_start": False}
BLEND = {"name": "blend", "space": "parameters", "method": "dare_ties", "warm_start": 6, "candidates": 12}
ROUTE = {"name": "route", "space": "data_flow", "warm_start": 6, "candidates": 12}


def files_of(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.name != "README.md"}


def mean_weight(run, source):
    weight = run.merge["stages"][0]["models"].get(source, {}).get("weight", 0)
    return np.mean(list(weight.values())) if isinstance(weight, dict) else weight


def test_search_then_apply_as_processes(planted):
    recipe = tiny.write_recipe(planted, "ab", ["choice", "write"], stages=[BLEND])
    for arguments in (["search", recipe], ["apply", "runs/recipe/merge.yaml", "--out", "again"]):
        done = subprocess.run(
            [sys.executable, "-m", "evomerge", *arguments], cwd=planted, capture_output=True, text=True
        )
        assert done.returncode == 0 and "\x1b" not in done.stderr and "\r" not in done.stderr, done.stderr
        assert "leaked" not in done.stderr
    assert files_of(planted / "again") == files_of(planted / "runs" / "recipe" / "model")
    tiny.load(planted / "again")


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "evomerge", "search", "--help"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "RECIPE" in done.stdout and "typer" in done.stderr and "torch" not in done.stderr


def test_cma_climbs_to_planted_weights(planted, search, cli):
    recipe = tiny.write_recipe(planted, "ab", ["prose", "choice"], stages=[CMA | {"candidates": 100}])
    run = search(recipe)
    assert (mean_weight(run, "a"), mean_weight(run, "b")) == pytest.approx((1.0, 0.2), abs=0.12)
    assert sorted(line["candidate"] for line in run.history) == list(range(100))
    assert "should take about" in run.output.err
    scores = json.loads(cli("eval", recipe, run.folder / "model", run.folder / "merge.yaml", "--holdout", "--json").out)
    assert list(scores.values()) == [pytest.approx(run.result["holdout"]["winner"]["scores"])] * 2


def test_hopeless_candidates_stop_early_unless_documents_are_stated(planted, search):
    stage = CMA | {"candidates": 30, "sigma": 0.5}
    adaptive = search(tiny.write_recipe(planted, "ab", ["prose"], stages=[stage]))
    assert min(line["documents"] for line in adaptive.history) < max(line["documents"] for line in adaptive.history) / 2
    for documents, count in ((20, 20), ("all", 150)):
        stated = search(
            tiny.write_recipe(planted, "ab", ["prose"], stages=[stage | {"documents": documents}]), out=str(count)
        )
        assert {line["documents"] for line in stated.history} == {count}


def test_the_seed_decides_and_the_holdout_does_not(planted, search):
    def run(name, held_out, seed):
        tiny.write_task(planted, "held", "multiple_choice", tiny.random_rows(20, seed=held_out))
        found = search(
            tiny.write_recipe(planted, "ab", ["choice"], holdout=["held"], stages=[BLEND, ROUTE], seed=seed), out=name
        )
        return found.weights, [(line["candidate"], line["fitness"]) for line in found.history]

    assert run("first", held_out=1, seed=0) == run("second", held_out=2, seed=0) != run("third", held_out=1, seed=1)


@pytest.mark.parametrize(
    "stages",
    [
        [BLEND, ROUTE | {"models": ["blend", "b"]}],
        [ROUTE, BLEND],
        [
            ROUTE | {"order": "stacked", "scaling": "neural"},
            BLEND | {"genes": 2, "method": "ties"},
            ROUTE | {"name": "again"},
        ],
    ],
    ids=["parameters first", "data flow first", "three"],
)
def test_stages_compose_and_one_file_rebuilds_them(planted, search, cli, stages):
    run = search(tiny.write_recipe(planted, "ab", ["prose"], stages=stages))
    fitness = [stage["winner"]["fitness"] for stage in run.result["stages"]]
    assert fitness == sorted(fitness) and len(run.history) == 12 * len(stages)
    shutil.copy(run.folder / "merge.yaml", planted / "saved.yaml")
    cli("apply", planted / "saved.yaml", "--out", planted / "again")
    assert files_of(planted / "again") == files_of(run.folder / "model")
    assert tiny.load(planted / "again").generate(torch.tensor([[5, 6]]), min_new_tokens=4, max_new_tokens=4).shape == (
        1,
        6,
    )


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_family_goes_through_both_spaces(tmp_path, search, cli, family):
    base = tiny.make_model(family)
    for name, model in {"base": base, "a": tiny.perturbed(base, 0.05, 1), "b": tiny.perturbed(base, 0.05, 2)}.items():
        tiny.save(model, tmp_path / name)
    tiny.write_task(tmp_path, "prose", "loglikelihood_rolling", tiny.rows_written_by(base, 24))
    route = ROUTE | {"candidates": 4, "scaling": "none" if family == "bloom" else "matrix"}
    run = search(tiny.write_recipe(tmp_path, "ab", ["prose"], stages=[BLEND | {"candidates": 4}, route]))
    cli("apply", run.folder, "--out", tmp_path / "again")
    assert files_of(tmp_path / "again") == files_of(run.folder / "model")
    assert tiny.load(tmp_path / "again")(torch.tensor([[5, 6]])).logits.isfinite().all()
    assert ("transformers backend" in run.output.err) == (family == "bloom")


def test_the_default_beats_its_sources_and_drops_useless_ones(planted, search):
    base = tiny.load(planted / "base")
    tiny.save(tiny.perturbed(base, 0.8, 5), planted / "noise")
    tiny.save(tiny.perturbed(base, float("nan"), 6, only="layers.1"), planted / "broken")
    run = search(tiny.write_recipe(planted, ["noise", "a", "broken", "b"], ["prose", "choice"]))
    assert abs(mean_weight(run, "noise")) < 0.02 and mean_weight(run, "broken") == 0
    assert mean_weight(run, "a") > 0.7
    (stage,) = run.result["stages"]
    others = [each["fitness"] for each in stage["finalists"] if each["fitness"] is not None]
    assert stage["winner"]["fitness"] == max(others)
    assert {"plain average", "plain sum", "plain TIES"} <= {each["origin"] for each in stage["finalists"]}


def test_a_clear_gain_is_called_better(planted, search):
    base, a = tiny.load(planted / "base"), tiny.load(planted / "a")
    for target, tuned in zip(base.parameters(), a.parameters(), strict=True):
        target += 1.8 * (tuned - target)
    tiny.write_task(planted, "far", "loglikelihood_rolling", tiny.rows_written_by(base, 200))
    run = search(tiny.write_recipe(planted, "ab", ["far"]))
    assert run.result["verdict"] == "better" and run.output.out.startswith("On the holdout, the merge is better")
    assert all(rival["differences"]["far"]["high"] < 0 for rival in run.result["holdout"]["rivals"])


def test_copies_of_the_base_are_no_different(planted, search):
    for name in ("one", "two"):
        shutil.copytree(planted / "base", planted / name)
    assert search(tiny.write_recipe(planted, ["one", "two"], ["prose", "choice"])).result["verdict"] == "no different"


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_candidate_that_gives_nan_ranks_last(planted, search):
    for name in ("base", "a", "b"):
        tiny.save(tiny.load(planted / name).half(), planted / name)
    stage = CMA | {"candidates": 24, "bounds": [0, 1e9], "sigma": 1e7, "documents": 8}
    run = search(tiny.write_recipe(planted, "ab", ["prose"], stages=[stage]))
    assert None in [line["fitness"] for line in run.history]
    assert all(parameter.isfinite().all() for parameter in tiny.load(run.folder / "model").parameters())


def test_answers_stand_in_for_missing_references(planted, search):
    (planted / "tasks" / "rule.py").write_text(
        "def grade(doc, results):\n    return {'vowels': sum(map(results[0].count, 'aeiou')) / 8}\n"
    )
    settings = {"doc_to_target": 0, "metric_list": tiny.metrics("vowels")}
    tiny.write_task(
        planted,
        "rule",
        "generate_until",
        tiny.random_rows(80),
        functions="process_results: !function rule.grade",
        **settings,
    )
    run = search(tiny.write_recipe(planted, "ab", ["rule"], stages=[CMA | {"candidates": 6}]))
    assert "no answers to follow" in run.output.err
    assert {line["ranked_by"]["rule"] for line in run.history} == {"likelihood"}


@pytest.fixture
def opposed(planted):
    """Each source is the best at a task of its own."""
    for name in "ab":
        tiny.write_task(
            planted,
            f"like_{name}",
            "multiple_choice",
            tiny.choices_answered_by(tiny.load(planted / name), 160, ord(name)),
        )
    return planted


def test_a_floor_is_kept_or_its_miss_is_reported(opposed, search):
    def run(floor, name):
        tasks = ["like_a", {"name": "like_b", "weight": 0, "at_least": floor}]
        return search(tiny.write_recipe(opposed, "ab", tasks), out=name)

    kept = run({"source": "b", "minus": 0.2}, "kept")
    winner = kept.result["stages"][0]["winner"]
    assert winner["meets_floors"] and winner["scores"]["like_b"] >= 0.8 and winner["origin"] != "input b"
    assert "No finalist" in run(1.5, "missed").output.out


def test_nsga2_saves_a_merge_for_each_point_of_its_front(opposed, search, cli):
    recipe = tiny.write_recipe(
        opposed, "ab", ["like_a", "like_b"], stages=[CMA | {"optimizer": "nsga2", "candidates": 60}]
    )
    run = search(recipe)
    front = run.result["stages"][0]["pareto"]
    first, second = ([point["scores"][task] for point in front] for task in ("like_a", "like_b"))
    assert len(front) > 2 and first == sorted(set(first), reverse=True) and second == sorted(set(second))
    cli("apply", run.folder / front[1]["merge"], "--out", opposed / "point")
    tiny.load(opposed / "point")


def test_a_stage_starts_from_a_saved_merge(planted, search):
    first = search(tiny.write_recipe(planted, "ab", ["prose"], stages=[CMA | {"candidates": 60}]))
    stage = CMA | {"candidates": 3, "sigma": 1e-6, "start": "run/merge.yaml"}
    second = search(tiny.write_recipe(planted, "ab", ["prose"], stages=[stage]), out="second")
    for name, own in first.merge["stages"][0]["models"].items():
        assert second.merge["stages"][0]["models"][name] == pytest.approx(own, abs=1e-4)


def test_check_prints_a_recipe_that_means_the_same(planted, cli):
    printed = cli("check", tiny.write_recipe(planted, "ab", ["choice", "write"], stages=[BLEND, ROUTE])).out
    assert yaml.safe_load(printed)["stages"][1]["models"] == ["blend", "a", "b"] and "KV cache" in printed
    (planted / "filled.yaml").write_text(printed)
    assert yaml.safe_load(cli("check", planted / "filled.yaml").out) == yaml.safe_load(printed)
    assert (
        "layer by layer"
        in cli("check", tiny.write_recipe(planted, "ab", ["choice"]), "--max-memory", "400KB", "--device", "cpu").out
    )


@pytest.mark.parametrize(
    ("task", "budget", "evolves"), [("known", {}, False), ("known", {"candidates": 2}, True), ("prose", {}, True)]
)
def test_evolution_is_skipped_only_without_a_budget_and_at_a_perfect_score(planted, search, task, budget, evolves):
    tiny.write_task(planted, "known", "multiple_choice", tiny.choices_answered_by(tiny.load(planted / "a"), 30))
    stage = {"name": "path", "space": "data_flow", "warm_start": False, "rank_by": "metric", "population": 3} | budget
    run = search(tiny.write_recipe(planted, "ab", [{"name": task, "limit": 30}], stages=[stage]))
    assert bool(run.history) == evolves and ("too close to a perfect score" in run.output.err) != evolves
    assert task != "known" or run.result["holdout"]["winner"]["scores"] == {"known": 1.0}
