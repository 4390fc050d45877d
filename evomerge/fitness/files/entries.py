"""Turns a user's rows into the entries (lm-eval documents) that a task scores: prompts, answers, choices and chats."""

import re
import unicodedata
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from evomerge.errors import InputError, error_context
from evomerge.fitness.files.conversations import as_messages, message_text, prefix_keys
from evomerge.fitness.files.matching import as_whole_number, last_number
from evomerge.fitness.files.rows import Row
from evomerge.fitness.files.templates import ColumnTemplate, as_text
from evomerge.fitness.settings import TaskSettings
from evomerge.fitness.splitting import text_keys

Entry = dict[str, Any]
_AFFIRMATIVE = ("yes", "true", "positive")


class Entries:
    """Renders rows as entries, each with the index of its `row` and with dedup `keys` for what the model is given."""

    def __init__(self, settings: TaskSettings, rows: list[Row]) -> None:
        self._settings, self._rows = settings, rows
        columns = dict.fromkeys(name for row in rows for name in row.cells)
        keys = ("prompt", "answer", "text", "messages", "choices", "group_by")
        given = {key: value for key in keys if isinstance(value := getattr(settings, key), str)}
        if settings.messages is not None and "tools" in columns:
            given["tools"] = "tools"
        self._fields = {key: ColumnTemplate(key, value, columns) for key, value in given.items()}
        listed = settings.choices if isinstance(settings.choices, list) else []
        self._listed = [ColumnTemplate("choices", choice, columns) if "{{" in choice else choice for choice in listed]
        self._fixed_choices = tuple(listed) if self._listed == listed else ()
        self._index_answers: set[int] = set()

    def all(self) -> list[Entry]:
        """Returns the entries of all rows, or raises an error that locates the first invalid row."""
        entries = []
        for number, row in enumerate(self._rows):
            with error_context(row.place):
                _check_characters(row.cells)
                group = as_text(self._fields["group_by"].value(row.cells)) if "group_by" in self._fields else ""
                blank = {"row": number, "group": group.strip(), "prompt": "", "answer": ""}
                entries += [blank | entry for entry in self._of(row.cells)]
        if self._index_answers and 0 not in self._index_answers:
            raise InputError(
                "its answers are numbers and none is 0, so they may count the choices from 0 or from 1. "
                "Say which, as in `answer: \"{{ ['a', 'b', 'c'][label | int - 1] }}\"`"
            )
        return entries

    def _of(self, cells: dict[str, Any]) -> Iterator[Entry]:
        fields, settings = self._fields, self._settings
        if "text" in fields:
            text = fields["text"].text(cells)
            yield {"answer": text, "keys": text_keys(text)}
            return
        entry: Entry = {"answer": fields["answer"].text(cells).strip()} if "answer" in fields else {}
        if settings.choices is not None:
            entry["choices"] = self._fixed_choices or self._choices(cells)
            entry["right"] = self._right_choice(entry["answer"], entry["choices"])
        elif entry and settings.is_one_line and "\n" in entry["answer"]:
            raise InputError("its answer has several lines, but only the first is compared; set `match` or `pattern`")
        elif entry and settings.match == "last_number":
            _check_number(entry["answer"])
        if "messages" in fields:
            yield from (entry | turn for turn in self._turns(cells))
        else:
            yield entry | self._prompt(cells, entry)

    def _choices(self, cells: dict[str, Any]) -> tuple[str, ...]:
        if self._listed:
            return tuple(choice if isinstance(choice, str) else choice.text(cells).strip() for choice in self._listed)
        return tuple(as_text(choice).strip() for choice in self._fields["choices"].items(cells))

    def _prompt(self, cells: dict[str, Any], entry: Entry) -> Entry:
        field, delimiter = self._fields["prompt"], self._settings.target_delimiter
        prompt = field.text(cells)
        if self._settings.uses_chat:
            delimiter = ""
        elif delimiter is None:
            # A space belongs to the token that follows it, and nothing stands between a line break and the answer.
            delimiter = "" if prompt[-1].isspace() and prompt[-1] != " " else " "
            prompt = prompt.removesuffix(" ")
        # Rows that share a prompt but have choices of their own are different questions.
        choices = () if self._fixed_choices else entry.get("choices", ())
        answer = entry["choices"][entry["right"]] if "choices" in entry else entry.get("answer", "")
        texts = filter(str.strip, {prompt, " ".join(field.inputs(cells))})
        keys = [
            key for text in texts for further in (answer, "".join(sorted(choices))) for key in text_keys(text, further)
        ]
        return {"prompt": prompt, "delimiter": delimiter, "keys": sorted(set(keys))}

    def _turns(self, cells: dict[str, Any]) -> Iterator[Entry]:
        """Yields an entry per assistant turn or, with an `answer`, `reward` or `teacher`, one for the whole prompt."""
        messages = as_messages(self._fields["messages"].items(cells))
        tools = self._fields["tools"].items(cells) if cells.get("tools") else None
        replies = [index for index, message in enumerate(messages) if message["role"] == "assistant" and index]
        keys = list(prefix_keys(messages))
        if not keys:
            raise InputError("the conversation has no turn to answer")
        if self._settings.answer or self._settings.reward or self._settings.is_prompts_only:
            last = len(messages) - 1
            end = last if last in replies else len(messages)  # a final assistant turn is not part of the prompt
            yield {"messages": messages, "end": end, "tools": tools, "keys": keys}
            return
        if not replies:
            raise InputError("the conversation has no assistant turn to score")
        for end in replies:  # the turns share their row's dedup key, so only one needs the prefix keys
            turn = {"messages": messages, "end": end, "tools": tools, "keys": keys if end == replies[0] else []}
            yield turn | {"reply": messages[end], "answer": message_text(messages[end]) or " "}

    def _right_choice(self, answer: str, choices: tuple[str, ...]) -> int:
        """Returns the index of the correct choice, which the answer gives as text or as an index from 0."""
        indices, whole = _choice_indices(choices), as_whole_number(answer)
        for form in (answer, _normalised(answer), whole):
            if form in indices:
                return indices[form]
        if not whole.isdecimal() or int(whole) >= len(choices) or any(choice.isdecimal() for choice in choices):
            raise InputError(
                f"its answer '{answer}' is neither one of the choices {list(choices)!r:.200} nor the place of one, "
                "counted from 0"
            )
        if len(choices) == 2 and choices[0].casefold() in _AFFIRMATIVE:
            raise InputError(
                f"its answer '{answer}' may be a truth value or a place among {list(choices)}. "
                "List the choice that 0 stands for first, or write the answers out"
            )
        self._index_answers.add(int(whole))
        return int(whole)


@lru_cache(maxsize=1)
def _choice_indices(choices: tuple[str, ...]) -> dict[str, int]:
    if len(choices) < 2 or not all(choices):
        raise InputError(f"it needs two or more choices, none of them empty, but has {list(choices)}")
    last_first = list(enumerate(choices))[::-1]
    return {_normalised(choice): place for place, choice in last_first} | {
        choice: place for place, choice in last_first
    }


def _normalised(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def _check_characters(cells: dict[str, Any]) -> None:
    try:
        "".join(map(as_text, cells.values())).encode()
    except UnicodeEncodeError as error:
        half = ascii(error.object[error.start])
        raise InputError(f"it holds half of a character ({half}), as when an emoji is cut in two") from error


def _check_number(answer: str) -> None:
    if last_number(answer) is None:
        raise InputError(f"its answer '{answer}' holds no number")
    if re.fullmatch(r"-?[\d.]+,(\d{1,2}|\d{4,})", answer):
        raise InputError(f"its answer '{answer}' has a decimal comma; write it with a point")
