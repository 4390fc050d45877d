"""A user's own file as an lm-eval task."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

import datasets
import xxhash
from lm_eval.api.task import ConfigurableTask

from evomerge.errors import InputError, blaming
from evomerge.fitness.fields import Field, as_text
from evomerge.fitness.matching import is_right, last_number
from evomerge.fitness.rows import Row, read_rows
from evomerge.fitness.settings import TaskSettings

_LONG_ANSWER, _THOUGHT = 256, 2048  # tokens
Entry = dict[str, Any]


class OwnTask(ConfigurableTask):
    """Its documents are entries rendered from the rows; each names the row that it came from.

    Entries with the same `question` are copies, whatever their rows' ids or labels.
    """

    def __init__(self, settings: TaskSettings) -> None:
        assert settings.data is not None
        self.rows = read_rows(settings.data, settings.subset, settings.split)
        with blaming(str(settings.data)):
            entries = _Entries(settings, self.rows).all()
        self._has_conversations = settings.messages is not None
        config = {
            "task": settings.name,
            "custom_dataset": lambda **_: {"test": datasets.Dataset.from_list(entries)},
            "test_split": "test",
            "fewshot_split": "test",
            "doc_to_text": "prompt",
            "doc_to_target": "answer",
        }
        super().__init__(config=config | _scoring(settings, entries))

    def cells(self, entry: Entry) -> dict[str, Any]:
        return self.rows[entry["row"]].cells

    def fewshot_context(self, doc: Entry, num_fewshot: int, **options: Any) -> Any:
        if not self._has_conversations:
            return super().fewshot_context(doc, num_fewshot, **options)
        messages, tools, reply = json.loads(doc["conversation"])
        if options["system_instruction"] and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": options["system_instruction"]})
        return options["chat_template"](messages, tools=tools, reply=reply)


def _scoring(settings: TaskSettings, entries: list[Entry]) -> dict[str, Any]:
    def metric(name: str, aggregation: str = "mean") -> list[dict[str, Any]]:
        return [{"metric": name, "aggregation": aggregation, "higher_is_better": aggregation == "mean"}]

    perplexity = {"metric_list": metric("byte_perplexity", "weighted_perplexity")}
    if settings.text is not None:
        return perplexity | {"output_type": "loglikelihood_rolling"}
    if settings.choices is not None:
        keys = {"doc_to_choice": "choices", "doc_to_target": "right", "metric_list": metric("acc") + metric("acc_norm")}
        return keys | {"output_type": "multiple_choice"}
    if settings.answer is None and settings.reward is None:
        grade: Callable[..., Any] = lambda e, results: {"byte_perplexity": (results[0][0], len(e["answer"].encode()))}  # noqa: E731
        return perplexity | {"output_type": "loglikelihood", "process_results": grade}

    def compare(entry: Entry, results: list[str]) -> dict[str, float]:
        return {"exact_match": float(is_right(results[0], entry["answer"], settings.match, settings.pattern))}

    # No token is shorter than a byte, so a right answer is never cut off.
    longest = max(len(entry["answer"].encode()) for entry in entries) + 2
    tokens = longest if settings.is_one_line else max(_LONG_ANSWER, longest)
    generation = {"until": ["\n"] * settings.is_one_line, "max_gen_toks": tokens + _THOUGHT * bool(settings.think_end)}
    return {
        "output_type": "generate_until",
        "generation_kwargs": generation,
        "process_results": compare,
        "metric_list": metric("exact_match"),
    }


class _Entries:
    def __init__(self, settings: TaskSettings, rows: list[Row]) -> None:
        self._settings, self._rows = settings, rows
        columns = dict.fromkeys(name for row in rows for name in row.cells)
        keys = ("prompt", "answer", "text", "messages", "choices", "group_by")
        given = {key: value for key in keys if isinstance(value := getattr(settings, key), str)}
        if settings.messages is not None and "tools" in columns:
            given["tools"] = "tools"
        self._fields = {key: Field(key, value, columns) for key, value in given.items()}
        listed = settings.choices if isinstance(settings.choices, list) else []
        self._listed = [Field("choices", choice, columns) if "{{" in choice else choice for choice in listed]

    def all(self) -> list[Entry]:
        entries = []
        for number, row in enumerate(self._rows):
            with blaming(row.place):
                group = as_text(self._fields["group_by"].value(row.cells)) if "group_by" in self._fields else ""
                entries += [
                    {"row": number, "group": group, "prompt": "", "answer": ""} | entry for entry in self._of(row.cells)
                ]
        return entries

    def _of(self, cells: dict[str, Any]) -> Iterator[Entry]:
        fields, settings = self._fields, self._settings
        if "text" in fields:
            yield dict.fromkeys(("answer", "question"), fields["text"].text(cells))
            return
        entry: Entry = {"answer": fields["answer"].text(cells).strip()} if "answer" in fields else {}
        if settings.choices is not None:
            choices = [choice if isinstance(choice, str) else choice.text(cells) for choice in self._listed]
            entry["choices"] = choices or [as_text(choice).strip() for choice in fields["choices"].items(cells)]
            entry["right"] = _right_choice(entry["answer"], entry["choices"])
        elif entry and settings.is_one_line and "\n" in entry["answer"]:
            raise InputError("its answer has several lines, but only the first is compared; set `match` or `pattern`")
        elif entry and settings.match == "last_number":
            _check_number(entry["answer"])
        if "messages" in fields:
            yield from (entry | turn for turn in self._turns(cells))
        else:
            prompt = fields["prompt"].text(cells)
            yield entry | {"prompt": prompt, "question": json.dumps([prompt, entry.get("choices")])}

    def _turns(self, cells: dict[str, Any]) -> Iterator[Entry]:
        """Each assistant turn, to be scored; or, where an answer is written, the conversation up to it."""
        messages = self._fields["messages"].items(cells)
        if not all(isinstance(message, dict) and "role" in message for message in messages):
            raise InputError("each message must be an object with a role")
        messages = [{key: value for key, value in message.items() if value is not None} for message in messages]
        tools = self._fields["tools"].items(cells) if cells.get("tools") else None
        replies = [index for index, message in enumerate(messages) if message["role"] == "assistant" and index]
        if self._settings.answer is not None or self._settings.reward is not None:
            asked = messages[:-1] if len(messages) - 1 in replies else messages
            yield dict.fromkeys(("conversation", "question"), json.dumps([asked, tools, None]))
            return
        if not replies:
            raise InputError("the conversation has no assistant turn to score")
        whole = xxhash.xxh3_128_hexdigest(json.dumps(messages).encode())
        for index in replies:
            reply = messages[index]
            said = as_text(reply.get("content")) + as_text(reply.get("tool_calls"))
            conversation = json.dumps([messages[:index], tools, reply])
            yield {"conversation": conversation, "answer": said or " ", "question": whole}


def _right_choice(answer: str, choices: list[str]) -> int:
    if len(choices) < 2 or not all(choices):
        raise InputError(f"it needs two or more choices, none of them empty, but has {choices}")
    for same in (str, str.casefold):
        if same(answer) in (known := [same(choice) for choice in choices]):
            return known.index(same(answer))
    if answer.isdecimal() and int(answer) < len(choices) and not any(choice.isdecimal() for choice in choices):
        return int(answer)
    raise InputError(
        f"its answer '{answer}' is neither one of the choices {choices} nor the place of one, counted from 0"
    )


def _check_number(answer: str) -> None:
    if last_number(answer) is None:
        raise InputError(f"its answer '{answer}' holds no number")
    if re.fullmatch(r"-?[\d.]+,(\d{1,2}|\d{4,})", answer):
        raise InputError(f"its answer '{answer}' has a decimal comma; write it with a point")
