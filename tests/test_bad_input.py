"""Each fault gets a short message that names it, and nothing is lost."""

import shutil

import pytest
import tiny
from filelock import FileLock

STAGE = {"name": "blend", "space": "parameters", "warm_start": False, "candidates": 3}
FLOW = {"name": "route", "space": "data_flow"}


@pytest.fixture
def refused(cli, planted, monkeypatch):
    """The message for a recipe, which must come before the engine starts."""

    def run(recipe):
        monkeypatch.setattr("evomerge.runtime.launch.start_engine", None)
        message = cli("search", recipe, "--out", planted / "run", fails=True).err
        assert not (planted / "run").exists()
        return message[message.index("error: ") :]

    return run


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"stage": []}, "unknown key 'stage'. Did you mean 'stages'?"),
        ({"stages": [STAGE | {"candiates": 3}]}, "stages[0]: unknown key 'candiates'. Did you mean 'candidates'?"),
        ({"stages": [STAGE | {"method": "dare-ties"}]}, "Did you mean 'dare_ties'?"),
        ({"stages": [STAGE | {"candidates": -1}]}, "stages[0].candidates: Input should be greater than 0, not -1"),
        ({"stages": [STAGE | {"scaling": "none"}]}, "'scaling' belongs to a stage with `space: data_flow`"),
        ({"stages": [STAGE | {"models": ["a", "route"]}, FLOW]}, "stage 'route', which does not come before it"),
        ({"stages": [STAGE, FLOW | {"models": ["a"]}]}, "nothing uses stage 'blend'"),
        ({"stages": [STAGE | {"freeze": ["emded"]}]}, "no tensor's name contains 'emded'"),
        ({"stages": [STAGE | {"selection": 999}]}, "a selection of 999 leaves none"),
        ({"stages": [STAGE | {"method": "ties"}], "base": None}, "ties needs `base`"),
        ({"models": ["a", "gone"]}, "model 'gone': there is no folder"),
        ({"base": "nobody/nothing"}, "'nobody/nothing' is not a folder, and the Hub did not provide it"),
        ({"tasks": ["choise"]}, "unknown task 'choise'. Did you mean 'choice'?"),
        ({"tasks": [{"name": "choice", "metric": "bleu"}]}, "choice has no metric 'bleu'. Choose from: acc, acc_norm."),
        ({"tasks": [{"name": "choice", "split": "dev"}]}, "choice has no split 'dev'"),
        ({"holdout": ["choice"]}, "every document of 'choice' is held out"),
        ({"holdout": 20}, "below 1, not 20"),
    ],
)
def test_a_fault_in_the_recipe(planted, refused, changes, expected):
    assert expected in refused(tiny.write_recipe(planted, **({"models": "ab", "tasks": ["choice"]} | changes)))


@pytest.mark.parametrize(
    ("changes", "stage", "expected"),
    [
        ({"hidden_size": 64}, FLOW, "the shapes of"),
        ({"layers": 2}, STAGE, "blending needs equally many layers"),
        ({"rms_norm_eps": 0.01}, STAGE, "rms_norm_eps is 1e-06 in 'a' but 0.01 in 'odd'"),
    ],
)
def test_models_that_do_not_go_together(planted, refused, changes, stage, expected):
    tiny.save(tiny.make_model(**changes), planted / "odd")
    assert expected in refused(tiny.write_recipe(planted, ["a", "odd"], ["choice"], stages=[stage]))


def test_scales_that_cannot_be_folded(planted, refused):
    tiny.save(tiny.make_model("bloom"), planted / "odd")
    assert "set `scaling: none`" in refused(tiny.write_recipe(planted, ["odd"], ["choice"], stages=[FLOW], base=None))


def test_a_task_that_executes_answers_needs_its_option(planted, refused, cli):
    tiny.write_task(planted, "code", "generate_until", tiny.random_rows(8), unsafe_code=True)
    recipe = tiny.write_recipe(planted, "ab", ["code"])
    assert "--allow-code-execution" in refused(recipe)
    cli("check", recipe, "--allow-code-execution")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", "must hold keys and values"),
        ("models: {a: x, a: y}", "'a' is given twice"),
        ("models:\n\t- a", "line 2"),
        ("x: " + "[" * 99 + "]" * 99, "nests deeper"),
        (
            "k0: &k0 [1]\n" + "".join(f"k{n + 1}: &k{n + 1} [*k{n}, *k{n}, *k{n}]\n" for n in range(30)),
            "1,000,000 values",
        ),
        ("models: !!python/object/apply:os.getcwd []", "not valid YAML"),
    ],
    ids=["empty", "repeated key", "tab", "deep", "aliases", "code"],
)
def test_a_file_that_is_no_recipe(planted, refused, text, expected):
    (planted / "bad.yaml").write_text(text)
    assert expected in refused(planted / "bad.yaml")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recipe_saved_on_windows_is_the_same_recipe(planted, cli, encoding):
    recipe = tiny.write_recipe(planted, "ab", ["choice"])
    (planted / "windows.yaml").write_text(recipe.read_text(), encoding=encoding, newline="\r\n")
    assert cli("check", planted / "windows.yaml").out == cli("check", recipe).out


def test_out_replaces_only_this_run(planted, search, cli):
    recipe = tiny.write_recipe(planted, "ab", ["choice"], stages=[STAGE])
    first = search(recipe)
    assert search(recipe).weights == first.weights

    def message(*command):
        return cli(*command, fails=True).err

    assert "not empty" in message("search", recipe, "--out", planted / "a")
    assert "not empty" in message("apply", first.folder, "--out", planted / "a")
    other = tiny.write_recipe(planted, "ab", ["choice"], name="other", stages=[STAGE], seed=5)
    assert "(recipe.seed differs)" in message("search", other, "--out", first.folder)
    with FileLock(first.folder / ".lock"):
        assert "another search is running" in message("search", recipe, "--out", first.folder)
    (first.folder / "model" / "notes.txt").write_text("mine")
    assert "has changed since the search wrote it" in message("search", recipe, "--out", first.folder)
    assert (first.folder / "model" / "model.safetensors").read_bytes() == first.weights


def test_apply_follows_a_moved_source_and_refuses_a_changed_one(planted, search, cli):
    run = search(tiny.write_recipe(planted, "ab", ["choice"], stages=[STAGE]))
    shutil.move(planted / "a", planted / "elsewhere")
    apply = ["apply", run.folder, "--out", planted / "again"]
    assert "there is no folder" in cli(*apply, fails=True).err
    assert "not the ones that this merge was made from" in cli(*apply, "--source", f"a={planted / 'b'}", fails=True).err
    cli(*apply, "--source", f"a={planted / 'elsewhere'}")
    assert (planted / "again" / "model.safetensors").read_bytes() == run.weights
