"""A recipe: the models, the fitness and the stages."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, PositiveFloat, ValidationInfo, model_validator

from evomerge.checkpoint.location import Location
from evomerge.errors import suggestion
from evomerge.evolve.settings import KEYS_OF_SPACE, Stage
from evomerge.fitness.settings import FitnessSettings, SharedSettings, SourceFloor, TaskList
from evomerge.merge.description import DtypeName
from evomerge.merge.methods import METHODS
from evomerge.settings import Settings

BASE = "base"


def _locate(given: Any, info: ValidationInfo) -> Location:
    folder = (info.context or {}).get("folder", Path())
    if isinstance(given, dict) and given.keys() == {"adapter", "base"}:
        return _locate(given["adapter"], info).model_copy(update={"base": _locate(given["base"], info)})
    if not isinstance(given, str) or not given.strip():
        raise ValueError("give a hub id, a folder, or {adapter: ..., base: ...}")
    return Location.parse(given.strip(), folder)


Reference = Annotated[Location, BeforeValidator(_locate)]


class OutputSettings(Settings):
    like: str | None = None
    dtype: DtypeName | None = None


class Recipe(Settings):
    base: Reference | None = None
    models: dict[str, Reference] = Field(min_length=1)
    fitness: FitnessSettings
    stages: Annotated[list[Stage], Field(min_length=1)] | None = None
    output: OutputSettings = OutputSettings()
    minutes: PositiveFloat | None = None
    seed: int = Field(0, ge=0)

    @property
    def base_name(self) -> str | None:
        return BASE if self.base else None

    @property
    def locations(self) -> dict[str, Location]:
        return ({BASE: self.base} if self.base else {}) | self.models

    def filled_stages(self) -> list[Stage]:
        """The stages, each with its models named."""
        default = {"name": "merge", "space": "parameters", "method": "task_arithmetic" if self.base else "linear"}
        stages: list[Stage] = []
        for stage in self.stages or [Stage.model_validate(default)]:
            models = stage.models or [*(previous.name for previous in stages[-1:]), *self.models]
            stages.append(stage.model_copy(update={"models": models}))
        return stages

    def filled(self) -> dict[str, Any]:
        """The recipe as plain values, with its defaults filled in."""

        def text(location: Location) -> Any:
            named = f"{location}@{location.revision}" if location.revision else str(location)
            return {"adapter": named, "base": text(location.base)} if location.base else named

        stages = []
        for stage in self.filled_stages():
            others = set().union(*(keys for space, keys in KEYS_OF_SPACE.items() if space != stage.space))
            others |= {"repeats"} if stage.order != "stacked" else set()
            own = {"fitness": _filled_fitness(stage.fitness)} if stage.fitness else {}
            stages.append(stage.model_dump(mode="json", exclude_none=True, exclude=others) | own)
        places = {"base": text(self.base)} if self.base else {}
        places["models"] = {name: text(location) for name, location in self.models.items()}
        rest = self.model_dump(mode="json", exclude_none=True, exclude={"base", "models"})
        return places | rest | {"stages": stages, "fitness": _filled_fitness(self.fitness)}

    @model_validator(mode="after")
    def _names_resolve(self) -> Self:
        if self.base and self.models.get(BASE, self.base) != self.base:
            raise ValueError(f"the name '{BASE}' is taken by the recipe's base; call that model something else")
        if (like := self.output.like) is not None and like not in self.locations:
            raise ValueError(f"output.like: unknown model '{like}'.{suggestion(like, self.locations)}")
        stages, known = self.filled_stages(), set(self.locations)
        for stage in stages:
            if stage.name in known:
                raise ValueError(f"the name '{stage.name}' is used twice among the models and stages")
            for name in stage.models or []:
                if name not in known and name in (other.name for other in stages):
                    raise ValueError(f"stage '{stage.name}' uses stage '{name}', which does not come before it")
                if name not in known:
                    raise ValueError(f"stage '{stage.name}' uses the unknown model '{name}'.{suggestion(name, known)}")
            if stage.space == "parameters" and METHODS[stage.method].needs_base and not self.base:
                raise ValueError(f"stage '{stage.name}': {stage.method} needs `base`, what the models were tuned from")
            known.add(stage.name)
        for stage in stages[:-1]:
            if not any(stage.name in (other.models or []) for other in stages):
                raise ValueError(f"nothing uses stage '{stage.name}'; name it in a later stage's `models`")
        for task in (task for each in (self.fitness, *(s.fitness for s in stages)) if each for task in each.tasks):
            if isinstance(floor := task.at_least, SourceFloor) and floor.source not in self.models:
                raise ValueError(f"at_least: unknown model '{floor.source}'.{suggestion(floor.source, self.models)}")
        return self


def _filled_fitness(fitness: TaskList) -> dict[str, Any]:
    """With the shared keys moved into the tasks, which have too many keys to list those left at their defaults."""
    tasks = [task.model_dump(mode="json", exclude_defaults=True) | {"weight": task.weight} for task in fitness.filled()]
    return fitness.model_dump(mode="json", exclude_none=True, exclude=set(SharedSettings.model_fields)) | {
        "tasks": tasks
    }
