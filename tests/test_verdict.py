"""The verdict claims no more than the evidence: on simulated scores, and through whole searches."""

import copy
import json
import math
import statistics
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
import torch
from lm_eval.api.metrics import weighted_perplexity

from evomerge.errors import InputError
from evomerge.fitness import verdict
from evomerge.fitness.objective import Objective
from evomerge.fitness.results import DocumentBatch, Evaluation, TaskResult
from evomerge.fitness.settings import TaskSettings
from evomerge.fitness.task import Task

ASK = {"name": "own", "data": "own.jsonl", "prompt": "Q: {{text}}\nA:", "answer": "label", "choices": "options"}
BRIEF = [{"name": "blend", "space": "parameters", "warm_start": 4, "candidates": 4}]


@pytest.fixture(autouse=True)
def without_examples(request, monkeypatch):
    if "planted" not in request.fixturenames:
        monkeypatch.setattr(verdict, "compare_documents", lambda *_: None)


class FakeLmTask:
    def __init__(self, kind):
        self.metric, self.higher_is_better = kind, kind != "perplexity"
        self.aggregate = weighted_perplexity if kind == "perplexity" else statistics.fmean


def task_of(families, kind="accuracy", name="task", **settings):
    """`families` has the family of each held-out document."""
    lm_task = FakeLmTask(kind)
    documents = [SimpleNamespace(family=family, lm_task=lm_task, is_truncated=False) for family in families]
    return Task(TaskSettings(name=name, **settings), documents, documents, True)


def result_of(*pairs):
    task_results = (
        TaskResult(DocumentBatch(task, tuple(task.holdout)), values, [None] * len(values), []) for task, values in pairs
    )
    return Evaluation(tuple(task_results), 0, None)


def judged(winner, **rivals):
    return verdict.compute_verdict(
        winner, rivals, {}, Objective([task_result.batch.task for task_result in winner.tasks], rivals)
    )


def right(task, share):
    """The first documents are right and the others wrong, so that a higher share wins wherever the two differ."""
    count = round(share * len(task.holdout))
    return task, [1.0] * count + [0.0] * (len(task.holdout) - count)


def random_values(kind, families, rng, lead=0.0):
    """Each model is better at some families than at others, so documents of one family are no separate evidence."""
    skill = rng.normal(lead, 1, max(families) + 1)[families] + rng.normal(size=len(families))
    if kind == "accuracy":
        return (skill > -0.5).astype(float).tolist()
    if kind == "reward":
        return np.exp(skill).tolist()  # skewed, with no upper bound
    lengths = 5 + np.arange(len(families)) % 40
    return list(zip((lengths * (0.1 * skill - 2)).tolist(), lengths.tolist(), strict=True))


@pytest.mark.parametrize("kind", ["accuracy", "perplexity", "reward"])
@pytest.mark.parametrize("groups", [2, 4, 6, 7, 10, 25, 100, 1000])
def test_of_two_equally_good_models_one_is_called_better_at_most_once_in_twenty(kind, groups):
    rng, words = np.random.default_rng(groups), []
    for trial in range(60 if groups == 1000 else 200):
        sizes = rng.geometric(0.2, groups) if trial % 2 and groups < 1000 else np.ones(groups, int)
        families = np.repeat(np.arange(groups), sizes)
        task = task_of(families.tolist(), kind)
        first, second = (result_of((task, random_values(kind, families, rng))) for _ in range(2))
        words.append(judged(first, other=second).word)
    assert max(words.count("better"), words.count("worse")) <= 0.05 * len(words)
    assert groups >= 6 or set(words) == {"inconclusive"}


def test_tasks_with_few_or_shared_families_do_not_add_up_to_false_confidence():
    rng, words = np.random.default_rng(0), []
    few, many = np.arange(60) % 3, 3 + np.arange(60)
    tasks = [task_of(families.tolist(), name=str(n)) for n, families in enumerate([few, many, many, many])]
    for _ in range(200):
        values = [[random_values("accuracy", each, rng) for each in (few, many)] for _ in range(4)]
        winner, *rivals = (result_of(*zip(tasks, [own, *[shared] * 3], strict=True)) for own, shared in values)
        words.append(judged(winner, **dict(zip("abc", rivals, strict=True))).word)
    assert max(words.count("better"), words.count("worse")) <= 10


@pytest.mark.parametrize("kind", ["accuracy", "perplexity", "reward"])
def test_a_real_gain_is_found(kind):
    rng, families = np.random.default_rng(0), np.arange(200)
    task = task_of(families.tolist(), kind)
    pairs = [[result_of((task, random_values(kind, families, rng, lead))) for lead in (1, 0)] for _ in range(20)]
    assert sum(judged(first, other=second).word == "better" for first, second in pairs) >= 16
    assert sum(judged(second, other=first).word == "worse" for first, second in pairs) >= 16


def test_the_interval_of_an_accuracy_is_close_to_the_textbooks():
    task = task_of(range(2000))
    found = judged(result_of(right(task, 0.7)), other=result_of(right(task, 0.6))).rivals[0].overall
    margin = 1.96 * math.sqrt(0.1 * 0.9 / 2000)
    assert (found.low, found.high) == pytest.approx((0.1 - margin, 0.1 + margin), abs=0.2 * margin + 0.01)


@pytest.mark.parametrize("tasks", [1, 3])
def test_no_interval_goes_past_what_an_accuracy_can_be(tasks):
    tasks = [task_of(range(12), name=str(number), weight=1 + number) for number in range(tasks)]
    perfect, hopeless = (result_of(*(right(task, share) for task in tasks)) for share in (1, 0))
    ahead, behind = judged(perfect, other=hopeless), judged(hopeless, other=perfect)
    assert ahead.winner.fitness_interval[1] == ahead.winner.intervals["0"][1] == 1
    assert behind.winner.fitness_interval[0] == behind.winner.intervals["0"][0] == 0
    assert all(0 < each.low < each.high == 1 for each in (ahead.rivals[0].overall, ahead.rivals[0].differences["0"]))
    assert behind.rivals[0].overall.low == behind.rivals[0].differences["0"].low == -1


@pytest.mark.parametrize(("documents", "word"), [(10, "inconclusive"), (200, "no different")])
def test_equal_scores_are_no_different_only_on_enough_documents(documents, word):
    task = task_of(range(documents))
    assert judged(result_of(right(task, 0.5)), other=result_of(right(task, 0.5))).word == word


@pytest.mark.parametrize(
    ("documents", "score", "status"),
    [(10, 0.6, "cannot tell"), (10, 1.0, "cannot tell"), (3, 1.0, "cannot tell"), (300, 0.6, "missed"),
     (300, 0.79, "cannot tell"), (300, 0.9, "held")],
)  # fmt: skip
def test_a_floor_holds_only_where_the_holdout_shows_it(documents, score, status):
    task = task_of(range(documents), at_least=0.8)
    found = judged(result_of(right(task, score)), other=result_of(right(task, 0.1)))
    assert found.floors[0].status == status and ("holds" in found.sentence) == (status == "held")
    assert found.word != "better" or score >= 0.8


def test_a_model_that_breaks_a_floor_is_no_alternative():
    main, kept = task_of(range(300)), task_of(range(300, 600), name="kept", weight=0, at_least=0.8)
    careful, bold = (result_of(right(main, a), right(kept, b)) for a, b in [(0.6, 0.9), (0.9, 0.3)])
    found = judged(careful, bold=bold, weak=result_of(right(main, 0.2), right(kept, 0.95)))
    assert (found.word, found.best_rival) == ("better", "weak")
    assert "bold is no alternative, because it misses the floor on kept" in found.sentence
    assert judged(careful, bold=bold).word == "better" and judged(bold, careful=careful).word == "worse"


def test_a_task_that_fell_behind_its_best_source_is_named():
    first, second = task_of(range(300), name="first"), task_of(range(300, 600), name="second")
    winner, a, b = (result_of(right(first, x), right(second, y)) for x, y in [(0.46, 0.95), (0.98, 0.1), (0.1, 0.95)])
    found = judged(winner, a=a, b=b)
    assert found.word == "better" and "On first it is clearly behind a: 0.460 against 0.980" in found.sentence
    assert "On second" not in found.sentence


def test_a_winner_that_gives_nan_on_the_holdout_is_a_failure():
    task = task_of(range(40))
    with pytest.raises(InputError, match="the search failed: its winner scores nan"):
        judged(result_of((task, [None] * 40)), other=result_of(right(task, 0.4)))


def own_recipe(folder, rows, task=ASK, **keys):
    (folder / "own.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return tiny.write_recipe(folder, "ab", [task], **keys)


def test_the_base_is_a_row_a_finalist_and_a_floor_and_an_unchanged_winner_is_said_first(planted, search):
    rows = tiny.choices_answered_by(tiny.load(planted / "base"), 200)
    run = search(own_recipe(planted, rows, ASK | {"at_least": {"source": "base"}}, stages=BRIEF))
    assert run.result["verdict"] == "no different" and run.result["unchanged"] == "base"
    assert {row["name"]: row["fitness"] for row in run.result["holdout"]["rivals"]}["base"] == 1
    assert run.output.out.startswith("The search found no merge better than base alone")
    assert "# base, unchanged" in (run.folder / "model" / "README.md").read_text()
    assert "The result is base, unchanged" in (run.folder / "report.html").read_text()


@pytest.mark.parametrize("space", ["parameters", "data_flow"])
def test_a_stage_starts_from_a_source_that_won_unchanged(planted, search, space):
    rows = tiny.choices_answered_by(tiny.load(planted / "b"), 200)
    saved = {"format": 1, "sources": {"b": {"path": "b"}}, "output": {"like": "b"}}
    (planted / "b.yaml").write_text(
        json.dumps(saved | {"stages": [{"name": "blend", "space": "unchanged", "model": "b"}]})
    )
    stage = {"name": "blend", "space": space, "start": "b.yaml", "warm_start": False, "candidates": 3}
    finalists = search(own_recipe(planted, rows, stages=[stage])).result["stages"][0]["finalists"]
    assert next(each for each in finalists if each["origin"] == "the start")["fitness"] > 0.95


def test_check_says_beforehand_that_few_groups_are_inconclusive(planted, cli, search):
    rows = [
        row | {"customer": number % 4}
        for number, row in enumerate(tiny.choices_answered_by(tiny.load(planted / "a"), 80))
    ]
    recipe = own_recipe(planted, rows, ASK | {"group_by": "customer"}, stages=BRIEF)
    assert "The verdict will be inconclusive" in cli("check", recipe).out
    assert search(recipe).result["verdict"] == "inconclusive"


def with_bos(folder):
    tiny.save(tiny.load(folder), folder, adds_bos=True)


def with_penalty(folder):
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 1, "repetition_penalty": 3.0}))


def with_more_tokens(folder):
    tiny.save_with_tokens(tiny.load(folder), folder, ["<tool>"], padding=3)


@pytest.mark.parametrize("change", [with_bos, with_penalty, with_more_tokens])
def test_a_source_scores_in_the_verdict_as_under_eval(planted, search, cli, change):
    change(planted / "b")
    (planted / "tasks" / "rule.py").write_text("def grade(doc, results):\n    return {'kinds': len(set(results[0]))}")
    keys = {"functions": "process_results: !function rule.grade", "metric_list": tiny.metrics("kinds")}
    tiny.write_task(planted, "rule", "generate_until", tiny.random_rows(40), **keys)
    recipe = tiny.write_recipe(planted, "ab", [{"name": "prose", "limit": 40}, "rule"], stages=BRIEF)
    rivals = {row["name"]: row["scores"] for row in search(recipe).result["holdout"]["rivals"]}
    for name, scores in json.loads(cli("eval", recipe, "a", "b", "base", "--holdout", "--json").out).items():
        assert rivals[name] == pytest.approx(scores, rel=1e-5)


def test_a_source_that_wins_is_written_with_its_own_tokenizer(planted, search, cli):
    with_bos(planted / "b")
    model, tokenizer, rows = tiny.load(planted / "b"), tiny.make_tokenizer(adds_bos=True), tiny.random_rows(300)
    for row in rows:
        logits = model(torch.tensor([tokenizer.encode(f"Q: {row['text']}\nA:")])).logits[0, -1]
        row |= {"options": list("abcdefgh"), "label": logits[tokenizer.encode(" a b c d e f g h")[1:]].argmax().item()}
    recipe = own_recipe(planted, rows, stages=BRIEF)
    run = search(recipe)
    assert run.result["unchanged"] == "b" and run.result["holdout"]["winner"]["scores"] == {"own": 1}
    cli("apply", run.folder, "--out", planted / "again")
    for scores in json.loads(
        cli("eval", recipe, run.folder / "model", planted / "again", "--holdout", "--json").out
    ).values():
        assert scores == {"own": 1}


def test_nan_in_a_rare_tokens_row_is_refused_before_the_search(planted, cli):
    broken = copy.deepcopy(tiny.load(planted / "b"))
    broken.model.embed_tokens.weight[27] = torch.nan
    tiny.save(broken, planted / "b")
    message = cli("search", tiny.write_recipe(planted, "ab", ["choice"]), "--out", planted / "run", fails=True).err
    assert "the source 'b' holds NaN or infinity in model.embed_tokens.weight" in message
