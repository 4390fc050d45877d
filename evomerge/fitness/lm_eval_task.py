"""Wraps one lm-eval task and one of its metrics, to render documents and grade the responses to them."""

import copy
import json
import os
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from lm_eval import utils as lm_eval_utils

from evomerge.engine.hf.vlm_runner import as_conversation
from evomerge.errors import InputError, error_context, suggestion
from evomerge.fitness.files.file_task import FileTask, hash_file_row
from evomerge.fitness.files.templates import as_text
from evomerge.fitness.reward import Reward
from evomerge.fitness.settings import OWN_PROMPTS, TaskSettings
from evomerge.fitness.splitting import hash_text, text_keys
from evomerge.fitness.tokenization import RequestTokenizer
from evomerge.runtime.sqlite_cache import SqliteCache

NOT_APPLICABLE = "not applicable"  # the value of a document to which the metric does not apply
ALLOW_CODE_VARIABLE = "HF_ALLOW_CODE_EVAL"
Responses = list[list[Any]]  # for each instance of one document, one response per repeat

# lm-eval compiles a template anew for each document, which takes thirty times as long as rendering it.
lm_eval_utils.env.from_string = lru_cache(maxsize=256)(lm_eval_utils.env.from_string)


class LmEvalTask:
    """Wraps an lm-eval task with one chosen metric and filter, or with a reward function in the metric's place."""

    def __init__(
        self,
        task: Any,
        settings: TaskSettings,
        metric: str | None,
        request_tokenizer: RequestTokenizer,
        reward: Reward | None,
    ) -> None:
        self.task, self.settings, self.request_tokenizer = task, settings, request_tokenizer
        self.name: str = task.task_name
        self.is_from_file = isinstance(task, FileTask)
        self.output_type: str = task.OUTPUT_TYPE
        self.has_images = bool(getattr(task, "MULTIMODAL", False))
        if self.has_images and (task.config.doc_to_audio or self.output_type != "generate_until"):
            raise InputError(f"{self.name} needs sound, or choices about images; only written answers to images work")
        if self.has_images and not request_tokenizer.takes_images:
            raise InputError(f"{self.name} needs images, and `output.like` is not a vision-language model")
        self.reward = reward
        if self.reward and self.output_type != "generate_until":
            raise InputError(f"a reward judges written answers, but {self.name} is a {self.output_type} task")
        wanted, _, filter_name = (part.strip() for part in ("reward" if self.reward else metric or "").partition(","))
        filters = {each.name: each for each in task._filters}
        if filter_name and filter_name not in filters:
            raise InputError(f"{self.name} has no filter '{filter_name}'.{suggestion(filter_name, filters)}")
        self._filter = filters[filter_name or next(iter(filters))]
        directions = {"reward": True} if self.reward else self._metrics(wanted)
        self.metric = wanted or next(iter(directions))
        if self.metric not in directions:
            raise InputError(f"{self.name} has no metric '{self.metric}'.{suggestion(self.metric, directions)}")
        self.higher_is_better = directions[self.metric]
        if self.higher_is_better is None:
            raise InputError(
                f"{self.name} does not say whether {self.metric} is better high or low: set higher_is_better"
            )
        self.aggregate: Callable[[list[Any]], float] = task.aggregation().get(self.metric, statistics.fmean)
        if not self.is_from_file:  # grading calls these for every response, so they are cached
            for method in ("doc_to_text", "doc_to_target", "doc_to_choice"):
                setattr(task, method, _cached_per_row(getattr(task, method)))

    def _metrics(self, wanted: str) -> dict[str, bool | None]:
        """Returns whether higher is better for each metric. A task's functions may return undeclared ones."""
        task = self.task
        declared = {name: task.higher_is_better().get(name) for name in task.aggregation()}
        has_functions = task.config.process_results or any(callable(m["metric"]) for m in task.config.metric_list or [])
        if wanted in declared or self.is_from_file or not has_functions:
            return declared
        returned = []
        with suppress(Exception):  # grading may not cope with an empty answer
            instances = self.render(task.eval_docs[0], 0, ())
            blank = {"generate_until": "", "loglikelihood_rolling": -1.0}.get(self.output_type, (-1.0, False))
            (returned,) = self._process([instances], [[[blank] * each.repeats for each in instances]])
        direction = next(iter(declared.values())) if len(set(declared.values())) == 1 else None
        others = {name: direction for name in returned if name not in declared}
        return others if others and declared.keys().isdisjoint(returned) else declared | others

    def choice_lengths(self, choices: Sequence[str]) -> np.ndarray:
        """Returns what the metric divides each choice's log-likelihood by: its characters, its bytes, or 1."""
        if self.metric not in ("acc_norm", "acc_bytes"):
            return np.ones(len(choices))
        return np.array([max(1, len(text.encode() if self.metric == "acc_bytes" else text)) for text in choices])

    @property
    def origin(self) -> str:
        """Returns a phrase for the file or split that the documents come from, without any local path."""
        if self.settings.data == OWN_PROMPTS:
            return f"the prompts that {self.settings.teacher} wrote"
        if isinstance(data := self.settings.data, Path):
            return f"the file {data.name}"
        split = (
            self.settings.split or "default"
            if data
            else self.task.config.test_split or self.task.config.validation_split
        )
        return f"the {split} split" + (f" of {data}" if data else "")

    def dedup_keys(self, row: Any) -> tuple[int, ...]:
        """Returns the hashes by which a row's duplicates are found.

        The first is of the whole row. The others are of what the model is given, and of the `group_by` column.
        """
        column = self.settings.group_by
        if self.is_from_file:
            keys, group = [hash_file_row(self.task.rows[row["row"]]), *row["keys"]], row["group"]
        elif column is not None and column not in row:
            raise InputError(f"group_by: {self.name} has no column '{column}'.{suggestion(column, row)}")
        else:
            keys, group = [hash_row(row), *self._prompt_keys(row)], as_text(row[column]) if column else ""
        return (*keys, *(text_keys(group, f"group {column}")[:1] if group else []))

    def _prompt_keys(self, row: Any) -> list[int]:
        task = self.task
        if self.has_images:  # one question may be asked of many images
            return []
        if self.output_type == "loglikelihood_rolling":
            return text_keys(task.doc_to_target(row))
        prompt, answer = as_text(task.doc_to_text(row)), task.doc_to_target(row)
        choices = task.doc_to_choice(row) if self.output_type == "multiple_choice" else []
        if task.multiple_input:  # the choices are the prompts
            return text_keys(" ".join(choices), as_text(answer))
        answer = choices[answer] if isinstance(answer, int) and 0 <= answer < len(choices) else as_text(answer)
        # Rows that share a prompt but have continuations of their own are different questions.
        further = [answer] if self.output_type == "loglikelihood" else [answer, "".join(sorted(map(str, choices)))]
        if choices and isinstance(task.config.doc_to_choice, list):
            further.append("")
        return [key for each in further for key in text_keys(prompt, each)]

    def surely_fits(self, row: Any, examples: Sequence[Any], request_tokenizer: RequestTokenizer) -> bool:
        """Returns True only if the row's prompt and answer fit the context, without tokenising them."""
        if self.output_type == "loglikelihood_rolling":
            return True
        if not self.is_from_file or "reply" in row:
            return False
        context = self._context(row, examples)
        if self.output_type != "generate_until":
            return request_tokenizer.surely_fits(
                context, _longest(row.get("choices") or (row["answer"],)) + len(row.get("delimiter", ""))
            )
        limits = [self.task.generation(row)["max_gen_toks"], *self.settings.generation.values()]
        return request_tokenizer.surely_fits(context, max(limit for limit in limits if isinstance(limit, int)))

    def cells(self, row: Any) -> Any:
        """Returns the row as the user knows it: for a file task, the file's row rather than the entry made from it."""
        return self.task.cells(row) if self.is_from_file else row

    def render(self, row: Any, number: int, examples: Sequence[Any]) -> list[Any]:
        """Returns lm-eval's `Instance` objects for a row, with these few-shot examples in the prompt."""
        context, metadata = self._context(row, examples), (self.name, number, self.task.config.repeats)
        made = self.task.construct_requests(doc=row, ctx=context, metadata=metadata, **self._chat())
        return made if isinstance(made, list) else [made]

    def _context(self, row: Any, examples: Sequence[Any]) -> Any:
        task, settings, sampler = self.task, self.settings, getattr(self.task, "sampler", None)
        task.sampler = SimpleNamespace(sample=lambda **_: examples)
        try:
            return task.fewshot_context(
                row, len(examples), system_instruction=settings.system, fewshot_as_multiturn=settings.uses_chat,
                gen_prefix=task.doc_to_prefix(row), **self._chat(),
            )  # fmt: skip
        finally:
            task.sampler = sampler

    def _chat(self) -> dict[str, Any]:
        settings = self.settings
        template = (
            as_conversation
            if self.has_images
            else partial(self.request_tokenizer.chat, extras=settings.template_kwargs)
        )
        return {"apply_chat_template": settings.uses_chat, "chat_template": template if settings.uses_chat else None}

    def grade(
        self, instances: Sequence[list[Any]], responses: Sequence[Responses], cache: SqliteCache | None = None
    ) -> list[Any]:
        """Returns the metric's value for each document, given its instances and responses. `cache` holds rewards."""
        if self.reward:
            pairs = [
                (self.cells(own[0].doc), text)
                for own, texts in zip(instances, responses, strict=True)
                for text in texts[0]
            ]
            values = iter(self.reward([row for row, _ in pairs], [text for _, text in pairs], cache or SqliteCache()))
            return [statistics.fmean(next(values) for _ in texts[0]) for texts in responses]
        with error_context(f"grading {self.name} failed", Exception):
            return [result.get(self.metric, NOT_APPLICABLE) for result in self._process(instances, responses)]

    def _process(self, instances: Sequence[list[Any]], responses: Sequence[Responses]) -> list[Any]:
        graded = [[copy.copy(instance) for instance in own] for own in instances]
        for own, answers in zip(graded, responses, strict=True):
            for instance, repeats in zip(own, answers, strict=True):
                instance.resps, instance.filtered_resps = repeats, {}
        # The loader has already refused a task that executes code, unless the user allowed it.
        with code_execution(getattr(self.task, "UNSAFE_CODE", False)):
            self._filter.apply([instance for own in graded for instance in own])
            filtered = ([each.filtered_resps[self._filter.name] for each in own] for own in graded)
            return [self.task.process_results(own[0].doc, each) for own, each in zip(graded, filtered, strict=True)]


@contextmanager
def code_execution(is_allowed: bool) -> Iterator[None]:
    """Lets the `evaluate` library run model-written code within the block, if `is_allowed`."""
    if is_set_here := is_allowed and ALLOW_CODE_VARIABLE not in os.environ:
        os.environ[ALLOW_CODE_VARIABLE] = "1"
    try:
        yield
    finally:
        if is_set_here:
            del os.environ[ALLOW_CODE_VARIABLE]


def hash_row(row: dict[str, Any]) -> int:
    """Returns a hash of all the fields of an lm-eval task's row."""
    return hash_text(json.dumps({name.casefold(): as_text(cell) for name, cell in row.items()}, sort_keys=True))


@lru_cache(maxsize=1)
def _longest(texts: tuple[str, ...]) -> int:
    return max(len(text.encode()) for text in texts)


def _cached_per_row(render: Callable[..., Any]) -> Callable[..., Any]:
    """Returns `render` with its result cached for each row, by the row's identity."""
    known: dict[int, tuple[Any, Any]] = {}

    def cached(row: Any, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs:
            return render(row, *args, **kwargs)
        if id(row) not in known:
            known[id(row)] = row, render(row)  # holding the row keeps its id from being reused
        return copy.copy(known[id(row)][1])

    return cached
