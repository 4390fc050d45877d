"""Presents a user's own data file as an lm-eval task."""

import unicodedata
from collections.abc import Iterable
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.task import ConfigurableTask

from evomerge.errors import error_context
from evomerge.fitness.files.entries import Entries, Entry
from evomerge.fitness.files.matching import is_correct
from evomerge.fitness.files.rows import Row, read_rows
from evomerge.fitness.files.templates import as_text
from evomerge.fitness.settings import TaskSettings
from evomerge.fitness.splitting import hash_text, random_sample

_ANSWER_STEP, _TEACHERS_ANSWER, _LONG_ANSWER, _REASONING = 16, 64, 256, 2048  # tokens


class FileTask(ConfigurableTask):
    """Serves entries made from a file's rows as an lm-eval task. Under a `limit`, only the sampled rows are kept."""

    def __init__(self, settings: TaskSettings, seed: int, rows: Iterable[Row] | None = None) -> None:
        """Reads the rows from `settings.data`, unless they are given."""
        assert settings.data is not None
        self._settings = settings
        self.rows = random_sample(
            rows or read_rows(settings.data, settings.subset, settings.split), settings.limit, seed, hash_file_row
        )
        with error_context(str(settings.data)):
            entries = _Dataset(Entries(settings, self.rows).all())
        config = {
            "task": settings.name,
            "custom_dataset": lambda **_: {"test": entries},
            "test_split": "test",
            "fewshot_split": "test",
            "doc_to_text": "prompt",
            "doc_to_target": "answer",
        }
        super().__init__(config=config | _scoring(settings))

    def cells(self, entry: Entry) -> dict[str, Any]:
        """Returns the row that an entry was made from."""
        return self.rows[entry["row"]].cells

    def fewshot_context(self, doc: Entry, num_fewshot: int, **options: Any) -> Any:
        if "messages" not in doc:
            if (system := options["system_instruction"]) and not (self._settings.uses_chat or system[-1].isspace()):
                options["system_instruction"] += "\n\n"  # lm-eval would join it to the prompt's first word
            return super().fewshot_context(doc, num_fewshot, **options)
        messages = doc["messages"][: doc["end"]]
        if options["system_instruction"] and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": options["system_instruction"]})
        return options["chat_template"](messages, tools=doc["tools"], reply=doc.get("reply"))

    def doc_to_text(self, doc: Entry, doc_to_text: Any = None) -> str:
        prompt = _Prompt(doc["prompt"])
        prompt.delimiter = doc.get("delimiter", "")
        return prompt

    def build_qa_turn(self, *, q: "_Prompt", **options: Any) -> Any:
        return super().build_qa_turn(q=str(q), **options | {"tgt_delim": q.delimiter})

    def construct_requests(self, doc: Entry, ctx: str, metadata: Any, **_: Any) -> list[Instance]:
        kind, delimiter = self.OUTPUT_TYPE, doc.get("delimiter", "")
        arguments: list[tuple[Any, ...]]
        if kind == "loglikelihood_rolling":
            arguments = [(doc["answer"],)]
        elif kind == "generate_until":
            arguments = [(ctx, self.generation(doc))]
        else:
            kind, arguments = "loglikelihood", [(ctx, delimiter + text) for text in doc.get("choices", [doc["answer"]])]
        return [Instance(kind, doc, each, index, metadata) for index, each in enumerate(arguments)]

    def generation(self, entry: Entry) -> dict[str, Any]:
        """Returns the stop strings and the token limit for an entry."""
        if self._settings.is_prompts_only:
            return {"until": [] if self._settings.uses_chat else ["\n"], "max_gen_toks": _TEACHERS_ANSWER}
        # No token is shorter than a byte, so a right answer is never cut off.
        settings, longest = self._settings, len(entry["answer"].encode()) + 2
        tokens = longest + -longest % _ANSWER_STEP if settings.is_one_line else max(_LONG_ANSWER, longest)
        tokens += _REASONING if settings.think_end else 0
        return {"until": ["\n"] if settings.is_one_line else [], "max_gen_toks": tokens}


def hash_file_row(row: Row) -> int:
    """Returns a hash of a row's content that is the same in every format and order of columns."""
    cells = ((name.casefold(), as_text(cell).strip()) for name, cell in row.cells.items())
    content = "\0".join(sorted(f"{name}\0{text}" for name, text in cells if text))
    return hash_text(unicodedata.normalize("NFC", content))


class _Prompt(str):
    """Holds a prompt with its own target delimiter, because lm-eval has only one delimiter for a whole task."""

    delimiter: str


class _Dataset(list[Entry]):
    """Stands in for a `datasets.Dataset`, which would copy the choices and conversations of every entry."""

    @property
    def features(self) -> Entry:
        return self[0]


def _scoring(settings: TaskSettings) -> dict[str, Any]:
    """Returns the lm-eval config keys that set the output type and the metrics."""

    def metric(name: str, aggregation: str = "mean") -> list[dict[str, Any]]:
        return [{"metric": name, "aggregation": aggregation, "higher_is_better": aggregation == "mean"}]

    def likelihood(entry: Entry, results: list[tuple[float, bool]]) -> dict[str, tuple[float, int]]:
        return {"byte_perplexity": (results[0][0], len(entry["answer"].encode()))}

    def compare(entry: Entry, results: list[str]) -> dict[str, float]:
        return {"exact_match": float(is_correct(results[0], entry["answer"], settings.match, settings.pattern))}

    perplexity = {"metric_list": metric("byte_perplexity", "weighted_perplexity")}
    if settings.text is not None:
        return perplexity | {"output_type": "loglikelihood_rolling"}
    if settings.choices is not None:
        keys = {"doc_to_target": "right", "metric_list": metric("acc") + metric("acc_norm")}
        return keys | {"output_type": "multiple_choice", "doc_to_choice": lambda entry: list(entry["choices"])}
    if settings.is_prompts_only:  # the teacher generates, and the evaluator compares the others with it
        return {
            "output_type": "generate_until",
            "generation_kwargs": {"until": []},
            "process_results": compare,
            "metric_list": metric("agreement"),
        }
    if settings.match == "likelihood" or (settings.answer is None and settings.reward is None):
        return perplexity | {"output_type": "loglikelihood", "process_results": likelihood}
    return {
        "output_type": "generate_until",
        "generation_kwargs": {"until": []},
        "process_results": compare,
        "metric_list": metric("exact_match"),
    }
