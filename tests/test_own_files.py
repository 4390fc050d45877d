"""A user's own file as a task, in the forms in which people save it."""

import gzip
import json

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
import tiny
import torch

from evomerge.commands.prepare import prepare
from evomerge.fitness.files.matching import is_correct
from evomerge.recipe.loading import open_recipe
from evomerge.runtime.options import Options

ROWS = [
    {"text": "a, b; c", "label": "NA"},
    {"text": 'd "e"\nf', "label": "007"},
    {"text": "gé", "label": "no"},
    {"text": "h", "label": 7},
]
CSV = 'text,label\n"a, b; c",NA\n"d ""e""\nf",007\ngé,no\nh,7\n'
SAVED = {
    "clean.csv": CSV,
    "sheet.CSV": '\ufefftext;label;;\r\n"a, b; c";NA;;\r\n;;;\r\n"d ""e""\r\nf";007;;\r\ngé;no;;\r\nh;7;;\r\n\r\n',
    "typed.csv": '\nText, Label\n"a, b; c", NA\n"d ""e""\nf", 007 \n\ngé, no\nh, 7',
    "tabs.tsv": 'text\tlabel\na, b; c\tNA\n"d ""e""\nf"\t007\ngé\tno\nh\t7\n',
    "lines.jsonl": "\ufeff" + "\r\n\r\n".join(map(json.dumps, ROWS)),
    "array.json": json.dumps(ROWS, indent=2),
    "title.csv": "Tickets of March,\nexported today\n\n" + CSV + "text,label\n",
    "macos.csv": CSV.replace("é", "e\u0301"),
    "lines.json": "\n".join(map(json.dumps, ROWS)),
    "wrapped.json": json.dumps({"version": 2, "data": ROWS}, indent=2),
    "pandas.json": json.dumps({key: {str(n): row[key] for n, row in enumerate(ROWS)} for key in ROWS[0]}),
    "lines.jsonl.gz": "\n".join(map(json.dumps, ROWS)),
    "clean.csv.gz": CSV,
}
ASK = {"name": "own", "prompt": "Q: {{text}}\nA:", "answer": "label"}


@pytest.fixture
def folder(tmp_path):
    tiny.save(tiny.make_model(), tmp_path / "a")
    return tmp_path


def recipe(folder, holdout=0, **task):
    return tiny.write_recipe(folder, ["a"], [task], holdout=holdout, task_path=None)


def load(folder, **task):
    return prepare(open_recipe(recipe(folder, **task)).validated(), Options()).plan.tasks[0]


def write_lines(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))


@pytest.mark.parametrize("name", [*SAVED, "table.parquet", "book.xlsx"])
def test_every_form_of_a_file_gives_the_same_documents_in_the_same_order(folder, name):
    write_lines(folder / "reference.jsonl", ROWS)
    if name in SAVED:
        (folder / name).write_bytes((gzip.compress if name.endswith(".gz") else bytes)(SAVED[name].encode()))
    elif name == "book.xlsx":
        book = openpyxl.Workbook()
        for row in (["Tickets"], [], *([None, *cells] for cells in (ROWS[0], *(row.values() for row in ROWS)))):
            book.active.append(row)
        book.active["C5"], book.active["C5"].number_format = 7, "000"
        book.create_sheet("Empty")
        book.save(folder / name)
    else:
        pyarrow.parquet.write_table(
            pyarrow.Table.from_pylist([r | {"label": str(r["label"])} for r in ROWS]), folder / name
        )
    path = recipe(folder, **ASK, data=name, choices="LABELS")
    path.write_text(path.read_text().replace("LABELS", "[no, NA, 007, 7]"))
    found = prepare(open_recipe(path).validated(), Options()).plan.tasks[0].documents
    expected = load(folder, **ASK, data="reference.jsonl", choices=["no", "NA", "007", "7"]).documents
    assert [each.row for each in found] == [each.row for each in expected]
    assert {each.row["prompt"]: each.row["right"] for each in found} == {
        "Q: a, b; c\nA:": 1, 'Q: d "e"\nf\nA:': 2, "Q: gé\nA:": 0, "Q: h\nA:": 3,
    }  # fmt: skip


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("x.csv", b"txt,label\na,b\n", "needs a column 'text', but the columns are ['txt', 'label']"),
        ("x.csv", b"text,label\na,b\nc,d,e\n", "line 3 has 3 cells"),
        ("x.csv", b'text,label\na,b\n"c,d\ne,f\n', "line 3 is not valid CSV"),
        ("x.csv", b"text,label\na,b\n\nc,\n", "line 4: its answer (label) is empty"),
        ("x.csv", b"text,label\na,b\n,c\n", "line 3: its prompt"),
        ("x.csv", "text,label\na,b\né,c\n".encode("cp1252"), "line 3 is not UTF-8"),
        ("x.csv", b"text,text,label\n", "two columns are called 'text'"),
        ("x.jsonl", b'{"text": "a", "label": "b"}\n\n{"text": "a",\n', "line 3 is not valid JSON"),
        ("x.jsonl", b"\n", "it has no rows"),
        ("x.xls", b"", "save it as one of"),
        ("x.xlsx", b"PK", "not an Excel workbook"),
        ("x.jsonl.gz", gzip.compress(b'{"text": "a", "label": "b"}', mtime=0)[:-9], "EOFError"),
        ("x.csv", b'text,label\n"a,b\nc,d\ne",f\n', "lines 2 to 4 look like rows"),
        ("x.json", b'{"train": [{}], "test": [{}]}', "name one of them with `split`"),
        ("x.jsonl", b'{"text": "a \\ud83d", "label": "b"}', "line 1: it holds half of a character"),
        ("x.jsonl", b'{"text": "a", "label": NaN}', "line 1: its answer (label) is empty"),
    ],
)
def test_a_bad_file_is_named_with_its_line(folder, cli, name, content, expected):
    (folder / name).write_bytes(content)
    assert expected in cli("check", recipe(folder, **ASK, data=name), fails=True).err


def test_a_tsv_file_may_hold_quotation_marks_that_quote_nothing(folder):
    texts = ['"It starts here', "a", '"Great" he said', 'and it ends here"', "b"]
    (folder / "x.tsv").write_text("text\tlabel\n" + "".join(f"{text}\tx\n" for text in texts))
    task = load(folder, **ASK | {"prompt": "text"}, data="x.tsv")
    assert sorted(each.row["prompt"] for each in task.documents) == sorted(texts)


def test_a_column_that_pandas_saved_with_its_index(folder):
    (folder / "x.csv").write_text(",text\n0,a b\n1,c d\n2,e f\n")
    assert len(load(folder, name="own", text="text", data="x.csv").documents) == 3


def test_a_workbook_of_several_sheets_needs_one_named(folder, cli):
    book = openpyxl.Workbook()
    for name in ("March", "April"):
        sheet = book.create_sheet(name)
        sheet.append(["text", "label"])
        sheet.append([name, "a"])
    book.save(folder / "x.xlsx")
    assert "['March', 'April']; name one" in cli("check", recipe(folder, **ASK, data="x.xlsx"), fails=True).err
    assert load(folder, **ASK, data="x.xlsx", subset="April").documents[0].prompt == "Q: April\nA:"


def test_scores_are_those_of_the_stock_model(folder, cli):
    model, tokenizer = tiny.load(folder / "a"), tiny.make_tokenizer()
    rows = tiny.choices_answered_by(model, 20)
    for row in rows:
        prompt = torch.tensor([tokenizer.encode(f"Q: {row['text']}\nA:")])
        written = tokenizer.decode(
            model.generate(prompt, max_new_tokens=6)[0, prompt.shape[1] :], skip_special_tokens=True
        )
        row["written"] = written.split("\n")[0].strip() or "unreachable"
    for row in rows[:5]:
        row["label"], row["written"] = (row["label"] + 1) % 4, "unreachable"
    write_lines(folder / "x.jsonl", rows)

    def score(**task):
        return json.loads(cli("eval", recipe(folder, data="x.jsonl", **task), "a", "--json").out)["a"]["own"]

    assert score(**ASK, choices="options") == 0.75
    reachable = sum(row["written"] != "unreachable" for row in rows) / 20
    assert score(**ASK | {"answer": "written"}, generation={"max_gen_toks": 6}) == reachable > 0.3
    sequences = [torch.tensor([[0, *tokenizer.encode(row["text"])]]) for row in rows]
    nats = sum(model(tokens, labels=tokens).loss * (tokens.shape[1] - 1) for tokens in sequences)
    assert score(name="own", text="text") == pytest.approx(
        (nats / sum(len(row["text"]) for row in rows)).exp().item(), rel=1e-4
    )


@pytest.mark.parametrize(
    ("response", "answer", "match", "pattern", "expected"),
    [
        ("  billing \nmore", "billing", "exact", None, True),
        ("12", "12.0", "exact", None, True),
        ("Billing", "billing", "exact", None, False),
        ("3 and 4 make $1,200.50.", "1200.5", "last_number", None, True),
        ("so 10-3", "3", "last_number", None, True),
        ("it is -3", "3", "last_number", None, False),
        ("it is .5", "so #### 0.50", "last_number", None, True),
        ("none", "3", "last_number", None, False),
        ("(A), no, (C)", "C", "exact", r"\(([A-D])\)", True),
        ("(C), no, (A)", "C", "exact", r"\(([A-D])\)", False),
    ],
)
def test_comparing_answers(response, answer, match, pattern, expected):
    assert is_correct(response, answer, match, pattern) == expected


@pytest.mark.parametrize("seed", range(3))
def test_copies_and_groups_never_straddle_the_holdout(folder, seed):
    rows = [{"id": n, "text": tiny.LETTERS[n % 26] * (1 + n // 26), "label": "a", "user": n // 3} for n in range(60)]
    rows += [
        row | {"id": 100 + row["id"], "user": 19 - row["user"]} for row in rows[:9:3]
    ]  # copies that link two users
    write_lines(folder / "x.jsonl", rows)
    path = tiny.write_recipe(
        folder, ["a"], [ASK | {"data": "x.jsonl", "group_by": "user"}], holdout=0.4, task_path=None, seed=seed
    )
    task = prepare(open_recipe(path).validated(), Options()).plan.tasks[0]
    assert len(task.documents) + len(task.holdout) == 63 and 24 <= len(task.holdout) <= 32
    for column in ("text", "user"):
        searched, held = ({rows[each.row["row"]][column] for each in side} for side in (task.documents, task.holdout))
        assert not searched & held


def test_another_file_can_be_the_holdout(folder):
    write_lines(folder / "x.jsonl", ROWS)
    write_lines(folder / "y.jsonl", [ROWS[0], {"text": "z", "label": "a"}])
    task = load(folder, **ASK, data="x.jsonl", holdout=["y.jsonl"])
    assert (len(task.documents), len(task.holdout)) == (3, 2)
