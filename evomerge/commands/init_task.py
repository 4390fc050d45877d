"""Guesses a task from a data file's columns. What cannot be guessed is written as ???, which `check` refuses."""

import json
import re
import statistics
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from evomerge.errors import InputError
from evomerge.fitness.files.templates import as_text
from evomerge.fitness.settings import PLACEHOLDER

_ANSWERS = ("answer", "label", "target", "output", "response", "completion", "chosen", "category", "class")
_PROMPTS = ("instruction", "context", "input", "prompt", "question", "query", "sentence", "text")  # in prompt order
_CHOICES = ("choices", "options")
_MAX_CHOICES, _MAX_WORDS_TO_MATCH = 20, 5
PROMPT_ADVICE = "word it as the models were trained; {{name}} stands for a column"

Rows = list[dict[str, Any]]


class Guess(NamedTuple):
    """Holds one guessed key of a task, its value, and the comment to write beside it."""

    key: str
    value: str | list[str]
    comment: str


def guess_task(rows: Rows, teacher: str) -> Iterator[Guess]:
    """Yields the task settings (prompt, answer, choices and so on) that these rows suggest.

    `teacher` is the model to propose for a file without answers.
    """
    cells = {name: [row.get(name) for row in rows] for name in dict.fromkeys(name for row in rows for name in row)}
    texts = {name: [as_text(cell).strip() for cell in column] for name, column in cells.items()}
    for name, column in texts.items():
        if column.count(name) > 1 and name.casefold() not in (*_ANSWERS, *_PROMPTS):
            raise InputError(f"its first row seems to be data, as '{name}' recurs below it; add a row of column names")
    if chats := [name for name, column in texts.items() if re.match(r'\[\s*\{.*"(role|from)"', column[0], re.S)]:
        yield Guess("messages", chats[0] if len(chats) == 1 else PLACEHOLDER, f"scored by perplexity; one of {chats}")
        return

    choices = next((name for name in texts if name.casefold() in _CHOICES and texts[name][0].startswith("[")), None)
    columns = [name for name in texts if name != choices and any(texts[name]) and not _is_an_id(name, texts[name])]
    answer = _answer_column(columns, texts)
    others = [name for name in columns if name != answer]
    known = [name for each in _PROMPTS for name in others if name.casefold() == each]
    prose = [name for name in others if sum(" " in text for text in texts[name]) > len(rows) / 2]
    prompt_columns = others if len(others) == 1 else known if set(prose) <= set(known) else []
    if prompt_columns:
        unused = [name for name in others if name not in prompt_columns]
        advice = PROMPT_ADVICE + (f"; not used: {unused}" if unused and answer else "")
        yield Guess("prompt", _template(prompt_columns, answer, texts), advice)
    else:
        yield Guess("prompt", PLACEHOLDER, f"{PROMPT_ADVICE}, and the columns are {list(texts)}")
    if answer is None and prompt_columns and not choices and set(columns) == set(prompt_columns):
        whole = f"For whole texts to predict, replace prompt and teacher with `text: {columns[0]}`"
        yield Guess(
            "teacher", teacher, f"the file has no answers, so the merge is to behave like this model on it. {whole}"
        )
        return
    if answer is None:
        yield Guess(
            "answer",
            PLACEHOLDER,
            f"the column with the right answer, one of {columns}; or name a `teacher` in its place",
        )
        return
    yield Guess("answer", answer, "the column with the right answer")
    if choices or (labels := _labels(texts[answer])):
        yield Guess("choices", choices or labels, "without these, the model writes its answer")
    elif _is_free_text(texts[answer]):
        yield Guess("match", "likelihood", "such answers cannot be matched word for word, so their perplexity counts")


def _is_an_id(name: str, texts: list[str]) -> bool:
    return bool(re.fullmatch(r"(?i)(.*[_ ])?(id|idx|index|uuid)|unnamed: \d+|#", name)) and len(set(texts)) == len(
        texts
    )


def _answer_column(columns: list[str], texts: dict[str, list[str]]) -> str | None:
    if len(columns) < 2:
        return None
    if named := [name for name in columns if name.casefold() in _ANSWERS]:
        return named[0] if len(named) == 1 else None
    labelled = [name for name in columns if _labels(texts[name]) and name.casefold() not in _PROMPTS]
    return labelled[0] if len(columns) == 2 and len(labelled) == 1 else None


def _labels(answers: list[str]) -> list[str]:
    """Returns the distinct answers, each in its commonest spelling, if they are few enough to be class labels."""
    spellings = {text.casefold(): text for text, _ in reversed(Counter(filter(None, answers)).most_common())}
    return sorted(spellings.values()) if 2 <= len(spellings) <= min(_MAX_CHOICES, len(answers) / 4) else []


def _is_free_text(answers: list[str]) -> bool:
    words = statistics.median(max(len(text.split()), len(text) / 12) for text in answers)
    return words > _MAX_WORDS_TO_MATCH or any("\n" in text for text in answers)


def _template(columns: list[str], answer: str | None, texts: dict[str, list[str]]) -> str:
    """Returns a Jinja prompt template that joins these columns and ends with a cue for the answer."""
    parts = []
    for place, name in enumerate(columns):
        cell = name if name.isidentifier() and name != "row" else f"row[{json.dumps(name, ensure_ascii=False)}]"
        part = ("\n\n" if place else "") + "{{" + cell + "}}"
        parts.append(part if all(texts[name]) or not place else f"{{% if {cell} %}}{part}{{% endif %}}")
    # A column that is named "prompt" is taken to be a complete prompt, which needs no cue.
    is_complete = [name.casefold() for name in columns] == ["prompt"]
    return "".join(parts) + ("" if is_complete or answer is None else f"\n{re.sub(r'[{}]', '', answer).capitalize()}:")
