"""The same command goes on where a search stopped."""

import json
import shutil
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
import tiny
import yaml

from evomerge.engine.engine import Engine

STAGES = [
    {"name": "blend", "space": "parameters", "method": "dare_ties", "warm_start": 8, "candidates": 40},
    {"name": "route", "space": "data_flow", "warm_start": 4, "candidates": 60},
]


def essentials(run):
    return run.weights, [(line["stage"], line["candidate"], line["fitness"]) for line in run.history]


def test_a_search_that_is_killed_again_and_again_ends_as_an_undisturbed_one(planted, search, cli):
    recipe = tiny.write_recipe(planted, "ab", ["prose", "write"], stages=STAGES)
    expected, history = essentials(search(recipe, out="undisturbed")), planted / "run" / "history.jsonl"
    for lines in (0, 15, 40, 100):
        process = subprocess.Popen([sys.executable, "-m", "evomerge", "search", recipe, "--out", planted / "run"])
        while process.poll() is None and not (history.exists() and history.read_text().count("\n") >= lines):
            time.sleep(0.005)
        process.kill()
        process.wait()
        if lines == 15:
            cli("apply", planted / "run", "--out", planted / "so far")
            tiny.load(planted / "so far")
    assert essentials(search(recipe)) == expected


@pytest.mark.parametrize("budget", [{"candidates": 20}, {"minutes": 0.01}])
def test_finished_work_is_not_done_again(planted, search, monkeypatch, budget):
    recipe = tiny.write_recipe(planted, "ab", ["prose"], stages=[{"name": "blend", "space": "parameters"} | budget])
    first = search(recipe)
    monkeypatch.setattr(Engine, "run", None)
    monkeypatch.setattr("evomerge.engine.native.gradient.GradientRunner.__call__", None)
    shutil.rmtree(first.folder / "model")
    assert essentials(search(recipe)) == essentials(first)


def test_a_raised_budget_extends_a_finished_run(planted, search):
    def run(candidates, out):
        return search(
            tiny.write_recipe(
                planted, "ab", ["prose"], stages=[STAGES[0] | {"candidates": candidates, "population": 6}]
            ),
            out=out,
        )

    short, extended = run(12, "run"), run(30, "run")
    assert extended.history[:12] == short.history
    assert essentials(extended) == essentials(run(30, "fresh"))


def test_changed_documents_are_named_and_the_old_run_is_kept(planted, search, cli):
    recipe = tiny.write_recipe(planted, "ab", ["choice"], stages=STAGES[:1])
    run, data = search(recipe), planted / "tasks" / "choice.json"
    data.write_text(json.dumps({"test": json.loads(data.read_text())["test"][1:]}))
    assert "tasks.choice.documents differs" in cli("search", recipe, "--out", run.folder, fails=True).err
    assert yaml.safe_load((run.folder / "merge.yaml").read_text()) == run.merge
    assert (run.folder / "history.jsonl").read_text().count("\n") == 40


def test_a_project_resumes_after_it_has_moved(planted, search, tmp_path_factory, monkeypatch):
    first = search(tiny.write_recipe(planted, "ab", ["prose"], stages=STAGES[:1]))
    moved = shutil.copytree(planted, tmp_path_factory.mktemp("elsewhere") / "project")
    monkeypatch.setattr(Engine, "run", None)
    shutil.rmtree(moved / "run" / "model")
    assert essentials(search(moved / "recipe.yaml")) == essentials(first)


def test_a_changed_source_or_prompt_is_named(planted, search, cli):
    recipe = tiny.write_recipe(planted, "ab", ["choice"], stages=STAGES[:1])
    run, task = search(recipe), planted / "tasks" / "choice.yaml"
    task.write_text(task.read_text().replace("Q: ", "Q. "))
    assert "tasks.choice.config.doc_to_text differs" in cli("search", recipe, "--out", run.folder, fails=True).err
    tiny.save(tiny.make_model(seed=7), planted / "b")
    assert "models.b.fingerprint differs" in cli("search", recipe, "--out", run.folder, fails=True).err


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_search_that_is_asked_to_stop_says_how_to_go_on(planted, cli, monkeypatch, stop):
    monkeypatch.setattr("evomerge.run.logger.RunLogger.on_generation_end", lambda *_: signal.raise_signal(stop))
    recipe = tiny.write_recipe(planted, "ab", ["prose"], stages=STAGES[:1])
    message = cli("search", recipe, "--out", planted / "run", fails=True).err
    assert "The same command goes on" in message and f"evomerge apply {planted / 'run' / 'merge.yaml'}" in message


def test_too_little_disk_is_found_before_the_search(planted, cli, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    recipe = tiny.write_recipe(planted, "ab", ["prose"])
    assert "GB free" in cli("search", recipe, "--out", planted / "run", fails=True).err
    assert not (planted / "run").exists()


def test_a_chat_template_that_tells_the_time_does_not_spoil_resuming(planted, search, monkeypatch):
    (planted / "a" / "chat_template.jinja").write_text(
        "{{ 'a' * (strftime_now('%f') | int % 7) }}{{ strftime_now('%c %f') }}"
    )
    recipe = tiny.write_recipe(
        planted, "ab", [{"name": "choice", "chat": True}], stages=[STAGES[0] | {"candidates": 4}]
    )
    first = search(recipe)
    monkeypatch.setattr(Engine, "run", None)
    shutil.rmtree(first.folder / "model")
    assert essentials(search(recipe)) == essentials(first)
