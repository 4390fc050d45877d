"""Defines the recipe, checks that its parts are consistent, and fills in its defaults."""

from collections.abc import Iterator
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, PositiveFloat, ValidationInfo, model_validator
from typing_extensions import TypedDict

from evomerge.checkpoint.location import Location
from evomerge.checkpoint.output import Output
from evomerge.config.settings import InvalidSettings, Settings, folder_of
from evomerge.errors import KeyPath, ValidationIssue, nearest, unknown_name
from evomerge.fitness.settings import FitnessSettings, SharedSettings, SourceFloor, TaskList
from evomerge.merge.methods import METHODS
from evomerge.merge.saved import check_inputs, graph_faults
from evomerge.optimize.optimizers import OPTIMIZERS
from evomerge.optimize.stage import BUDGET_KEYS, KEYS_OF_SPACE, Stage, fits_by_default

BASE = "base"
MAX_MODELS_OR_STAGES = 256  # the limit on the number of models, and on the number of stages
_DEFAULT_STAGE = {"name": "merge", "space": "parameters"}


def _with_method(stage: Any, base: Any) -> Any:
    """Defaults a parameter-space stage to `linear` if there is no base, since there are then no task vectors."""
    is_blend = isinstance(stage, dict) and stage.get("space") == "parameters"
    return {"method": "linear", "fit": fits_by_default(stage)} | stage if is_blend and not base else stage


class _Adapter(TypedDict):
    adapter: str
    base: str


def _locate(given: Any, info: ValidationInfo) -> Location:
    if isinstance(given, dict) and given.keys() == {"adapter", "base"}:
        return _locate(given["adapter"], info).model_copy(update={"base": _locate(given["base"], info)})
    if not isinstance(given, str) or not given.strip():
        raise ValueError("give a hub id, a folder, or {adapter: ..., base: ...}")
    return Location.parse(given.strip(), folder_of(info))


Reference = Annotated[Location, BeforeValidator(_locate, json_schema_input_type=str | _Adapter)]


class Recipe(Settings):
    """Describes a search: the models to merge, the tasks that measure fitness, the stages and the output."""

    base: Reference | None = None
    models: dict[str, Reference] = Field(min_length=1, max_length=MAX_MODELS_OR_STAGES)
    fitness: FitnessSettings
    stages: Annotated[list[Stage], Field(min_length=1, max_length=MAX_MODELS_OR_STAGES)] | None = None
    output: Output = Output()
    keep_chat: bool = True
    minutes: PositiveFloat | None = None
    seed: int = Field(0, ge=0)

    @model_validator(mode="before")
    @classmethod
    def _has_fitness(cls, given: Any) -> Any:
        is_missing = isinstance(given, dict) and not (
            given.get("fitness") or nearest("fitness", given.keys() - {"fitness"})
        )
        if is_missing and given.get("models"):
            raise ValueError(
                "'fitness' is missing: a search needs a task to measure. Prompts without answers will do, as in "
                "`fitness: {tasks: [{name: tickets, data: prompts.csv, prompt: text, teacher: MODEL}]}`. For a merge "
                "with no data at all, give `evomerge apply` a mergekit config with the weights that you choose"
            )
        return given

    @property
    def base_name(self) -> str | None:
        """Returns the base model's name among the sources, or None if the recipe has no base."""
        return BASE if self.base else None

    @property
    def locations(self) -> dict[str, Location]:
        """Returns the location of each source model by name, including the base."""
        return ({BASE: self.base} if self.base else {}) | self.models

    def resolved_stages(self) -> list[Stage]:
        """Returns the stages, or the default stage, with `models` filled in.

        A stage that names no models takes the previous stage's result and all of the recipe's models.
        """
        stages: list[Stage] = []
        for stage in self.stages or [Stage.model_validate(_with_method(_DEFAULT_STAGE, self.base))]:
            models = stage.models or [*(previous.name for previous in stages[-1:]), *self.models]
            stages.append(stage.model_copy(update={"models": models}))
        return stages

    @property
    def is_default_search(self) -> bool:
        """Returns whether the stages equal the default stage in all but name and budget."""
        ours, default = (each.resolved_stages() for each in (self, self.model_copy(update={"stages": None})))
        unimportant = {"name", *BUDGET_KEYS}
        return [stage.model_dump(exclude=unimportant) for stage in ours] == [default[0].model_dump(exclude=unimportant)]

    def with_defaults(self) -> dict[str, Any]:
        """Returns the recipe as plain values, with its defaults filled in."""
        stages = []
        for stage in self.resolved_stages():
            others = set().union(*(keys for space, keys in KEYS_OF_SPACE.items() if space != stage.space))
            others |= {"repeats", "paper_start"} if stage.order != "stacked" else set()
            others |= {key for key in ("filters", "smooth", "parameters") if not getattr(stage, key)}
            own = {"fitness": _filled_fitness(stage.fitness)} if stage.fitness else {}
            stages.append(stage.model_dump(mode="json", exclude_none=True, exclude=others) | own)
        places = {"base": self.base.as_written()} if self.base else {}
        places["models"] = {name: location.as_written() for name, location in self.models.items()}
        rest = self.model_dump(mode="json", exclude_none=True, exclude={"base", "models"})
        output = self.output.model_dump(mode="json", exclude_defaults=True)
        return places | rest | {"stages": stages, "fitness": _filled_fitness(self.fitness), "output": output}

    @model_validator(mode="before")
    @classmethod
    def _default_methods(cls, given: Any) -> Any:
        if isinstance(given, dict) and isinstance(given.get("stages"), list):
            return given | {"stages": [_with_method(stage, given.get("base")) for stage in given["stages"]]}
        return given

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if faults := [*self._faults_in_names(), *self._faults_in_stages()]:
            raise InvalidSettings(faults)
        return self

    def _faults_in_names(self) -> Iterator[ValidationIssue]:
        if self.base and self.models.get(BASE, self.base) != self.base:
            yield ValidationIssue(
                ("models", BASE), f"the name '{BASE}' is taken by the recipe's base; call it something else"
            )
        for keys, name in self.output.sources_named().items():
            if name not in self.locations:
                yield unknown_name(("output", *keys), "model", name, self.locations)
        lists: dict[KeyPath, TaskList | None] = {("stages", i): s.fitness for i, s in enumerate(self.stages or [])}
        for place, fitness in ({(): self.fitness} | lists).items():
            for index, task in enumerate(fitness.tasks if fitness else []):
                if task.teacher is not None and task.teacher not in self.locations:
                    yield unknown_name(
                        (*place, "fitness", "tasks", index, "teacher"), "model", task.teacher, self.locations
                    )
                if isinstance(floor := task.at_least, SourceFloor) and floor.source not in self.locations:
                    at = *place, "fitness", "tasks", index, "at_least", "source"
                    yield unknown_name(at, "model", floor.source, self.locations)

    def _faults_in_stages(self) -> Iterator[ValidationIssue]:
        stages = self.resolved_stages()
        faults, used = list(graph_faults(self.locations, stages)), {name for stage in stages for name in stage.inputs}
        all_are_known = used <= {*self.locations, *(stage.name for stage in stages)}
        for index, stage in enumerate(stages):
            place: KeyPath = "stages", index
            if stage.space == "parameters" and METHODS[stage.method].base == "required" and not self.base:
                faults.append(
                    ValidationIssue(
                        place, f"{stage.method} needs `base`, what the models were tuned from", needs=("base",)
                    )
                )
            try:
                check_inputs(stage.method, len(stage.inputs))
            except ValueError as error:
                faults.append(ValidationIssue(place, f"{error}; name them under `models`", needs=("models",)))
            if stage is not stages[-1] and stage.name not in used and all_are_known:
                message = f"nothing uses stage '{stage.name}'; name it in a later stage's `models`"
                faults.append(ValidationIssue(place, message, needs=("models", "stages")))
        return (fault if self.stages else fault._replace(place=("models",)) for fault in faults)


def _filled_fitness(fitness: TaskList) -> dict[str, Any]:
    """Returns the fitness as plain values, with the shared keys moved into each task.

    A task has too many keys to list them all, so those at their defaults are left out, except `weight`.
    """
    tasks = [
        task.model_dump(mode="json", exclude_defaults=True) | {"weight": task.weight}
        for task in fitness.with_defaults()
    ]
    return fitness.model_dump(mode="json", exclude_none=True, exclude=set(SharedSettings.model_fields)) | {
        "tasks": tasks
    }


def recipe_schema() -> dict[str, Any]:
    """Returns the JSON Schema of a recipe, with the names of the merge methods and optimizers."""
    schema = Recipe.model_json_schema()
    stage = schema["$defs"]["Stage"]["properties"]
    stage["method"]["enum"], stage["optimizer"]["enum"] = sorted(METHODS), sorted(OPTIMIZERS)
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}
