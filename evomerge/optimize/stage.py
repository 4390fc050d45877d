"""A stage of a recipe."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, StrictBool, field_validator, model_validator

from evomerge.config.settings import InvalidSettings, LocalPath, Settings
from evomerge.errors import ValidationIssue, unknown_name
from evomerge.fitness.settings import TaskList
from evomerge.merge.method import Value
from evomerge.merge.methods import METHODS
from evomerge.merge.saved import MethodName, SavedMerge, SavedStage, Unchanged, validate_parameters
from evomerge.optimize.optimizers import OPTIMIZERS

BUDGET_KEYS = ("candidates", "minutes")
KEYS_OF_SPACE = {
    "parameters": {
        "method",
        "normalize",
        "genes",
        "bounds",
        "freeze",
        "filters",
        "smooth",
        "parameters",
        "screening",
    },
    "data_flow": {"order", "repeats", "paper_start", "scaling", "max_layers"},
}
Name = Annotated[str, Field(pattern=r"^\w[\w. -]*$", max_length=100)]


def fits_by_default(given: Mapping[str, Any]) -> bool:
    """Returns whether a stage with these keys has the fit. One that states its search stays that search."""
    return "method" not in given and given.get("warm_start") not in (False, "no", "off")


class Stage(Settings):
    """Holds the settings of one stage of a recipe."""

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
    fit: bool | None = None  # the default depends on other keys and, in data flow, on the inputs' depth
    start: LocalPath | None = None
    optimizer: str = "cma"
    population: Annotated[int, Field(ge=3, le=10_000)] | None = None
    sigma: PositiveFloat | None = None
    pace: Annotated[float, Field(gt=0, le=1)] | None = None

    method: MethodName = "task_arithmetic"
    normalize: bool = False
    genes: Literal["model", "layer", "tensor"] | PositiveInt = "tensor"
    bounds: tuple[float, float] | None = None
    freeze: tuple[str, ...] = ()
    filters: tuple[str, ...] = ()
    smooth: bool = False
    screening: bool = True
    parameters: dict[str, Value] = Field(default_factory=dict)

    order: Literal["aligned", "stacked"] = "aligned"
    repeats: Annotated[int, Field(ge=1, le=16)] = 3
    paper_start: StrictBool = False
    scaling: Literal["matrix", "neural", "none"] = "matrix"
    max_layers: Annotated[int, Field(ge=2)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _defaults_that_depend_on_other_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if isinstance(word := given.get("warm_start"), str) and not word.isdecimal():
            given = given | {"warm_start": {"yes": True, "on": True, "no": False, "off": False}.get(word.lower(), word)}
        strays = [
            ValidationIssue((key,), f"'{key}' belongs to a stage with `space: {space}`")
            for space, keys in KEYS_OF_SPACE.items()
            for key in given
            if key in keys and str(given.get("space")) in KEYS_OF_SPACE.keys() - {space}
        ]
        if given.get("order", "aligned") == "aligned" and not strays:
            stacked_only = (key for key in ("repeats", "paper_start") if key in given)
            strays = [
                ValidationIssue((key,), f"'{key}' needs `order: stacked`", needs=("order",)) for key in stacked_only
            ]
        if strays:
            raise InvalidSettings(strays)
        method = METHODS.get(str(given.get("method")), METHODS["task_arithmetic"])
        defaults: dict[str, Any] = {
            "normalize": "normalize" in method.parameters and method.parameters["normalize"].default
        }
        if given.get("paper_start") is True or not method.has_gradient:
            defaults["warm_start"] = False
        if given.get("space") == "parameters":
            defaults["fit"] = fits_by_default(given)
        if (defaults | given).get("warm_start") is False:
            defaults["genes"] = "model"
        return defaults | given

    @field_validator("freeze", "filters", mode="before", json_schema_input_type=list[str] | str)
    @classmethod
    def _one_pattern(cls, patterns: Any) -> Any:
        return [patterns] if isinstance(patterns, str) else patterns

    @field_validator("optimizer")
    @classmethod
    def _known_optimizer(cls, name: str) -> str:
        if name not in OPTIMIZERS:
            raise InvalidSettings([unknown_name((), "optimizer", name, OPTIMIZERS)])
        return name

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        method = METHODS[self.method]
        wrong = {
            "bounds": self.bounds and self.bounds[0] >= self.bounds[1] and "'bounds' must be [lowest, highest]",
            "models": self.models and len(set(self.models)) < len(self.models) and "it names one model twice",
            "normalize": self.normalize and "normalize" not in method.parameters and f"{self.method} has no such step",
            "warm_start": self.warm_start and not method.has_gradient and f"{self.method} has no gradient to follow",
            "fit": self.fit
            and "weight" not in method.parameters
            and f"{self.method} has no weights to start a fit from",
            "smooth": self.smooth and isinstance(self.genes, str) and "it needs `genes: N`, a number of layers",
        }
        faults = [
            ValidationIssue((key,), message, needs=("method", "genes"))
            for key, message in wrong.items()
            if isinstance(message, str)
        ]
        for name, value in self.parameters.items():
            try:
                if name == "normalize":
                    raise ValueError("set 'normalize' in the stage itself")
                self.parameters.update(validate_parameters(self.method, {name: value}))
            except ValueError as error:
                faults.append(ValidationIssue(("parameters", name), str(error)))
        if faults:
            raise InvalidSettings(faults)
        return self

    def saved_start(self) -> SavedStage | None:
        """Returns what the stage starts from: the stage of the same name in its `start`, or else the last."""
        if self.start is None:
            return None
        by_name = {stage.name: stage for stage in SavedMerge.read(self.start).stages}
        saved = by_name.get(self.name, list(by_name.values())[-1])
        while isinstance(saved, Unchanged) and saved.model in by_name and saved.model not in self.inputs:
            saved = by_name[saved.model]
        return saved

    @property
    def inputs(self) -> list[str]:
        """Returns the sources and earlier stages that it merges. `Recipe.resolved_stages` fills in the default."""
        return self.models or []

    def shrinks(self, depths: Sequence[int]) -> bool:
        """Returns whether `max_layers` is a depth budget: below the depth of every input."""
        return self.max_layers is not None and self.max_layers < min(depths)

    def repairs(self, depths: Sequence[int]) -> bool:
        """Returns whether a data-flow stage over inputs of these depths is to repair its path."""
        return self.shrinks(depths) and bool(self.warm_start) if self.fit is None else self.fit

    @property
    def has_budget(self) -> bool:
        """Returns whether `candidates` or `minutes` limits the stage."""
        return self.candidates is not None or self.minutes is not None
