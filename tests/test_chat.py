"""Chat templates and thinking, against lm-eval and stock transformers."""

import json

import lm_eval
import pytest
import tiny
import torch
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from parts import evaluator_of

from evomerge.commands.prepare import prepare
from evomerge.engine.requests import GenerateRequest
from evomerge.engine.stop_checker import StopChecker
from evomerge.fitness.results import DocumentBatch
from evomerge.recipe.loading import open_recipe
from evomerge.runtime.options import Options

TEMPLATE = (
    "{{ mood or '' }}{% for tool in tools or [] %}{{ tool.name }}.{% endfor %}"
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}</s>{% endfor %}{{ 'a:' if add_generation_prompt }}"
)


def give_template(folder, template=TEMPLATE):
    (folder / "chat_template.jinja").write_text(template)


def our_result(recipe):
    ready = prepare(open_recipe(recipe).validated(), Options())
    sources = ready.plan.sources
    (task,) = ready.plan.tasks
    batch = DocumentBatch(task, tuple(sorted(task.documents, key=lambda document: document.number)))
    return next(evaluator_of(sources).evaluate([[*sources.models.values()][-1]], [batch])).tasks[0]


def lm_evals_samples(folder, model_options, **options):
    model = HFLM(str(folder / "a"), batch_size=1, device="cpu", **model_options)
    manager = TaskManager(include_path=str(folder / "tasks"), include_defaults=False)
    return lm_eval.simple_evaluate(model, tasks=["task"], task_manager=manager, bootstrap_iters=0, **options)[
        "samples"
    ]["task"]


@pytest.mark.parametrize("kind", ["generate_until", "loglikelihood"])
def test_a_system_prompt_and_few_shot_turns_are_lm_evals(tmp_path, kind):
    give_template(tiny.save(tiny.make_model(), tmp_path / "a"))
    tiny.write_task(tmp_path, "task", kind, tiny.random_rows(10), train=tiny.random_rows(9, seed=1))
    options = {"apply_chat_template": True, "fewshot_as_multiturn": True, "system_instruction": "be", "num_fewshot": 2}
    expected = lm_evals_samples(tmp_path, {"chat_template_args": {"mood": "glad"}}, **options)
    task = {
        "name": "task",
        "split": "test",
        "chat": True,
        "system": "be",
        "num_fewshot": 2,
        "template_kwargs": {"mood": "glad"},
    }
    task_result = our_result(tiny.write_recipe(tmp_path, ["a"], [task], holdout=0))
    assert [each.instances[0].args[0] for each in task_result.batch.documents] == [
        each["arguments"][0][0] for each in expected
    ]
    if kind == "generate_until":
        assert [each.text for each in task_result.written] == [each["resps"][0][0] for each in expected]
    else:
        assert task_result.values == pytest.approx([each["resps"][0][0][0] for each in expected], rel=1e-5)


def test_thinking_is_stripped_as_lm_eval_strips_it(tmp_path):
    tiny.save(tiny.make_model(), tmp_path / "a")
    settings = {"generation_kwargs": {"until": ["???"], "max_gen_toks": 24}}
    tiny.write_task(tmp_path, "task", "generate_until", tiny.random_rows(20), **settings)
    plain = "".join(each["resps"][0][0] for each in lm_evals_samples(tmp_path, {}))
    marker = max(tiny.LETTERS, key=plain.count)
    expected = [each["resps"][0][0] for each in lm_evals_samples(tmp_path, {"think_end_token": marker})]
    rows = [row | {"options": [answer] * 3} for row, answer in zip(tiny.random_rows(20), expected, strict=True)]
    tiny.write_task(tmp_path, "task", "generate_until", rows, **settings)
    assert our_result(tiny.write_recipe(tmp_path, ["a"], [{"name": "task", "think_end": marker}], holdout=0)).score == 1
    assert our_result(tiny.write_recipe(tmp_path, ["a"], ["task"], holdout=0)).score < 1


@pytest.mark.parametrize("marker", ["??", "<s>"])
def test_a_stop_string_counts_only_after_the_thinking(marker):
    tokenizer = tiny.make_tokenizer()
    answer, request = (
        tokenizer.encode(f"x\ny{marker}\n\nzz\nmore"),
        GenerateRequest((2,), 99, ("\n",), (), think_end=marker),
    )
    stop_checker = StopChecker(tokenizer, {})
    length = next(filter(None, (stop_checker.finished_length(request, answer[: n + 1], n) for n in range(len(answer)))))
    assert stop_checker.finished_length(request, answer, 0) == length
    assert stop_checker.completion(request, answer[:length])[:2] == (f"x\ny{marker}\n\nzz\n", False)


def test_only_assistant_turns_are_scored_and_tools_reach_the_template(tmp_path):
    give_template(tiny.save(tiny.make_model(), tmp_path / "a"))
    turns = [
        {"role": role, "content": text}
        for role, text in zip(["user", "assistant"] * 2, ["hi", "yo", "ok", "zzz"], strict=True)
    ]
    (tmp_path / "x.jsonl").write_text(json.dumps({"talk": turns, "tools": [{"name": "saw"}]}))
    task = {"name": "own", "data": "x.jsonl", "messages": "talk"}
    task_result = our_result(tiny.write_recipe(tmp_path, ["a"], [task], holdout=0, task_path=None))
    parts = [tiny.make_tokenizer().encode(part) for part in ("saw.u:hi</s>a:", "yo</s>", "u:ok</s>a:", "zzz</s>")]
    labels = [token if index % 2 else -100 for index, part in enumerate(parts) for token in part]
    loss = tiny.load(tmp_path / "a")(
        torch.tensor([[t for part in parts for t in part]]), labels=torch.tensor([labels])
    ).loss
    assert task_result.score == pytest.approx((loss * 7 / 5).exp().item(), rel=1e-4)  # seven tokens, five bytes


def test_each_source_is_judged_in_its_own_template_and_the_merge_in_the_results(planted, search, cli):
    give_template(planted / "a")
    give_template(planted / "b", TEMPLATE.replace("</s>", "\n\n"))
    tiny.write_task(planted, "task", "loglikelihood", tiny.random_rows(24))
    stage = {"name": "blend", "space": "parameters", "warm_start": False, "candidates": 3}
    recipe = tiny.write_recipe(
        planted,
        ["base", "a", "b"],
        [{"name": "task", "chat": True}],
        stages=[stage],
        output={"like": "a"},
        keep_chat=False,
    )
    run = search(recipe)
    alone = json.loads(cli("eval", recipe, "a", "b", run.folder / "model", "--holdout", "--json").out)
    rows = {row["name"]: row["scores"] for row in (run.result["holdout"]["winner"], *run.result["holdout"]["rivals"])}
    assert [rows[name] for name in ("a", "b", "merge")] == [pytest.approx(scores) for scores in alone.values()]
    assert (run.folder / "model" / "chat_template.jinja").read_text() == TEMPLATE


def test_cut_off_answers_are_counted_and_endless_thinking_stops_the_search(planted, search, cli):
    stage = {"name": "blend", "space": "parameters", "warm_start": False, "candidates": 3}
    task = {"name": "write", "generation": {"max_gen_toks": 1, "until": [], "suppress_tokens": [1]}}
    run = search(tiny.write_recipe(planted, "ab", [task], stages=[stage]))
    assert run.result["holdout"]["winner"]["cut_off"] == {"write": 1.0} and "100.0% of its answers" in run.output.out
    thinking = tiny.write_recipe(planted, "ab", [task | {"think_end": "</think>"}], stages=[stage])
    assert (
        "reached the token limit before '</think>'"
        in cli("search", thinking, "--out", planted / "other", fails=True).err
    )
