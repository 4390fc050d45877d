"""What a user does with a merge before shipping it: `ask`, `eval`, `--scale`, and a point of the front."""

import json
import logging
import re

import pytest
import tiny
import torch
import yaml
from parts import blend_of, sources_of
from scipy import stats

from evomerge.checkpoint import download_progress
from evomerge.commands.ask import read_prompts
from evomerge.logs import logging_to_stderr
from evomerge.merge.graph import MergeGraph
from evomerge.run.terminal import showing_progress

TEMPLATE = "{% for turn in messages %}Q: {{ turn.content }}{% endfor %}{{ '\\nA:' if add_generation_prompt }}"


def saved_blend(folder, **weights):
    graph = MergeGraph.of(sources_of(folder, "base", "a", "b"), [blend_of("task_arithmetic", weights)])
    (folder / "saved.yaml").write_bytes(graph.to_saved().files()["merge.yaml"])
    return folder / "saved.yaml"


def stock_answer(folder, text):
    prompt = torch.tensor([tiny.make_tokenizer().encode(text)])
    output = tiny.load(folder).generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=6)
    return tiny.make_tokenizer().decode(output[0, prompt.shape[1] :], skip_special_tokens=True).strip()


@pytest.mark.parametrize("chats", [False, True])
def test_ask_gives_the_answers_of_stock_transformers(planted, cli, chats):
    for name in ("base", "a", "b") if chats else ():
        (planted / name / "chat_template.jinja").write_text(TEMPLATE)
    merge = saved_blend(planted, a=0.7, b=0.4)
    cli("apply", merge, "--out", planted / "merge", "--scale", "b=2")
    (planted / "prompts.txt").write_bytes(b"\xef\xbb\xbfcd ef\r\n\r\n")
    options = ["--file", planted / "prompts.txt", "--max-tokens", 6, "--scale", "b=2", "--json"]
    rows = json.loads(cli("ask", merge, "ab c", *options).out)
    assert [row["prompt"] for row in rows] == ["ab c", "cd ef"] and list(rows[0]["answers"]) == [
        "merge",
        "a",
        "b",
        "base",
    ]
    for row in rows:
        for name, answer in row["answers"].items():
            text = f"Q: {row['prompt']}\nA:" if chats else row["prompt"]
            assert answer.removesuffix(" […]") == stock_answer(planted / name, text)


def test_ask_names_bad_input_and_keeps_control_characters_from_the_terminal(planted, cli):
    merge = saved_blend(planted, a=1.0, b=1.0)
    assert "\x1b" not in (shown := cli("ask", merge, "a\x1b[2J", "--max-tokens", 2).out) and "  base  " in shown
    (planted / "rows.csv").write_text("one,two\na,b\n")
    for options, cause in {
        (): "give a prompt",
        ("--file", planted / "rows.csv"): "needs a text under 'prompt'; it has one, two",
        ("a", "--chat"): "no chat template",
        ("a", "x" * 90): "prompt 2",
        ("a", "--scale", "base=2"): "only a, b can be scaled",
        ("a", "--scale", "c=2"): "no source 'c'",
        ("a", "--scale", "a=nan"): "finite",
        ("a", "--scale", "a"): "NAME=FACTOR",
    }.items():
        assert cause in cli("ask", merge, *options, fails=True).err


def test_ask_words_a_prompt_as_a_task_of_the_run_does(planted, search, cli):
    for name in ("base", "a", "b"):
        (planted / name / "chat_template.jinja").write_text(
            "{% for m in messages %}{{ m.content }} {% endfor %}{{ end }}"
        )
    (planted / "rows.csv").write_text("Text,label\n" + "".join(f"{each} x,a\n" for each in "abcdefgh"))
    common = {"data": "rows.csv", "answer": "label"}
    tasks = [
        common | {"name": "plain", "prompt": "Q: {{text}}\nA: ", "generation": {"until": "e"}},
        common | {"name": "chatty", "prompt": "text", "chat": True, "system": "s", "template_kwargs": {"end": "A:"}},
        common | {"name": "two", "prompt": "{{text}} {{row['label']}}"},
    ]
    stage = {"name": "blend", "space": "parameters", "warm_start": False, "candidates": 1}
    run = search(tiny.write_recipe(planted, "ab", tasks, stages=[stage], keep_chat=False)).folder

    def answers(*options):
        return json.loads(cli("ask", run, *options, "--max-tokens", 8, "--json").out)[0]["answers"]

    assert answers("cd", "--task", "plain") == answers("Q: cd\nA:", "--no-chat", "--until", "e")
    assert answers("cd", "--task", "chatty") == answers("s cd A:", "--no-chat") != answers("cd")
    for folder, task, cause in [
        (run, "plan", "mean 'plain'"),
        (run, "two", "['label', 'text']"),
        (run / "model", "plain", "not a run folder"),
    ]:
        assert cause in cli("ask", folder, "cd", "--task", task, fails=True).err


def test_ask_finds_the_column_of_prompts_in_any_capitals(tmp_path):
    (tmp_path / "rows.csv").write_text("ID,Text,PROMPT\n1,a,b\n")
    assert read_prompts(tmp_path / "rows.csv") == ["b"]


def test_a_terminal_gets_each_phase_before_its_messages(monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    with logging_to_stderr(), showing_progress(quiet=False) as progress:
        for phase in ("first", "second"):
            progress.on_phase_begin(phase, total=2, unit="steps")
            logging.getLogger("evomerge").info("within the %s", phase)
            progress.on_progress(None)
    lines = re.findall(r"\[0:00:\d\d\] \w+|within the \w+", capsys.readouterr().err)
    assert [line.split()[-1] for line in lines] == ["first", "first", "second", "second"] and lines[0][0] == "["


def test_scale_multiplies_one_sources_task_vector(planted, cli):
    cli("apply", saved_blend(planted, a=0.7, b=0.4), "--out", planted / "out", "--scale", "a=0.5")
    models = (tiny.load(planted / name).parameters() for name in ("out", "base", "a", "b"))
    for ours, base, a, b in zip(*models, strict=True):
        torch.testing.assert_close(ours, base + 0.35 * (a - base) + 0.4 * (b - base))
    assert yaml.safe_load((planted / "out" / "merge.yaml").read_text())["stages"][0]["models"]["a"]["weight"] == 0.35


def test_eval_pairs_the_models_and_says_who_searched_on_the_documents(planted, search, cli):
    stages = [{"name": "blend", "space": "parameters", "warm_start": False, "candidates": 3}]
    run = search(recipe := tiny.write_recipe(planted, "ab", ["choice"], stages=stages))
    compared, (lead,) = (
        cli("eval", recipe, run.folder, "b", "--holdout"),
        [rival["differences"]["choice"] for rival in run.result["holdout"]["rivals"] if rival["name"] == "b"],
    )
    assert f"{lead['low']:+.3f}..{lead['high']:+.3f}" in compared.out and "searched on" not in compared.err
    low, high = run.result["holdout"]["winner"]["intervals"]["choice"]
    exact = stats.binomtest(round(30 * run.result["holdout"]["winner"]["scores"]["choice"]), 30).proportion_ci()
    assert f"({low:.3f}..{high:.3f})" in compared.out and (low, high) == pytest.approx(exact, abs=0.07)
    assert "searched on 90 of these 90 documents of choice" in cli("eval", recipe, run.folder / "model", "--json").err
    assert "needs a saved merge" in cli("eval", recipe, "a", "--scale", "a=2", fails=True).err


def test_any_point_of_the_front_ships_with_its_own_holdout_scores(planted, search, cli):
    for name in "ab":
        tiny.write_task(
            planted, name, "multiple_choice", tiny.choices_answered_by(tiny.load(planted / name), 80, ord(name))
        )
    stages = [{"name": "blend", "space": "parameters", "optimizer": "nsga2", "warm_start": False, "candidates": 12}]
    run = search(recipe := tiny.write_recipe(planted, "ab", ["a", "b"], stages=stages))
    front = run.result["stages"][0]["pareto"]
    assert [max(point["scores"][task] for point in front) for task in "ab"] == [1, 1] and len(front) > 1
    for number, point in enumerate(front[:2]):
        cli("apply", run.folder / point["merge"], "--out", out := planted / f"point {number}")
        (scores,) = json.loads(cli("eval", recipe, out, "--holdout", "--json").out).values()
        assert scores == pytest.approx(point["holdout"]["winner"]["scores"])
        assert f"| merge | {scores['a']:.3f} | {scores['b']:.3f} |" in (out / "README.md").read_text()
    with (run.folder / point["merge"]).open("a") as file:
        file.write("# edited\n")
    cli("apply", run.folder / point["merge"], "--out", planted / "edited")
    assert "## Scores" not in (planted / "edited" / "README.md").read_text()


def test_a_recipe_without_fitness_leads_on(planted, cli):
    (planted / "recipe.yaml").write_text("models: {a: ./a, b: ./b}")
    message = cli("check", planted / "recipe.yaml", fails=True).err
    assert "teacher: MODEL" in message and "evomerge apply" in message


def test_a_long_download_is_logged_and_draws_no_bar(monkeypatch, caplog, capsys):
    monkeypatch.setattr(download_progress, "SECONDS_BETWEEN_LINES", 0)
    with (
        caplog.at_level(logging.INFO),
        download_progress.logging_tqdm("x/y")(total=4e9, unit="B", mininterval=0) as bar,
    ):
        bar.update(1e9)
    assert "Downloading x/y: 1.00 of 4.00 GB." in caplog.text and capsys.readouterr() == ("", "")
