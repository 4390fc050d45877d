"""The `fitness` part of a recipe."""

from typing import Annotated, Any, Self

from pydantic import Field, PositiveInt, field_validator, model_validator

from evomerge.settings import LocalPath, Settings


class SourceFloor(Settings):
    source: str
    minus: float = 0.0


class SharedSettings(Settings):
    """Keys of a task that may also be set for all tasks at once."""

    metric: str | None = None
    limit: PositiveInt | None = None
    num_fewshot: Annotated[int, Field(ge=0)] | None = None


class TaskSettings(SharedSettings):
    name: str
    weight: float = Field(1.0, ge=0)
    split: str | None = None
    at_least: float | SourceFloor | None = None


class TaskList(SharedSettings):
    task_path: LocalPath | None = None
    tasks: list[TaskSettings] = Field(min_length=1)

    @field_validator("tasks", mode="before")
    @classmethod
    def _names_alone(cls, tasks: Any) -> Any:
        tasks = [tasks] if isinstance(tasks, str) else tasks
        return [{"name": t} if isinstance(t, str) else t for t in tasks] if isinstance(tasks, list) else tasks

    @model_validator(mode="after")
    def _something_to_rank_by(self) -> Self:
        names = [task.name for task in self.tasks]
        if repeated := {name for name in names if names.count(name) > 1}:
            raise ValueError(f"the task '{min(repeated)}' is listed twice")
        if not any(task.weight for task in self.tasks):
            raise ValueError("at least one task needs a weight above 0")
        return self

    def filled(self) -> list[TaskSettings]:
        """The tasks, with the shared keys filled in."""
        shared = {key: getattr(self, key) for key in SharedSettings.model_fields}
        return [
            task.model_copy(update={key: value for key, value in shared.items() if key not in task.model_fields_set})
            for task in self.tasks
        ]


class FitnessSettings(TaskList):
    holdout: float | list[str] = 0.2

    @field_validator("holdout", mode="before")
    @classmethod
    def _share_or_names(cls, holdout: Any) -> Any:
        if isinstance(holdout, int | float) and not 0 <= holdout < 1:
            raise ValueError(f"a share of the documents must be at least 0 and below 1, not {holdout}")
        return [holdout] if isinstance(holdout, str) else holdout

    @model_validator(mode="after")
    def _one_holdout_each(self) -> Self:
        if isinstance(self.holdout, list) and len(self.holdout) != len(self.tasks):
            raise ValueError(
                f"'holdout' names {len(self.holdout)} tasks, but there are {len(self.tasks)} to hold out for"
            )
        return self
