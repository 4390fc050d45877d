"""Defines and validates the `fitness` section of a recipe."""

import re
from collections import Counter
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    JsonValue,
    PlainSerializer,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from evomerge.config.settings import InvalidSettings, LocalPath, Settings, resolve_relative_path
from evomerge.errors import ValidationIssue

PLACEHOLDER = "???"  # the placeholder that `init` writes for a value that it cannot infer
OWN_PROMPTS = "the chat model's own prompts"  # in place of `data`, for the task that keeps chat
_KEYS_OF_A_FILE = ("subset", "prompt", "answer", "choices", "match", "pattern", "messages", "text", "target_delimiter")


def _file_or_dataset(given: Any, info: ValidationInfo) -> Path | str:
    if not isinstance(given, str):
        raise ValueError("give a file, or a dataset on the Hub")
    path = resolve_relative_path(Path(given), info)
    is_hub_id = re.fullmatch(r"\w[\w.-]*/[\w.-]+", given) and not re.search(r"\.([a-zA-Z]{3,7}|gz)$", given)
    return given if is_hub_id and not path.is_file() else path


def _function_in_file(given: Any, info: ValidationInfo) -> tuple[Path, str]:
    file, _, name = str(given).rpartition(":")
    if not file or not name.isidentifier():
        raise ValueError("write it as file.py:function")
    return resolve_relative_path(Path(file), info), name


def _as_label(given: Any) -> Any:
    return str(given).lower() if isinstance(given, bool) else given


Data = Annotated[str | Path, BeforeValidator(_file_or_dataset, json_schema_input_type=str)]
Function = Annotated[
    tuple[Path, str],
    BeforeValidator(_function_in_file, json_schema_input_type=str),
    PlainSerializer(lambda f: f"{f[0]}:{f[1]}", when_used="json"),
]
Label = Annotated[str, BeforeValidator(_as_label, json_schema_input_type=str | float | bool)]


class SourceFloor(Settings):
    """Sets a task's floor to a source model's score, made worse by `minus`."""

    source: str
    minus: float = 0.0


class SharedSettings(Settings):
    """Holds the keys of a task that may also be set for all tasks at once."""

    metric: str | None = None
    limit: PositiveInt | None = None
    num_fewshot: Annotated[int, Field(ge=0)] | None = None
    chat: bool = False
    system: str | None = None
    template_kwargs: dict[str, JsonValue] = Field(default_factory=dict)
    think_end: Annotated[str, Field(min_length=1)] | None = None
    generation: dict[str, JsonValue] = Field(default_factory=dict)
    truncate: Literal["left", "middle"] | None = None


class TaskSettings(SharedSettings):
    """Describes one task: an lm-eval task or group by `name`, or the user's own rows in `data`."""

    name: str
    weight: float = Field(1.0, ge=0)
    split: str | None = None
    at_least: float | SourceFloor | None = None
    group_by: str | None = None
    reward: Function | None = None
    teacher: str | None = None

    data: Data | None = None
    subset: str | None = None
    prompt: str | None = None
    answer: str | None = None
    choices: list[Label] | str | None = None
    match: Literal["exact", "last_number", "likelihood"] = "exact"
    pattern: str | None = None
    messages: str | None = None
    text: str | None = None
    target_delimiter: str | None = None

    @property
    def uses_chat(self) -> bool:
        """Returns whether prompts go through the chat template."""
        return (self.chat or self.messages is not None) and self.text is None

    @property
    def is_prompts_only(self) -> bool:
        """Returns whether the task has no answers of its own, and is scored by agreement with its teacher."""
        return bool(self.teacher and self.data) and not (self.answer or self.reward or self.text)

    @property
    def is_one_line(self) -> bool:
        """Returns whether a generated answer counts only up to its first line break."""
        return self.match == "exact" and self.pattern is None and self.reward is None

    def held_out_as(self, other: str | Path, metric: str) -> "TaskSettings":
        """Returns the settings for this task's holdout, which is another task or, with `data`, another file."""
        place = {"data": other} if self.data is not None else {"name": other}
        return self.model_copy(update=place | {"split": None, "metric": self.metric or metric})

    @model_validator(mode="after")
    def _settled(self) -> Self:
        message = f"`init` could not tell what this should be; replace {PLACEHOLDER} as the comment beside it says"
        if faults := [
            ValidationIssue((key,), message)
            for key in (*_KEYS_OF_A_FILE, "teacher")
            if getattr(self, key) == PLACEHOLDER
        ]:
            raise InvalidSettings(faults)
        return self

    @model_validator(mode="after")
    def _one_kind_of_task(self) -> Self:
        given = {key for key in _KEYS_OF_A_FILE if getattr(self, key) != type(self).model_fields[key].default}
        if self.data is None:
            if given:
                raise ValueError(f"'{min(given)}' needs 'data', the file to read")
            return self
        if len(given & {"prompt", "messages", "text"}) != 1:
            raise ValueError("with 'data', give one of 'prompt', 'messages' and 'text'")
        if "text" in given and (given - {"text", "subset"} or self.reward):
            raise ValueError("'text' is scored by perplexity, and takes no answer, choices or reward")
        if "answer" not in given and (dependent := given & {"choices", "match", "pattern"}):
            raise ValueError(f"'{min(dependent)}' needs an 'answer'")
        if "prompt" in given and "answer" not in given and not self.reward and not self.teacher:
            raise ValueError("'prompt' needs an 'answer', a 'reward', or a 'teacher' whose answers count as right")
        if self.is_prompts_only and self.num_fewshot:
            raise ValueError("few-shot examples need an 'answer'")
        if len(given & {"choices", "match", "pattern"}) + bool(self.reward) > 1:
            raise ValueError("give only one of 'choices', 'match', 'pattern' and 'reward'")
        if "messages" in given and self.num_fewshot:
            raise ValueError("'messages' takes no few-shot examples; put them in the conversations")
        try:
            re.compile(self.pattern or "")
        except re.error as error:
            raise ValueError(f"'pattern' is not a regular expression: {error}") from error
        return self


class TaskList(SharedSettings):
    """Lists the tasks that models are scored on, with the keys that they share."""

    task_path: LocalPath | None = None
    tasks: list[TaskSettings] = Field(min_length=1)

    @field_validator("tasks", mode="before", json_schema_input_type=list[TaskSettings | str] | str)
    @classmethod
    def _names_alone(cls, tasks: Any) -> Any:
        tasks = [tasks] if isinstance(tasks, str) else tasks
        return [{"name": t} if isinstance(t, str) else t for t in tasks] if isinstance(tasks, list) else tasks

    @model_validator(mode="after")
    def _something_to_rank_by(self) -> Self:
        if repeated := [name for name, count in Counter(task.name for task in self.tasks).items() if count > 1]:
            raise ValueError(f"the task '{min(repeated)}' is listed twice")
        if not any(task.weight for task in self.tasks):
            raise ValueError("at least one task needs a weight above 0")
        return self

    def with_defaults(self) -> list[TaskSettings]:
        """Returns the tasks, with the shared keys filled in where a task does not set them."""
        shared = {key: getattr(self, key) for key in SharedSettings.model_fields}
        return [
            task.model_copy(update={key: value for key, value in shared.items() if key not in task.model_fields_set})
            for task in self.tasks
        ]


class FitnessSettings(TaskList):
    """Lists the recipe's tasks and their holdout: a fraction of the documents, or one task or file for each."""

    holdout: float | list[str | Path] = 0.2

    @field_validator("holdout", mode="before", json_schema_input_type=float | list[str] | str)
    @classmethod
    def _share_or_names(cls, holdout: Any) -> Any:
        if isinstance(holdout, str) and (share := re.fullmatch(r"(\d*[.,]?\d+) ?(%?)", holdout.strip())):
            holdout = float(share[1].replace(",", ".")) / (100 if share[2] else 1)
        if isinstance(holdout, int | float) and not 0 <= holdout < 1:
            raise ValueError(f"a share of the documents must be at least 0 and below 1, not {holdout}")
        return [holdout] if isinstance(holdout, str) else holdout

    @model_validator(mode="after")
    def _one_holdout_each(self, info: ValidationInfo) -> Self:
        if isinstance(self.holdout, list) and len(self.holdout) != len(self.tasks):
            raise ValueError(
                f"'holdout' names {len(self.holdout)} tasks, but there are {len(self.tasks)} to hold out for"
            )
        if isinstance(self.holdout, list):
            pairs = zip(self.tasks, self.holdout, strict=True)
            self.holdout[:] = [_file_or_dataset(str(other), info) if task.data else other for task, other in pairs]
        return self
