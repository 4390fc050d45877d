"""One lm-eval task and one of its metrics: it renders documents, and grades the answers to them."""

import copy
import json
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import xxhash

from evomerge.engine.vision import as_conversation
from evomerge.errors import InputError, blaming, suggestion
from evomerge.fitness.encoding import Encoder
from evomerge.fitness.fields import as_text
from evomerge.fitness.own_task import OwnTask
from evomerge.fitness.reward import Reward
from evomerge.fitness.settings import TaskSettings
from evomerge.memo import Memo

UNMARKED = "unmarked"  # the value of a document to which the metric does not apply
Responses = list[list[Any]]  # a document's: for each instance, one response per repeat


class Subject:
    def __init__(self, task: Any, settings: TaskSettings, metric: str | None, encoder: Encoder) -> None:
        self.task, self.settings, self.encoder = task, settings, encoder
        self.name: str = task.task_name
        self.output_type: str = task.OUTPUT_TYPE
        self.has_images = bool(getattr(task, "MULTIMODAL", False))
        if self.has_images and (task.config.doc_to_audio or self.output_type != "generate_until"):
            raise InputError(f"{self.name} needs sound, or choices about images; only written answers to images work")
        if self.has_images and not encoder.sees:
            raise InputError(f"{self.name} needs images, and `output.like` is not a vision-language model")
        self.reward = settings.reward and Reward(*settings.reward)
        aggregations, directions = task.aggregation(), task.higher_is_better()
        if self.reward:
            if self.output_type != "generate_until":
                raise InputError(f"a reward judges written answers, but {self.name} is a {self.output_type} task")
            metric, aggregations, directions = "reward", {"reward": statistics.fmean}, {"reward": True}
        filters = {each.name: each for each in task._filters}
        self.metric, _, filter_name = (part.strip() for part in (metric or next(iter(aggregations))).partition(","))
        if self.metric not in aggregations:
            raise InputError(f"{self.name} has no metric '{self.metric}'.{suggestion(self.metric, aggregations)}")
        if filter_name and filter_name not in filters:
            raise InputError(f"{self.name} has no filter '{filter_name}'.{suggestion(filter_name, filters)}")
        self.higher_is_better = directions.get(self.metric)
        if self.higher_is_better is None:
            raise InputError(
                f"{self.name} does not say whether {self.metric} is better high or low: set higher_is_better"
            )
        self.aggregate: Callable[[list[Any]], float] = aggregations[self.metric]
        self._filter = filters[filter_name or next(iter(filters))]
        # Grading calls these for every answer, and each call would compile a template anew.
        for method in ("doc_to_text", "doc_to_target", "doc_to_choice"):
            setattr(task, method, _remembering(getattr(task, method)))

    @property
    def evens_lengths(self) -> bool:
        """Whether the metric divides each choice's log-likelihood by its length."""
        return self.metric in ("acc_norm", "acc_bytes")

    @property
    def origin(self) -> str:
        """Where the documents come from, with no local path."""
        if isinstance(data := self.settings.data, Path):
            return f"the file {data.name}"
        split = (
            self.settings.split or "default"
            if data
            else self.task.config.test_split or self.task.config.validation_split
        )
        return f"the {split} split" + (f" of {data}" if data else "")

    def ties(self, row: Any) -> tuple[int, ...]:
        """Hashes of what relates a row to others. The first is of its content."""
        cells, column = self.cells(row), self.settings.group_by
        ties = [row["question"], cells] if isinstance(self.task, OwnTask) else [row]
        if column is not None:
            if not isinstance(self.task, OwnTask) and column not in row:
                raise InputError(f"group_by: {self.name} has no column '{column}'.{suggestion(column, row)}")
            group = row["group"] if isinstance(self.task, OwnTask) else as_text(row[column])
            ties += [[column, group]] if group else []
        return tuple(xxhash.xxh64_intdigest(_canonical(tie).encode()) for tie in ties)

    def cells(self, row: Any) -> Any:
        """The row as the user knows it."""
        return self.task.cells(row) if isinstance(self.task, OwnTask) else row

    def render(self, row: Any, number: int, examples: Sequence[Any]) -> list[Any]:
        """lm-eval's instances for a row, after these few-shot examples."""
        task, settings = self.task, self.settings
        template = as_conversation if self.has_images else partial(self.encoder.chat, extras=settings.template_kwargs)
        chat = {"apply_chat_template": settings.uses_chat, "chat_template": template if settings.uses_chat else None}
        task.sampler = SimpleNamespace(sample=lambda **_: examples)
        context = task.fewshot_context(
            row, len(examples), system_instruction=settings.system, fewshot_as_multiturn=settings.uses_chat,
            gen_prefix=task.doc_to_prefix(row), **chat,
        )  # fmt: skip
        made = task.construct_requests(doc=row, ctx=context, metadata=(self.name, number, task.config.repeats), **chat)
        return made if isinstance(made, list) else [made]

    def grade(
        self, instances: Sequence[list[Any]], responses: Sequence[Responses], memo: Memo | None = None
    ) -> list[Any]:
        """The metric's value for each document, given its instances and responses."""
        if self.reward:
            pairs = [
                (self.cells(own[0].doc), text)
                for own, texts in zip(instances, responses, strict=True)
                for text in texts[0]
            ]
            values = iter(self.reward([row for row, _ in pairs], [text for _, text in pairs], memo or Memo()))
            return [statistics.fmean(next(values) for _ in texts[0]) for texts in responses]
        graded = [[copy.copy(instance) for instance in own] for own in instances]
        for own, answers in zip(graded, responses, strict=True):
            for instance, repeats in zip(own, answers, strict=True):
                instance.resps, instance.filtered_resps = repeats, {}
        with blaming(f"grading {self.name} failed", Exception):
            self._filter.apply([instance for own in graded for instance in own])
            results = (
                self.task.process_results(own[0].doc, [i.filtered_resps[self._filter.name] for i in own])
                for own in graded
            )
            return [result.get(self.metric, UNMARKED) for result in results]


def _canonical(value: Any) -> str:
    """Equal for a row read from JSON and the same row read from CSV."""
    plain = {name.casefold(): as_text(cell) for name, cell in value.items()} if isinstance(value, dict) else value
    return json.dumps(plain, sort_keys=True, default=repr)


def _remembering(render: Callable[..., Any]) -> Callable[..., Any]:
    known: dict[int, tuple[Any, Any]] = {}

    def remembered(row: Any, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs:
            return render(row, *args, **kwargs)
        if id(row) not in known:
            known[id(row)] = row, render(row)  # holding the row keeps its id from being reused
        return copy.copy(known[id(row)][1])

    return remembered
