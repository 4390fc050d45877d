"""`init`, `check` and the schema."""

import json
import re

import jsonschema
import numpy as np
import pytest
import tiny
import yaml
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model

from evomerge.errors import InputError
from evomerge.recipe.loading import open_recipe

FAULTY = """\
base: ./base
models:
  a: ./a
  b: ./gone
fitness:
  task_path: ./tasks
  tasks:
    - choise
    - {name: prose, wieght: 2, limit: 0}
    - {name: write, metric: bleu}
stages:
  - name: blend
    space: parameters
    method: dare-ties
    genes: layers
    freeze: [emded]
  - name: route
    space: data_flow
    models: [blnd, a]
    order: stackd
    repeats: 2
sed: 3
"""
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 3) | st.sampled_from(["a", "base", "", "stacked", "slerp", "x.csv"]),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["name", "a", "source"]), inner, max_size=2)
    ),
    max_leaves=3,
)


def test_every_fault_is_reported_at_once_with_its_line(planted, cli):
    (planted / "faulty.yaml").write_text(FAULTY)
    message = cli("check", planted / "faulty.yaml", fails=True).err
    found = {}
    for line, text in re.findall(r"line (\d+): (.*)", message):
        found[int(line)] = found.get(int(line), "") + text
    expected = {4: "no folder", 8: "'choice'?", 9: "'weight'?", 10: "exact_match", 14: "'dare_ties'?", 15: "'layer'?"}
    expected |= {16: "'emded'", 19: "'blend'?", 20: "'stacked'?", 22: "'seed'?"}
    assert found.keys() == expected.keys() and all(expected[line] in found[line] for line in found), message
    assert "limit: Input should be greater than 0" in found[9]


@given(edits=st.lists(st.tuples(st.integers(0, 10**6), VALUES), min_size=1, max_size=4))
def test_any_value_anywhere_gives_a_recipe_or_a_message(edits):
    stage = {"name": "s", "space": "parameters", "method": "ties", "models": ["a"], "parameters": {"density": 0.5}}
    task = {"name": "t", "data": "t.csv", "prompt": "p", "answer": "a", "at_least": {"source": "a"}}
    recipe = {"base": "b", "models": {"a": "a"}, "fitness": {"tasks": [task], "holdout": 0.1}, "stages": [stage]}
    recipe["output"] = {"like": "a"}
    places = [(part, key) for part in (recipe, stage, task, recipe["fitness"], recipe["output"]) for key in part]
    for place, value in edits:
        part, key = places[place % len(places)]
        part[key] = value
    try:
        assert open_recipe(recipe).validated().with_defaults()["models"]
    except InputError as error:
        assert str(error).startswith("the recipe is not valid:\n  ")


def test_check_shows_a_prompt_and_a_gain_that_the_holdout_would_show(planted, cli):
    text = cli("check", tiny.write_recipe(planted, "ab", ["choice"], holdout=0.9)).out
    assert re.search(r"#   \| Q: [a-j ]+\n#   \| A:\n#   expected: [a-h]\n", text) and yaml.safe_load(text)["seed"] == 0
    gain = float(re.search(r"a gain of about (0\.\d+)", text)[1])
    gaps = np.random.default_rng(0).choice([1, -1, 0], (4000, 108), p=[0.1 + gain / 2, 0.1 - gain / 2, 0.8])
    assert (gaps.mean(1) > 1.96 * gaps.std(1) / 108**0.5).mean() == pytest.approx(0.8, abs=0.06)


def test_init_finds_the_base_and_makes_tasks_that_check_accepts(planted, cli, monkeypatch):
    monkeypatch.chdir(planted)
    get_peft_model(tiny.load(planted / "a"), LoraConfig()).save_pretrained(planted / "my: adapter")
    for name in "ab":
        (planted / name / "README.md").write_text(f"---\nbase_model: {planted / 'base'}\n---\n")
    rows = "".join(
        f"{n},{row['text']} {tiny.LETTERS[n]},{['no', 'yes'][n % 2]}\n" for n, row in enumerate(tiny.random_rows(24))
    )
    (planted / "my data.csv").write_text("id,the text,Label\n" + rows)
    cli("init", "my: adapter", "b", "--data", "my data.csv")
    cli("init", "my: adapter", "b", "my data.csv", "--out", "globbed.yaml")
    assert (planted / "globbed.yaml").read_text() == (planted / "recipe.yaml").read_text()
    recipe = yaml.safe_load(cli("check", "recipe.yaml").out)
    assert recipe["base"] == str(planted / "base") and list(recipe["models"]) == ["my__adapter", "b"]
    (task,) = recipe["fitness"]["tasks"]
    assert (task["prompt"], task["answer"], task["choices"]) == ('{{row["the text"]}}\nLabel:', "Label", ["no", "yes"])
    assert "already exists" in cli("init", "a", fails=True).err
    assert "no base" in cli("init", "base", "--out", "other.yaml").out
    assert "my_data.csv" in cli("check", "other.yaml", fails=True).err


def test_the_schema_takes_what_evomerge_takes(cli):
    validator = jsonschema.Draft202012Validator(json.loads(cli("schema").out))
    good = {"models": {"a": "x/y", "b": {"adapter": "./b", "base": "x/y"}}, "fitness": {"tasks": ["t", {"name": "u"}]}}
    good["stages"] = [{"name": "s", "space": "parameters", "method": "slerp", "freeze": "embed", "genes": 4}]
    validator.validate(good)
    assert open_recipe(good).validated().stages[0].genes == 4
    for change in ({"method": "slurp"}, {"candidate": 3}, {"candidates": 0}):
        assert not validator.is_valid(good | {"stages": [good["stages"][0] | change]})
