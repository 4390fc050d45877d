"""The manual's examples, run on tiny models."""

import json
import re
import shlex
from pathlib import Path

import jsonschema
import pytest
import tiny
import torch
import yaml
from parts import blend_of, sources_of
from peft import LoraConfig, get_peft_model
from test_trying_a_merge import TEMPLATE

from evomerge.merge.graph import MergeGraph
from evomerge.merge.methods import METHODS
from evomerge.recipe.loading import open_recipe
from evomerge.recipe.recipe import recipe_schema

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BASE = "HuggingFaceTB/SmolLM2-135M"
BRIEF = [{"name": "blend", "space": "parameters", "warm_start": 2, "candidates": 3}]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.S)


def commands(page):
    lines = (line for block in blocks(page, "sh") for line in block.splitlines() if line.startswith("evomerge "))
    return [shlex.split(line, comments=True)[1:] for line in lines]


def test_every_recipe_is_valid_for_evomerge_and_for_the_schema():
    around = {"base": "x/base", "models": {"a": "x/a", "science": "x/b"}, "fitness": {"tasks": ["t"]}}
    examples = [yaml.safe_load(block) for page in PAGES if page.name != "mergekit.md" for block in blocks(page, "yaml")]
    examples += [
        yaml.safe_load(file.read_bytes())
        for pattern in ("*.yaml", "paper/*.yaml")
        for file in (ROOT / "recipes").glob(pattern)
    ]
    assert len(examples) >= 12
    for example in examples:
        open_recipe(around | example).validated()
        jsonschema.validate(around | example, recipe_schema())


def test_every_key_and_method_is_in_the_manual_and_every_link_leads_somewhere():
    manual, schema = "".join(page.read_text(encoding="utf-8") for page in PAGES), recipe_schema()
    quoted = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", manual))))
    names = {key for part in (schema, *schema["$defs"].values()) for key in part.get("properties", ())}
    assert not (names | set(METHODS) | {name for method in METHODS.values() for name in method.parameters}) - quoted
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = (page.parent / file if file else page).read_bytes()
            headings = {
                re.sub(r"\W", "-", text.decode().lower()) for text in re.findall(rb"^#+ ([\w -]+)$", target, re.M)
            }
            assert not anchor or anchor in headings, (page, anchor)


def test_the_readmes_commands_and_then_those_for_its_result(planted, cli, monkeypatch):
    monkeypatch.chdir(planted)
    for name in ("support", "science"):
        adapter = get_peft_model(tiny.load(planted / "base"), LoraConfig(init_lora_weights=False))
        adapter.save_pretrained(planted / name)
    rows = [f"{row['text']},{row['options'][0][0]}" for row in tiny.random_rows(40)]
    (planted / "tickets.csv").write_text("\n".join(["text,team", *rows]))
    for command in commands("README.md")[2:]:
        cli(*command)
    assert json.loads((planted / "runs" / "recipe" / "result.json").read_text())["verdict"]
    # One of two random adapters may well win alone, and then has no weight to scale.
    blend = blend_of("task_arithmetic", {"support": 0.5, "science": 0.5})
    saved = MergeGraph.of(sources_of(planted, "base", "support", "science"), [blend]).to_saved()
    (planted / "runs" / "recipe" / "merge.yaml").write_bytes(saved.files()["merge.yaml"])
    for command in commands("docs/results.md")[:4]:
        cli(*command)
    tiny.load(planted / "merged")
    assert (planted / "stronger/model.safetensors").read_bytes() != (planted / "merged/model.safetensors").read_bytes()


def with_tiny_stand_ins(folder):
    """Copies the example recipes, with tiny models in place of the real ones and a few rows of their data."""
    base = tiny.make_model(max_position_embeddings=160)
    tiny.save(base, folder / "base"), tiny.save(tiny.perturbed(base, 0.05, 1), folder / "instruct")
    (folder / "instruct" / "chat_template.jinja").write_text(TEMPLATE)
    for seed, name in enumerate(("dates", "tickets")):
        torch.manual_seed(seed)
        adapter = get_peft_model(tiny.load(folder / "base"), LoraConfig(init_lora_weights=False))
        adapter.save_pretrained(folder / "recipes" / "quickstart" / name)
        lines = (ROOT / "recipes" / "quickstart" / f"{name}.csv").read_text().splitlines()
        shortest = sorted(lines[1:], key=len)[:20]
        (folder / "recipes" / "quickstart" / f"{name}.csv").write_text("\n".join([lines[0], *shortest]))
    for name in ("chat", "prompts", "smaller"):
        text = (ROOT / "recipes" / f"{name}.yaml").read_text().replace("max_layers: 20", "max_layers: 2")
        text = text.replace(f"{BASE}-Instruct", "../instruct").replace(BASE, "../base")
        (folder / "recipes" / f"{name}.yaml").write_text(text)


def test_the_manual_shows_the_example_recipes_as_they_are():
    chat, prompts, smaller = ((ROOT / f"recipes/{name}.yaml").read_text() for name in ("chat", "prompts", "smaller"))
    stages = smaller.removeprefix(prompts)
    assert blocks("docs/guide.md", "yaml") == [chat, prompts, stages]
    assert blocks("README.md", "yaml") == [prompts, stages]
    assert all(command in commands("docs/guide.md") for command in commands("README.md")[:3])


@pytest.mark.parametrize(("job", "layers"), [("chat", 3), ("prompts", 3), ("smaller", 2)])
def test_a_worked_job_ends_in_a_model_that_generates(tmp_path, cli, monkeypatch, capsys, job, layers):
    with_tiny_stand_ins(tmp_path)
    monkeypatch.chdir(tmp_path)
    own = [command for command in commands("docs/guide.md") if Path(command[1]).stem == job]
    assert own[-1][0] == "ask" and all("merge" in cli(*command).out for command in own)
    model = tiny.load(tmp_path / "runs" / job / "model")
    assert model.config.num_hidden_layers == layers
    assert model.generate(torch.tensor([[2, 3]]), min_new_tokens=3, max_new_tokens=3).shape == (1, 5)
    assert (tmp_path / "runs" / job / "model" / "chat_template.jinja").exists() == (job == "chat")
    exec(blocks("docs/guide.md", "python")[0].replace("runs/prompts", f"runs/{job}"), {})
    assert "parcel never came" in capsys.readouterr().out


def test_the_python_examples(planted, monkeypatch, capsys):
    monkeypatch.chdir(planted)
    tiny.write_recipe(planted, "ab", ["choice"], stages=BRIEF)
    for block in blocks("docs/python.md", "python"):
        exec(block, {})
    assert "blend 0 {'best': " in capsys.readouterr().out and tiny.load(planted / "merged")


@pytest.mark.parametrize(
    ("number", "command"), [(0, ["apply", "--out", "out"]), (1, ["check", "--task-path", "tasks"])]
)
def test_the_mergekit_examples(planted, cli, monkeypatch, number, command):
    monkeypatch.chdir(planted)
    tiny.write_task(planted, "my_task", "multiple_choice", tiny.random_rows(20))
    (planted / "config.yml").write_text(blocks("docs/mergekit.md", "yaml")[number])
    assert ("The model is in out", "rescale: l1")[number] in cli(*command, "config.yml").out


def test_the_published_schema_is_current():
    def keys(schema):
        parts = {"": schema} | schema["$defs"]
        return {
            (name, key, str(each.get("enum")))
            for name in parts
            for key, each in parts[name].get("properties", {}).items()
        }

    assert keys(json.loads((ROOT / "docs" / "recipe.schema.json").read_text())) == keys(recipe_schema())
