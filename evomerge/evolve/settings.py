"""A stage of a recipe."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, StrictBool, field_validator, model_validator

from evomerge.fitness.settings import TaskList
from evomerge.merge.description import MethodName
from evomerge.settings import LocalPath, Settings

KEYS_OF_SPACE = {
    "parameters": {"method", "normalize", "genes", "bounds", "freeze"},
    "data_flow": {"order", "repeats", "scaling", "max_layers"},
}
Name = Annotated[str, Field(pattern=r"^\w[\w. -]*$", max_length=100)]


class Stage(Settings):
    name: Name
    space: Literal["parameters", "data_flow"]
    models: Annotated[list[str], Field(min_length=1)] | None = None
    fitness: TaskList | None = None
    candidates: PositiveInt | None = None
    minutes: PositiveFloat | None = None
    documents: PositiveInt | Literal["all"] | None = None
    selection: Annotated[int, Field(ge=0)] | None = None
    rank_by: Literal["metric", "likelihood"] | None = None
    warm_start: StrictBool | PositiveInt = True  # a number is the number of steps
    start: LocalPath | None = None
    optimizer: Literal["cma", "nsga2"] = "cma"
    population: Annotated[int, Field(ge=3, le=10_000)] | None = None
    sigma: PositiveFloat | None = None

    method: MethodName = "task_arithmetic"
    normalize: bool = False
    genes: Literal["model", "layer", "tensor"] | PositiveInt = "tensor"
    bounds: tuple[float, float] | None = None
    freeze: tuple[str, ...] = ()

    order: Literal["aligned", "stacked"] = "aligned"
    repeats: Annotated[int, Field(ge=1, le=16)] = 3
    scaling: Literal["matrix", "neural", "none"] = "matrix"
    max_layers: Annotated[int, Field(ge=2)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _defaults_that_depend_on_other_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if isinstance(word := given.get("warm_start"), str) and not word.isdecimal():
            given = given | {"warm_start": {"yes": True, "on": True, "no": False, "off": False}.get(word.lower(), word)}
        for space, keys in KEYS_OF_SPACE.items():
            if given.get("space") in KEYS_OF_SPACE.keys() - {space} and (strays := keys & given.keys()):
                raise ValueError(f"'{min(strays)}' belongs to a stage with `space: {space}`")
        if "repeats" in given and given.get("order") != "stacked":
            raise ValueError("'repeats' needs `order: stacked`")
        defaults: dict[str, Any] = {"normalize": given.get("method") == "linear"}
        if given.get("order") == "stacked":
            defaults["warm_start"] = False
        if given.get("warm_start") is False:
            defaults["genes"] = "model"
        return defaults | given

    @field_validator("freeze", mode="before")
    @classmethod
    def _one_pattern(cls, patterns: Any) -> Any:
        return [patterns] if isinstance(patterns, str) else patterns

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.bounds and self.bounds[0] >= self.bounds[1]:
            raise ValueError("'bounds' must be [lowest, highest]")
        if self.models and len(set(self.models)) < len(self.models):
            raise ValueError("'models' names one model twice")
        return self

    @property
    def has_budget(self) -> bool:
        return self.candidates is not None or self.minutes is not None
