"""A merge as `merge.yaml` holds it."""

from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import AfterValidator, Field, NonNegativeInt, TypeAdapter, ValidationError, model_validator

from evomerge.checkpoint.location import Location
from evomerge.checkpoint.output import Output
from evomerge.errors import suggestion
from evomerge.merge.method import Parameter, Value
from evomerge.merge.methods import METHODS
from evomerge.settings.base import Settings
from evomerge.settings.reading import Reading
from evomerge.settings.yaml_file import ROOM_FOR_A_MERGE, read_yaml, to_yaml

FORMAT = 1
Coefficient = Value | dict[str, Value]  # one for all tensors, or one for each


def _known_method(name: str) -> str:
    if name not in METHODS:
        raise ValueError(f"unknown method '{name}'.{suggestion(name, METHODS)}")
    return name


MethodName = Annotated[str, AfterValidator(_known_method)]


def check_inputs(method: str, count: int) -> None:
    fewest, most = METHODS[method].inputs
    if not fewest <= count <= (most or count):
        raise ValueError(f"{method} takes {'exactly' if most else 'at least'} {fewest} models, not {count}")


def checked(method: str, given: Mapping[str, Any], per_input: bool | None = None) -> dict[str, Any]:
    """The values of a method's parameters, each as its proper type."""
    known = {name: each for name, each in METHODS[method].parameters.items() if per_input in (None, each.per_input)}
    values = {}
    for name, value in given.items():
        if name not in known:
            raise ValueError(f"{method} takes no '{name}' here.{suggestion(name, known)}")
        try:
            parse = _parser(known[name]).validate_python
            values[name] = {k: parse(v) for k, v in value.items()} if isinstance(value, dict) else parse(value)
        except ValidationError as error:
            raise ValueError(f"{name}: {error.errors()[0]['msg']}, not {error.errors()[0]['input']!r}") from error
    return values


def _parser(parameter: Parameter) -> TypeAdapter[Any]:
    return _adapter(isinstance(parameter.default, bool), parameter.limits, parameter.choices)


@cache
def _adapter(is_switch: bool, limits: tuple[float, float] | None, choices: tuple[str, ...]) -> TypeAdapter[Any]:
    lowest, highest = limits or (None, None)
    number = Annotated[float, Field(ge=lowest, le=highest, allow_inf_nan=False)]
    return TypeAdapter(Literal[choices] if choices else bool if is_switch else number)  # type: ignore[arg-type]


class Blend(Settings):
    """A merge in parameter space. `models` holds each input's own parameters, and `parameters` those of all."""

    name: str
    space: Literal["parameters"] = "parameters"
    method: MethodName
    base: str | None = None
    seed: int = 0
    freeze: tuple[str, ...] = ()
    # For each input and the base, the range of its layers to blend; the result then has only so many.
    layers: dict[str, tuple[NonNegativeInt, NonNegativeInt]] | None = None
    parameters: dict[str, Coefficient] = Field(default_factory=dict)
    models: dict[str, dict[str, Coefficient]]

    @model_validator(mode="after")
    def _complete(self) -> Self:
        check_inputs(self.method, len(self.models))
        if METHODS[self.method].base == "required" and self.base is None:
            raise ValueError(f"{self.method} needs a 'base'")
        self.parameters.update(checked(self.method, self.parameters, per_input=False))
        for own in self.models.values():
            own.update(checked(self.method, own, per_input=True))
        if self.layers is not None:
            lengths = {stop - start for start, stop in self.layers.values()}
            if self.layers.keys() != set(self.inputs) or len(lengths) > 1 or min(lengths) < 1:
                raise ValueError("each model, and the base, needs a range of layers, and all of the same length")
        return self

    @property
    def inputs(self) -> list[str]:
        return [*self.models, *([self.base] if self.base else [])]


class Hop(NamedTuple):
    """The hidden state is multiplied by `scale`, then enters this layer of this model."""

    model: str
    layer: NonNegativeInt
    scale: Annotated[float, Field(gt=0)] = 1.0


class Route(Settings):
    """A merge in data-flow space. `ends` gives the embeddings and, unless `exit` does, the final norm and the head."""

    name: str
    space: Literal["data_flow"] = "data_flow"
    ends: str
    exit: str | None = None
    path: tuple[Hop, ...] = Field(min_length=1)

    @model_validator(mode="after")
    def _first_hop_is_plain(self) -> Self:
        if self.path[0].scale != 1:
            raise ValueError("the first hop of a path must have scale 1")
        return self

    @property
    def inputs(self) -> list[str]:
        return [self.ends, self.exit or self.ends, *(hop.model for hop in self.path)]


class Unchanged(Settings):
    """A stage that found nothing better than one of its inputs."""

    name: str
    space: Literal["unchanged"] = "unchanged"
    model: str

    @property
    def inputs(self) -> list[str]:
        return [self.model]


Step = Blend | Route | Unchanged


class Merge(Settings):
    format: int
    sources: dict[str, Location] = Field(min_length=1)
    base: str | None = None  # the source that the others were tuned from
    stages: tuple[Annotated[Step, Field(discriminator="space")], ...] = Field(min_length=1)
    output: Output

    @model_validator(mode="before")
    @classmethod
    def _readable_format(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("format") != FORMAT:
            if "format" not in given:
                raise ValueError("it has no 'format', so it is neither a merge.yaml nor a mergekit config")
            raise ValueError(f"it has format {given['format']}, and this evomerge reads format {FORMAT}; upgrade it")
        return given

    @model_validator(mode="after")
    def _names_resolve(self) -> Self:
        known = set(self.sources)
        if unknown := {*self.output.sources_named().values(), self.base} - known - {None}:
            raise ValueError(f"'{unknown.pop()}' is not a source")
        for step in self.stages:
            if missing := set(step.inputs) - known:
                raise ValueError(f"stage '{step.name}' uses '{min(missing)}', which is no source or earlier stage")
            if step.name in known:
                raise ValueError(f"the name '{step.name}' is used twice")
            known.add(step.name)
        return self

    @classmethod
    def read(cls, path: Path) -> Self:
        return Reading(cls, read_yaml(path, room=ROOM_FOR_A_MERGE)).sound()

    def every_location(self) -> dict[str, Location]:
        """The sources, and as NAME.base an adapter's base that is not one of them."""
        named = dict(self.sources)
        for name, location in self.sources.items():
            if location.base and location.base not in named.values():
                named[f"{name}.base"] = location.base
        return named

    def with_locations(self, change: Callable[[Location], Location]) -> "Merge":
        def changed(location: Location) -> Location:
            return change(location).model_copy(update={"base": location.base and changed(location.base)})

        return self.model_copy(update={"sources": {name: changed(each) for name, each in self.sources.items()}})

    def to_yaml(self) -> str:
        document = self.model_dump(mode="json", exclude_none=True)
        document["output"] = self.output.model_dump(mode="json", exclude_defaults=True)
        return to_yaml(document)
