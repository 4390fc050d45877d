"""The page in a real browser, the model card, and the Python interface."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import tiny
import yaml
from huggingface_hub import ModelCard

import evomerge

MARKUP = "<img src=x onerror=\"document.title='run'\">"
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
STAGES = [
    {"name": "blend", "space": "parameters", "warm_start": 10, "candidates": 16, "optimizer": "nsga2", "population": 8},
    {"name": "route", "space": "data_flow", "warm_start": 2, "candidates": 6},
]


@pytest.fixture
def browse():
    program = next(filter(None, map(shutil.which, ("chromium", "google-chrome", "chromium-browser"))), None)
    if program is None and not os.environ.get("CI"):
        pytest.skip("it needs Chromium")
    from playwright.sync_api import sync_playwright  # a machine that runs only the GPU tests may lack it

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=OFFLINE)

        def visit(file, width):
            page, fetched = browser.new_page(viewport={"width": width, "height": 800}, offline=True), []
            page.on("request", lambda request: fetched.append(request.url))
            page.goto(file.as_uri())
            page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
            assert fetched == [file.as_uri()] and page.title() != "run"
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            assert page.evaluate("[...document.images].every(each => each.naturalWidth > 0)")
            return page

        yield visit
        browser.close()


@pytest.fixture
def recipe(planted):
    rows = json.loads((planted / "tasks" / "choice.json").read_text())["test"]
    tiny.write_task(planted, "choice", "multiple_choice", rows, doc_to_text="<b>" + "X" * 150 + "</b>Q: {{text}}\nA:")
    (planted / "a" / "README.md").write_text("---\nlicense: mit\n---\n")
    models = {"a": planted / "a", f"b|{MARKUP}": planted / "b"}
    fitness = {"task_path": planted / "tasks", "tasks": ["choice", "prose"], "holdout": 0.4}
    return {"base": planted / "base", "models": models, "fitness": fitness, "stages": STAGES}


def test_the_page_during_and_after_a_search(recipe, planted, browse, cli):
    generations = []

    def copy_the_folder(generation):
        generations.append(generation)
        if len(generations) == 2:
            shutil.copytree(planted / "run", planted / "running")

    run = evomerge.search(recipe, planted / "run", on_generation=copy_the_folder)
    assert [(each.stage, len(each.candidates)) for each in generations] == [("blend", 8), ("blend", 8), ("route", 6)]
    assert generations[0].best == max(line["fitness"] for line in generations[0].candidates)
    cli("report", planted / "running")
    page = browse(planted / "running" / "report.html", 1280)
    assert "not finished" in page.inner_text("h1") and "blend: 16 candidates" in page.inner_text("#progress")

    for width in (1280, 360):
        page = browse(run.report, width)
        assert run.verdict in page.inner_text("h1") and run.summary in page.inner_text("header")
        assert f"{run.scores['choice']:.3f}" in page.locator(".panel", has_text="choice").first.inner_text()
        assert MARKUP in page.inner_text("#scores") and "<b>XXX" in page.inner_text("#documents")
        weights = yaml.safe_load(run.merge.read_text())["stages"][0]["models"]["a"]["weight"]
        layer = [weight for name, weight in weights.items() if name.startswith("layers.1.")]
        assert page.locator(f".heat td[title='a, 1: {sum(layer) / len(layer):.3f}']").count() == 1
        assert "pareto/blend-1.yaml" in page.inner_text(".front")
    holdout = run.result["holdout"]
    duel, rival = holdout["duels"]["choice"], next(r for r in holdout["rivals"] if r["name"] == holdout["best_rival"])
    assert (duel["wins"] - duel["losses"]) / holdout["documents"]["choice"] == pytest.approx(
        rival["differences"]["choice"]["mean"]
    )
    assert all(each["answers"][0] == each["expected"] != each["answers"][1] for each in duel["won"])

    assert evomerge.search(recipe, planted / "run", on_generation=generations.append).scores == run.scores
    assert len(generations) == 3


def test_the_card_and_its_merge_hold_no_local_path_and_rebuild_the_model(recipe, planted, monkeypatch):
    commit, repository = "c0ffee" * 6 + "abcd", planted / "cache" / "models--someone--tiny"
    shutil.copytree(planted / "base", repository / "snapshots" / commit)
    (repository / "snapshots" / commit / "README.md").write_text("---\nlicense: apache-2.0\n---\n")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(planted / "cache"))
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    run = evomerge.search(
        recipe | {"base": f"someone/tiny@{commit}", "stages": STAGES[:1]}, planted / "run", quiet=True
    )
    card = ModelCard.load(run.model / "README.md")
    assert (card.data.base_model, card.data.get("base_model_relation")) == (["someone/tiny"], "merge")
    assert (
        f"| base | someone/tiny | {commit} | apache-2.0 |" in card.text
        and "| a | a local folder |  | mit |" in card.text
    )
    assert "| choice | 72 documents of the test split | 48 of the test split |" in card.text
    assert f"| merge | {run.scores['choice']:.3f} |" in card.text and r"b\|\<img" in card.text
    assert not any(str(planted).encode() in file.read_bytes() for file in run.model.iterdir())
    assert not any(b"hf_secret" in file.read_bytes() for file in run.folder.rglob("*") if file.is_file())
    again = evomerge.apply(run.model, planted / "again", sources=recipe["models"])
    assert (again.folder / "model.safetensors").read_bytes() == (run.model / "model.safetensors").read_bytes()


def test_importing_evomerge_loads_no_heavy_library():
    code = "import sys, evomerge; print(sorted({'torch', 'transformers', 'pydantic'} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
