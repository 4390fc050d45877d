"""Tasks against lm-eval itself, and the splits that keep a search honest."""

import json
from types import SimpleNamespace

import lm_eval
import pytest
import tiny
import yaml
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from parts import engine_of, evaluator_of, run_model

from evomerge.commands.prepare import prepare
from evomerge.fitness.lm_eval_task import LmEvalTask
from evomerge.fitness.objective import Objective
from evomerge.fitness.results import DocumentBatch, Evaluation, TaskResult
from evomerge.recipe.loading import open_recipe
from evomerge.runtime.options import Options


def prepared(folder, tasks, **keys):
    return prepare(open_recipe(tiny.write_recipe(folder, ["a"], tasks, **keys)).validated(), Options())


def by_lm_eval(folder, task, shots=0):
    model = HFLM(str(folder / "a"), batch_size=1, device="cpu", dtype="float32")
    manager = TaskManager(include_path=str(folder / "tasks"), include_defaults=False)
    return lm_eval.simple_evaluate(model, tasks=[task], task_manager=manager, num_fewshot=shots, bootstrap_iters=0)


@pytest.mark.parametrize("adds_bos", [False, True])
@pytest.mark.parametrize(
    ("kind", "shots"),
    [*((kind, 0) for kind in tiny.KINDS), ("multiple_choice", 2), ("multiple_choice", 9), ("generate_until", 9)],
)
def test_each_answer_is_lm_evals(tmp_path, kind, shots, adds_bos):
    """Nine examples, and the rolling text, are longer than the model takes."""
    tiny.save(tiny.make_model(), tmp_path / "a", adds_bos)
    rows = tiny.random_rows(10)
    if kind == "loglikelihood_rolling":
        rows[0]["text"] *= 60
    prompt = {"doc_to_text": "{{text}}{{ ' ' * (label - 1) }}"} if kind == "loglikelihood" else {}
    tiny.write_task(tmp_path, "task", kind, rows, train=tiny.random_rows(12, seed=1), **prompt)
    expected = by_lm_eval(tmp_path, "task", shots)

    ready = prepared(tmp_path, [{"name": "task", "num_fewshot": shots, "split": "test"}], holdout=0)
    (task,), models = ready.plan.tasks, [ready.plan.sources.models["a"]]
    engine = engine_of(ready.plan.sources)

    def answer(request):
        return run_model(engine, *models, [request])[0]

    for document in task.documents:
        for ours, theirs in zip(
            document.respond(answer), expected["samples"]["task"][document.number]["resps"], strict=True
        ):
            assert ours[0] == (theirs[0] if kind == "generate_until" else pytest.approx(theirs[0], rel=1e-5))
    (result,) = evaluator_of(ready.plan.sources).evaluate(models, [DocumentBatch(task, tuple(task.documents))])
    assert result.scores["task"] == pytest.approx(expected["results"]["task"][f"{task.metric},none"], rel=1e-5)


@pytest.mark.parametrize(("metric", "lengths"), [("acc", [1, 1]), ("acc_norm", [2, 3]), ("acc_bytes", [6, 3])])
def test_choices_are_normalised_as_the_metric_does(metric, lengths):
    assert LmEvalTask.choice_lengths(SimpleNamespace(metric=metric), ["はい", "yes"]).tolist() == lengths


@pytest.mark.parametrize("by_size", [True, False])
def test_a_group_scores_as_in_lm_eval(tmp_path, cli, by_size):
    tiny.save(tiny.make_model(), tmp_path / "a")
    for name, count in (("small", 7), ("large", 30)):
        tiny.write_task(tmp_path, name, "multiple_choice", tiny.random_rows(count, seed=count))
    average = {"metric": "acc_norm", "weight_by_size": by_size}
    group = {"group": "both", "task": ["small", "large"], "aggregate_metric_list": [average]}
    (tmp_path / "tasks" / "both.yaml").write_text(yaml.safe_dump(group))
    scores = json.loads(cli("eval", tiny.write_recipe(tmp_path, ["a"], ["both"], holdout=0), "a", "--json").out)
    assert scores == {"a": {"both": pytest.approx(by_lm_eval(tmp_path, "both")["results"]["both"]["acc_norm,none"])}}


def test_no_held_out_document_reaches_a_search_as_a_copy_an_example_or_a_stages_task(planted):
    rows = [row | {"text": f"{row['text']} z{tiny.LETTERS[index]}z"} for index, row in enumerate(tiny.random_rows(20))]
    for name in ("twice", "other"):
        tiny.write_task(planted, name, "multiple_choice", rows + rows, fewshot_split="test", num_fewshot=2)
    stage = {"name": "blend", "space": "parameters", "fitness": {"tasks": ["other"]}}
    search_plan = prepared(planted, ["twice"], stages=[stage]).plan
    held = {document.row["text"][-3:] for document in search_plan.tasks[0].holdout}
    prompts = [
        d.instances[0].args[0]
        for task in (*search_plan.tasks, *search_plan.stage_tasks["blend"])
        for d in task.documents
    ]
    assert len(held) == 5 and len(prompts) == 60
    assert not any(mark in prompt for mark in held for prompt in prompts)


def test_a_limit_is_a_sample_and_the_training_split_is_searched(planted):
    tiny.write_task(planted, "task", "multiple_choice", tiny.random_rows(5), train=tiny.random_rows(100, seed=1))
    (task,) = prepared(planted, [{"name": "task", "limit": 10}], holdout=0).plan.tasks
    numbers = [document.number for document in task.documents]
    assert len(numbers) == 10 and max(numbers) > 50


def test_a_perplexity_counts_downwards_and_does_not_drown_an_accuracy(planted):
    tasks = prepared(planted, ["choice", "prose"]).plan.tasks

    def result(*scores):
        task_results = tuple(TaskResult(DocumentBatch(task, ()), [0], [None], [[]]) for task in tasks)
        for each, score in zip(task_results, scores, strict=True):
            each.__dict__["score"] = score
        return Evaluation(task_results, 0, None)

    fitness = Objective(tasks, {"a": result(0.5, 200.0)}).fitness
    assert fitness(result(0.5, 190.0)) > fitness(result(0.5, 200.0)) > fitness(result(0.5, 1e30))
    assert fitness(result(0.6, 210.0)) > fitness(result(0.5, 200.0))
    assert fitness(result(0.9, float("nan"))) < fitness(result(0.0, float("inf")))
