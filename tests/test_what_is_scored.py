"""The model is given what the user meant, and what is held out stays unseen."""

import json
import os

import pytest
import tiny
import yaml
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from evomerge.commands.prepare import prepare
from evomerge.errors import InputError
from evomerge.fitness.files import entries
from evomerge.recipe.loading import open_recipe
from evomerge.runtime.options import Options

CHAT = "{% for m in messages %}<{{m.role}}>{{m.content}}</s>{% endfor %}{{ '<assistant>' if add_generation_prompt }}"
ASK = {"prompt": "text", "answer": "label"}
ROWS = [{"text": f"ticket {number}", "label": "ab"[number % 2]} for number in range(40)]


@pytest.fixture
def folder(tmp_path):
    """A model with a token for every byte and one for ':\\n', and a context of 96 tokens."""
    tokens = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), ":Ċ"]
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, [(":", "Ċ")]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    tiny.make_model(layers=1, vocab_size=len(tokens)).save_pretrained(tmp_path / "a")
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=CHAT)
    tokenizer.save_pretrained(tmp_path / "a")
    return tmp_path


def own(folder, rows, name="own", **keys):
    (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return {"name": name, "data": f"{name}.jsonl"} | keys


def recipe_of(folder, *tasks, holdout=0.25):
    path = "tasks" if (folder / "tasks").exists() else None
    return tiny.write_recipe(folder, ["a"], list(tasks), holdout=holdout, task_path=path)


def load(folder, *tasks, holdout=0.25, **options):
    return prepare(open_recipe(recipe_of(folder, *tasks, holdout=holdout)).validated(), Options(**options)).plan.tasks


def seen(folder, task, holdout=0):
    """The texts that the model is given for the file's first row."""
    document = min(load(folder, task, holdout=holdout)[0].documents, key=lambda each: each.number)
    decode = document.lm_task.request_tokenizer.tokenizer.decode
    return [decode(request[0]) for (request,) in document.requests()]


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"prompt": "{{text}} A:"}, "ticket 0 A: a"),
        ({"prompt": "{{text}} A: "}, "ticket 0 A: a"),
        ({"prompt": "{{text}} A:\n"}, "ticket 0 A:\na"),
        ({"prompt": "{{text}}=", "target_delimiter": ""}, "ticket 0=a"),
        ({"prompt": "text", "chat": True}, "<user>ticket 0</s><assistant>a"),
        ({"prompt": "text", "system": "Sort."}, "Sort.\n\nticket 0 a"),
        ({"prompt": "worded"}, "### Response:\na"),
    ],
)
def test_a_choice_follows_its_prompt_as_in_training(folder, keys, expected):
    rows = [row | {"worded": "### Response:\n"} for row in ROWS[:1]]
    assert seen(folder, own(folder, rows, answer="label", choices=["a", "b"], **keys)) == [
        expected,
        expected[:-1] + "b",
    ]


def test_examples_and_written_answers_are_spaced_alike(folder):
    rows = [{"text": "x", "label": "a"}, {"text": "y", "label": "b"}]
    assert seen(folder, own(folder, rows, prompt="{{text}}: ", answer="label", num_fewshot=1)) == ["y: b\n\nx:"]
    assert seen(folder, own(folder, rows, prompt="{{text}}:\n", answer="label", num_fewshot=1)) == ["y:\nb\n\nx:\n"]


@pytest.mark.parametrize("cell", ["namespace", "range", "dict", "self", "cycler", "row", "row.items", 'row["dict"]'])
def test_a_column_may_have_any_name(folder, cell):
    rows = [dict.fromkeys(["namespace", "Range", "dict", "self", "cycler", "row", "items", "label"], "kube")]
    assert seen(folder, own(folder, rows, prompt="in {{" + cell + "}}:", answer="label")) == ["in kube:"]


def test_jinjas_own_objects_never_reach_a_prompt(folder):
    with pytest.raises(InputError, match="not a column"):
        load(folder, own(folder, ROWS, prompt="{{text}} {{namespace}}", answer="label"))


@pytest.mark.parametrize(
    ("labels", "choices", "message"),
    [([0, 1], ["yes", "no"], "may be a truth value"), ([1, 2], ["a", "b", "c"], "from 0 or from 1")],
)
def test_numbers_that_may_mean_two_choices_are_refused(folder, labels, choices, message):
    rows = [{"text": f"t{label}", "label": label} for label in labels]
    with pytest.raises(InputError, match=message):
        load(folder, own(folder, rows, **ASK, choices=choices))


def test_one_long_answer_shortens_no_other_prompt(folder):
    rows = [
        {"text": "my card was charged twice, and I would like it back", "label": "a"},
        {"text": "b", "label": "x" * 70},
    ]
    assert seen(folder, own(folder, rows, **ASK)) == [rows[0]["text"]]


@pytest.mark.parametrize("keys", [{}, {"choices": ["a", "b"]}, {"match": "likelihood"}, {"chat": True}])
def test_prompts_that_do_not_fit_are_counted_and_refused_or_cut_as_asked(folder, cli, keys):
    rows = [{"text": f"START {'long ' * 30}{number} END", "label": "a"} for number in range(3)] + ROWS
    with pytest.raises(InputError, match=r"3 of the 43 prompts of 'own' do not fit in 96 tokens.*line 1 of"):
        load(folder, own(folder, rows, **ASK, **keys))
    left, middle = (seen(folder, own(folder, rows, **ASK, **keys, truncate=side))[0] for side in ("left", "middle"))
    assert "START" not in left and "START" in middle and "0 END" in left and "0 END" in middle
    printed = cli("check", recipe_of(folder, own(folder, rows[:1], **ASK, **keys, truncate="left"), holdout=0)).out
    assert "START" not in printed.partition("expected")[0] and "1 are too long for the model" in printed


def test_lm_evals_own_tasks_keep_its_rule_and_the_verdict_counts_the_cuts(folder, search):
    tiny.write_task(
        folder, "long", "multiple_choice", [r | {"text": f"{n} " * 60} for n, r in enumerate(tiny.random_rows(20))]
    )
    assert "On long, 5 held-out prompts were too long" in search(recipe_of(folder, "long")).output.out


def test_a_holdout_file_takes_its_examples_from_the_searched_one(folder):
    own(folder, [{"text": f"held {number}", "label": "a"} for number in range(9)], "held")
    (task,) = load(folder, own(folder, ROWS, **ASK, num_fewshot=2), holdout=["held.jsonl"])
    assert {(each.prompt.count("ticket"), each.prompt.count("held")) for each in task.holdout} == {(2, 1)}


def test_thoughts_that_were_cut_off_are_no_answer(folder, cli, monkeypatch):
    monkeypatch.setattr("evomerge.fitness.files.file_task.is_correct", lambda response, *_: bool(response))
    task = own(folder, ROWS, **ASK, pattern="a", think_end="</think>", generation={"max_gen_toks": 2})
    assert json.loads(cli("eval", recipe_of(folder, task), "a", "--json").out)["a"]["own"] == 0


def conversation(number, turns):
    return [{"role": role, "content": f"{role} {number} {n}"} for n in range(turns) for role in ("user", "assistant")]


def leaks(tasks, origin):
    searched = {origin(each.lm_task.cells(each.row)) for task in tasks for each in task.documents}
    held = {origin(each.lm_task.cells(each.row)) for task in tasks for each in task.holdout}
    assert held and len(searched) >= 2 * len(held)
    return held & searched


COPIES = {
    "case and spacing": ([{"text": f"{a} {n}"} for n in range(40) for a in ("my card", "My  CARD", "mycard")], ASK),
    "other answers": ([{"text": f"t{n}", "label": label} for n in range(40) for label in "ab"], ASK),
    "reordered choices": (
        [{"text": f"t{n}", "options": each} for n in range(40) for each in (["a", "b"], ["b", "a"], ["a", "c"])],
        ASK | {"choices": "options"},
    ),
    "choices within the prompt": (
        [{"text": f"t{n} {each}"} for n in range(40) for each in ("A x B y", "A y B x")],
        ASK,
    ),
    "a row for each turn": ([{"chat": conversation(n, k)} for n in range(40) for k in (1, 2)], {"messages": "chat"}),
    "the same, answered": (
        [{"chat": conversation(n, k)} for n in range(40) for k in (1, 2)],
        {"messages": "chat", "answer": "label"},
    ),
    "plain text": (
        [{"text": f"{each} {n}"} for n in range(40) for each in ("Some text", "some  text")],
        {"text": "text"},
    ),
}


@pytest.mark.parametrize("kind", COPIES)
def test_copies_are_never_on_both_sides(folder, kind):
    rows, keys = COPIES[kind]
    rows = [{"label": "a", "id": n, "origin": n * 40 // len(rows)} | row for n, row in enumerate(rows)]
    assert not leaks(load(folder, own(folder, rows, **keys)), lambda row: row["origin"])


def test_the_same_prompts_are_held_out_in_every_task(folder):
    rows = [{"text": f"t{n}", "label": 0, "options": ["a", "b"]} for n in range(40)]
    tiny.write_task(folder, "harness", "multiple_choice", rows, doc_to_text="text", doc_to_choice=["a", "b"])
    tasks = [
        own(folder, rows, "plain", **ASK),
        own(
            folder,
            [row | {"id": n} for n, row in enumerate(rows)],
            "worded",
            prompt="Q {{text}}",
            answer="label",
            choices=["a", "b"],
        ),
        own(
            folder,
            [row | {"chat": [{"role": "user", "content": row["text"]}]} for row in rows],
            "chat",
            messages="chat",
            answer="label",
        ),
    ]
    loaded = load(folder, *tasks, "harness")
    assert not leaks(loaded, lambda row: row["text"]) and [len(task.documents) for task in loaded] == [30] * 4


def test_copies_in_an_lm_eval_task_are_judged_by_the_prompt(folder):
    rows = [
        row | {"text": f"{each}{n}", "id": f"{each}"} for n, row in enumerate(tiny.random_rows(40)) for each in "tT"
    ]
    tiny.write_task(folder, "harness", "multiple_choice", rows)
    assert not leaks(load(folder, "harness"), lambda row: row["text"].lower())


def test_one_prompt_with_different_choices_is_many_questions(folder):
    rows = [{"text": "Which is true?", "options": [f"a{n}", f"b{n}"], "label": 0} for n in range(40)]
    assert len(load(folder, own(folder, rows, **ASK, choices="options"))[0].holdout) == 10


def test_check_counts_what_a_holdout_file_takes_from_the_search(folder, cli):
    own(folder, ROWS[:7], "held")
    recipe = recipe_of(folder, own(folder, ROWS, **ASK), holdout=["held.jsonl"])
    assert "7 documents of own are not searched on" in cli("check", recipe).out


def test_only_the_rows_within_the_limit_are_rendered(folder, monkeypatch):
    rendered, render = [], entries.Entries._of
    monkeypatch.setattr(entries.Entries, "_of", lambda self, cells: rendered.append(cells) or render(self, cells))
    rows = [{"text": f"t{number}", "label": "a"} for number in range(2000)]
    for order in (rows, rows[::-1]):
        load(folder, own(folder, order, **ASK, limit=20))
    assert len(rendered) == 40 and rendered[:20] == rendered[:19:-1] and rendered[:20] != rows[:20]


def test_a_training_split_of_a_few_examples_is_not_searched_on(folder):
    tiny.write_task(folder, "few", "multiple_choice", tiny.random_rows(60), train=tiny.random_rows(8, seed=1))
    assert load(folder, "few")[0].documents[0].lm_task.origin == "the test split"
    assert load(folder, {"name": "few", "split": "train"})[0].documents[0].lm_task.origin == "the train split"


@pytest.mark.parametrize("metric", [None, "pass@2"])
def test_a_metric_may_return_other_names_and_may_run_code_if_allowed(folder, cli, metric):
    functions = "metric_list:\n- {metric: !function judge.pass_at_k, aggregation: mean, higher_is_better: true}\n"
    tiny.write_task(folder, "code", "generate_until", tiny.random_rows(8), unsafe_code=True)
    config = yaml.load((file := folder / "tasks" / "code.yaml").read_text().replace("!function ", ""), yaml.SafeLoader)
    kept = {key: value for key, value in config.items() if key not in ("metric_list", "custom_dataset")}
    file.write_text(yaml.safe_dump(kept) + "custom_dataset: !function rows.load\n" + functions)
    (folder / "tasks" / "judge.py").write_text(
        "import os\n\ndef pass_at_k(references=None, predictions=None):\n"
        "    if os.environ.get('HF_ALLOW_CODE_EVAL') != '1':\n        raise ValueError('set HF_ALLOW_CODE_EVAL')\n"
        "    return {'pass@1': 0.25, 'pass@2': 0.5}\n\npass_at_k()\n"
    )
    recipe = recipe_of(folder, {"name": "code", "metric": metric})
    assert "pass --allow-code-execution" in cli("check", recipe, fails=True).err
    scores = json.loads(cli("eval", recipe, "a", "--json", "--allow-code-execution").out)
    assert scores["a"]["code"] == (0.5 if metric else 0.25) and "HF_ALLOW_CODE_EVAL" not in os.environ


def guessed(folder, cli, rows, fails=False):
    own(folder, rows)
    cli("init", folder / "a", "--data", folder / "own.jsonl", "--out", folder / "guess.yaml")
    output = cli("check", folder / "guess.yaml", fails=fails)
    return output.err if fails else output.out


@pytest.mark.parametrize(
    "row",
    [
        lambda n: {"prompt": f"what is {n}"},
        lambda n: {"id": n, "text": f"what is {n}"},
        lambda n: {"english": f"a cat {n}", "french": f"un chat {n}"},
        lambda n: {"subject": f"a b {n}", "body": f"c d {n}", "label": "ab"[n % 2]},
        lambda n: {"text": f"a b {n}", "label": "ab"[n % 2], "category": "cd"[n % 2]},
    ],
)
def test_what_init_cannot_tell_is_refused_until_the_user_settles_it(folder, cli, row):
    assert "`init` could not tell" in guessed(folder, cli, [row(n) for n in range(20)], fails=True)


def sharegpt(number):
    return [{"from": "human", "value": f"hi {number}"}, {"from": "gpt", "value": "hello"}]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (
            lambda n: {"text": f"t {n}", "team": ["Billing", "billing", "x", "billing"][n % 4], "id": n},
            ['" billing", " x"\n'],
        ),
        (lambda n: {"id": f"id_{n}", "conversations": sharegpt(n)}, ["| <user>hi ", '"hello</s>"']),
        (
            lambda n: {"instruction": "Translate.", "input": f"a cat {n}", "output": f"1. un\n2. chat {n}"},
            ["| Translate.\n#   |\n#   | a cat", "byte_perplexity"],
        ),
        (lambda n: {"question": f"q {n}", "choices": ["x", f"y{n}"], "answer": 0}, ['" x", " y']),
        (lambda n: {"prompt": f"q {n} ->\n", "completion": f"{n}"}, ['It ends in "\\n"', "exact_match"]),
    ],
)
def test_init_knows_the_common_kinds_of_record(folder, cli, row, expected):
    printed = guessed(folder, cli, [row(n) for n in range(20)])
    assert all(each in printed for each in expected), printed
