"""A run is tied to all that decides its scores, and what is written is finite and holds nothing private."""

import json
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing

import pytest
import tiny
import torch
import yaml
from parts import sources_of, write
from peft import LoraConfig, get_peft_model
from test_adapter_output import write_adapters, write_merge
from test_format import STORED

import evomerge
from evomerge.atomic import atomic_path
from evomerge.checkpoint import location
from evomerge.errors import InputError
from evomerge.fitness import reward
from evomerge.merge.saved import SavedMerge
from evomerge.optimize.spaces.parameters import ParameterSpace
from evomerge.runtime.sqlite_cache import SqliteCache

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
STAGE = {"name": "blend", "space": "parameters", "warm_start": False, "candidates": 12, "population": 4}
REWARDS = """
import os
def brief(rows, responses): return [-len(each) * float(os.environ.get("JUDGE_MODEL", 1)) for each in responses]
def wordy(rows, responses): return [len(each) for each in responses]
"""


def contents(folder):
    return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def replace_in(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def reward_recipe(folder, code=REWARDS, **keys):
    (folder / "rewards.py").write_text(code)
    (folder / "own.json").write_text(json.dumps(tiny.random_rows(30)))
    task = {"name": "own", "data": "own.json", "prompt": "text", "reward": "rewards.py:brief"}
    return tiny.write_recipe(
        folder, "ab", [task | {"generation": {"max_gen_toks": 4}}, "choice"], stages=[STAGE], **keys
    )


def test_whatever_decides_the_scores_is_refused_when_changed_with_nothing_lost(planted, search, cli, monkeypatch):
    recipe = reward_recipe(planted)
    folder, task = search(recipe).folder, planted / "tasks" / "choice.yaml"
    before = contents(folder)
    for file, old, new, named in [
        (recipe, ":brief", ":wordy", "reward"),
        (planted / "rewards.py", "-len", "len", "reward"),
        (planted / "own.json", '"label": 0', '"label": 9', "data"),
        (task, "doc_to_target: label", "doc_to_target: 0", "doc_to_target"),
        (task, "higher_is_better: true", "higher_is_better: false", "metric_list"),
        (planted / "tasks" / "rows.py", "splits = ", "splits =  ", "custom_dataset"),
    ]:
        original = file.read_text()
        replace_in(file, old, new)
        assert named in cli("search", recipe, "--out", folder, fails=True).err.partition("(")[2]
        file.write_text(original)
    monkeypatch.setenv("JUDGE_MODEL", "2")
    assert "JUDGE_MODEL differs" in cli("search", recipe, "--out", folder, fails=True).err
    monkeypatch.delenv("JUDGE_MODEL")
    assert "left as it is" in search(recipe).output.err and contents(folder) == before


def test_the_example_judge_keys_its_answers_by_its_model_alone(monkeypatch):
    from test_rewards import JUDGE

    def version(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        return reward.Reward(JUDGE, "judge").depends_on

    assert version(JUDGE_MODEL="a") == version(JUDGE_KEY="new", JUDGE_URL="moved") != version(JUDGE_MODEL="b")


def test_another_budget_keeps_the_finished_run(planted, search, cli):
    first = search(tiny.write_recipe(planted, "ab", ["prose"], stages=[STAGE]))
    second = search(tiny.write_recipe(planted, "ab", ["prose"], stages=[STAGE | {"candidates": 4}]))
    kept = first.folder / "earlier" / "1"
    assert len(second.history) == 4 and json.loads((kept / "result.json").read_text()) == first.result
    cli("apply", kept, "--out", planted / "again")
    cli("report", kept)
    assert (planted / "again" / "model.safetensors").read_bytes() == first.weights != second.weights


def test_a_run_that_failed_before_its_first_score_takes_a_mended_recipe(planted, search, cli, monkeypatch):
    monkeypatch.setattr(reward, "RETRY_DELAYS", ())
    cli("search", reward_recipe(planted, "def brief(*_): 1 / 0"), "--out", planted / "run", fails=True)
    assert search(reward_recipe(planted)).history


def test_a_run_of_format_1_is_left_as_it_is_or_kept_when_extended(tmp_path, search, cli, monkeypatch):
    project = shutil.copytree(STORED, tmp_path / "project")
    tiny.write_task(project, "choice", "multiple_choice", tiny.random_rows(40))
    state = json.loads((project / "run" / "run.json").read_text())
    recipe = yaml.safe_load(json.dumps(state["recipe"]).replace('"../', '"./'))
    cli("apply", project / "run", "--out", project / "run" / "model")
    state["model"] = location.fingerprint_files(sorted((project / "run" / "model").iterdir()))
    (project / "run" / "run.json").write_text(json.dumps(state))
    cli("report", project / "run")
    before = contents(project / "run")

    def run(**changes):
        recipe["stages"][0] |= changes
        (project / "recipe.yaml").write_text(yaml.safe_dump(recipe))
        return project / "recipe.yaml"

    assert "left as it is" in search(run()).output.err and before.items() <= contents(project / "run").items()
    assert "method differs" in cli("search", run(method="ties"), "--out", project / "run", fails=True).err
    started = []
    original = ParameterSpace.starting_from
    monkeypatch.setattr(
        ParameterSpace, "starting_from", lambda space, saved: started.append(saved) or original(space, saved)
    )
    assert len(search(run(method="dare_ties", candidates=6)).history) == 6
    assert started == [*SavedMerge.read(STORED / "run" / "merge.yaml").stages]
    assert contents(project / "run" / "earlier" / "1") == {k: v for k, v in before.items() if len(k.parts) == 1}


def test_a_source_that_is_overwritten_stops_the_run_and_poisons_nothing(planted, search):
    recipe, weights = tiny.write_recipe(planted, "ab", ["prose"], stages=[STAGE]), planted / "b" / "model.safetensors"
    calm, original = search(recipe, out="calm"), weights.read_bytes()
    with pytest.raises(InputError, match="of the source 'b', changed while it was in use"):
        evomerge.search(
            recipe, planted / "run", on_generation=lambda _: shutil.copyfile(planted / "a" / weights.name, weights)
        )
    weights.write_bytes(original)
    resumed = search(recipe)
    assert resumed.weights == calm.weights and resumed.result["holdout"] == calm.result["holdout"]


def zeros_in(file, share):
    content = bytearray(file.read_bytes())
    content[int(len(content) * share) : int(len(content) * share) + 40] = bytes(40)
    file.write_bytes(content)


def cut_a_value(file):
    with closing(sqlite3.connect(file)) as database, database:
        database.execute("UPDATE memo SET value = substr(value, 1, 20) WHERE rowid = 3")


def test_what_can_be_made_again_is(planted, search):
    recipe = tiny.write_recipe(planted, "ab", ["prose"], stages=[STAGE])
    good = search(recipe, out="good")
    for number, (name, damage) in enumerate(
        [
            ("history.jsonl", lambda file: zeros_in(file, 0.5)),
            ("result.json", os.remove),
            ("merge.yaml", lambda file: file.write_text("{")),
            ("state.sqlite", lambda file: zeros_in(file, 0)),
            ("state.sqlite", lambda file: os.truncate(file, 9000)),
            ("state.sqlite", cut_a_value),
        ]
    ):
        folder = shutil.copytree(good.folder, planted / str(number))
        damage(folder / name)
        if name == "state.sqlite":
            shutil.rmtree(folder / "model")  # or the finished run would not need its state
        again = search(recipe, out=str(number))
        assert again.weights == good.weights and again.merge == good.merge and len(again.history) == 12


def test_a_folder_survives_an_interrupted_replacement(tmp_path, monkeypatch):
    def interrupted(source, target, replace=os.replace):
        if source.name == "new":
            raise KeyboardInterrupt
        replace(source, target)

    (folder := tmp_path / "model").mkdir()
    (folder / "weights").write_text("old")
    monkeypatch.setattr(os, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt), atomic_path(folder) as draft:
        draft.mkdir()
    assert (folder / "weights").read_text() == "old" and list(tmp_path.iterdir()) == [folder]


def test_a_reward_that_hangs_is_reported_and_stops_at_the_time_limit(tmp_path, monkeypatch, caplog):
    (tmp_path / "slow.py").write_text("def slow(rows, _):\n    rows[0]['over'].wait(60)")
    monkeypatch.setattr(reward, "FIRST_WARNING_SECONDS", 0.01)
    slow, over = reward.Reward(tmp_path / "slow.py", "slow", 0.1), threading.Event()
    with pytest.raises(InputError, match="has not answered"):
        slow([{"over": over}], ["a"], SqliteCache())
    over.set()
    assert "Still waiting for the reward slow.py:slow" in caplog.text


def test_one_ctrl_c_stops_a_reward_that_hangs_in_threads_of_its_own(planted):
    code = (
        "import sys, time\nfrom concurrent.futures import ThreadPoolExecutor\ndef brief(*_):\n"
        "    print('hanging', file=sys.stderr, flush=True)\n    ThreadPoolExecutor().submit(time.sleep, 1000).result()"
    )
    start = "import signal, evomerge.cli as c; signal.signal(signal.SIGINT, signal.default_int_handler); c.main()"
    command = [sys.executable, "-c", start, "search", reward_recipe(planted, code), "--out", planted / "run"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert any("hanging" in line for line in process.stderr)
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 130 and "The same command goes on" in process.stderr.read()
        finally:
            process.kill()


def test_a_stage_that_only_sets_a_budget_is_the_default_search(planted, search):
    shutil.rmtree(planted / "base")
    run = search(
        tiny.write_recipe(planted, "ab", ["prose"], stages=[{"name": "s", "space": "parameters", "candidates": 3}])
    )
    assert json.loads((run.folder / "run.json").read_text())["recipe"]["stages"][0]["method"] == "linear"
    assert "plain average" in [each["origin"] for each in run.result["stages"][0]["finalists"]]


@pytest.mark.parametrize("options", [[], ["--adapter"]])
@pytest.mark.parametrize("method", ["linear", "ties", "nuslerp"])
def test_nan_in_a_source_is_named_and_nothing_is_written(planted, cli, method, options):
    broken = tiny.load(planted / "b")
    broken.model.layers[1].mlp.down_proj.weight[0, 0] = torch.nan
    tiny.save(broken, planted / "b")
    merge = write_merge(planted, method, {"a": 0.5, "b": 0.5})
    message = cli("apply", merge, "--out", planted / "out", *options, fails=True).err
    assert "the source 'b' holds NaN or infinity in model.layers.1.mlp.down_proj.weight" in message
    assert not list(planted.glob("*out*"))


def test_an_overflow_is_named(planted):
    large = tiny.load(planted / "b")
    large.model.norm.weight[0] = 2e5
    tiny.save(large, planted / "b")
    with pytest.raises(InputError, match=r"model.norm.weight overflows float16.*2e\+05 in the source 'b'"):
        write(sources_of(planted, "b", dtype="float16"), planted / "out")


def test_only_what_a_loader_reads_is_written_and_no_local_path(tmp_path, cli):
    write_adapters(tmp_path, "llama", {}, {})
    for name in ("tokenizer_training_corpus.txt", "tokenizer_train.log", "churn.model", "vocab.notes"):
        (tmp_path / "base" / name).write_text("PRIVATE")
    replace_in(tmp_path / "base" / "tokenizer_config.json", "{", f'{{"name_or_path": "{tmp_path}",')
    merge = write_merge(tmp_path, "task_arithmetic", {"a": 0.5, "b": 0.5})
    for name, options in {"whole": [], "adapter": ["--adapter"]}.items():
        cli("apply", merge, "--out", tmp_path / name, *options)
        written = contents(tmp_path / name)
        assert not [file for file, content in written.items() if b"PRIVATE" in content or bytes(tmp_path) in content]
        assert len({(tmp_path / name / file).stat().st_mode for file in written}) == 1


def test_an_adapter_that_misses_much_must_be_asked_for_and_its_card_says_so(planted, cli):
    command = (
        "apply",
        write_merge(planted, "ties", {"a": 1, "b": 1}),
        "--out",
        planted / "out",
        "--adapter",
        "--rank",
        2,
    )
    assert "accept the loss with --max-error 0." in cli(*command, fails=True).err and not (planted / "out").exists()
    cli(*command, "--max-error", 1)
    assert "The adapter is not exact: it misses 8" in (planted / "out" / "README.md").read_text()


@pytest.fixture
def base_of_adapter(planted):
    """Returns where an adapter with these settings is laid, beside the recipe's base."""
    tiny.save(tiny.load(planted / "a"), planted / "base-Instruct")
    get_peft_model(tiny.load(planted / "a"), LoraConfig()).save_pretrained(planted / "adapter")
    saved = json.loads((planted / "adapter" / "adapter_config.json").read_text())

    def opened(**changes):
        (planted / "adapter" / "adapter_config.json").write_text(json.dumps(saved | changes))
        return sources_of(planted, "base", "adapter").locations["adapter"].base

    return opened


def test_the_recipes_base_never_stands_in_for_another_name(planted, base_of_adapter, cli):
    for declared in ("/elsewhere/base", "owner/base", "C:\\models\\base", None):
        assert base_of_adapter(base_model_name_or_path=declared).path.name == "base"
    for declared in ("/elsewhere/base-Instruct", "C:\\models\\base-Instruct"):
        with pytest.raises(InputError, match="base-Instruct, which is not here"):
            base_of_adapter(base_model_name_or_path=declared)
    for declared in ("./base-Instruct", "base-Instruct", str(planted / "base-Instruct")):
        assert base_of_adapter(base_model_name_or_path=declared).path.name == "base-Instruct"
    assert (
        "base-Instruct, and not on the recipe's base"
        in cli("check", tiny.write_recipe(planted, ["adapter"], ["prose"])).out
    )


def test_the_revision_of_an_adapters_base_counts(planted, base_of_adapter, monkeypatch):
    asked = []
    monkeypatch.setattr(location, "_download", lambda *given: asked.append(given[:2]) or planted / "a")
    base_of_adapter(base_model_name_or_path="owner/base", revision="step100")
    base_of_adapter(base_model_name_or_path="/cache/models--owner--other/snapshots/abc123")
    unpinned = {each for each in asked if each[1] != "a"}  # later calls name the commit, which is the folder's name
    assert unpinned == {("owner/base", "step100"), ("owner/other", "abc123")}


@pytest.mark.parametrize("start", ["lora_ga", "astra", "OLoRA", "pissa_niter_4", "tomorrows"])
def test_an_initialisation_that_is_not_known_to_be_right_is_refused(base_of_adapter, start):
    assert base_of_adapter(init_lora_weights="Gaussian", tomorrows_option=None)
    with pytest.raises(InputError, match=f"initialised by {start}"):
        base_of_adapter(init_lora_weights=start)
    with pytest.raises(InputError, match="uses tomorrows_option"):
        base_of_adapter(tomorrows_option=True)


def test_a_wrong_base_shows_in_the_task_vectors(planted, cli):
    recipe, base = tiny.write_recipe(planted, "ab", ["prose"]), tiny.load(planted / "base")
    assert "task vector" not in cli("check", recipe).out and "another model" not in cli("check", recipe).out
    for seed, name in enumerate("ab"):
        tiny.save(tiny.perturbed(tiny.perturbed(base, 0.1, 5), 0.005, seed), planted / name)
    assert "They seem to be tuned from another model" in cli("check", recipe).out
    tiny.save(tiny.make_model(seed=77), planted / "base")
    assert "'a' does not descend from the base: its task vector is 1." in cli("check", recipe, fails=True).err
