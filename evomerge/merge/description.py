"""A merge as `merge.yaml` holds it."""

from typing import Annotated, Any, Literal, NamedTuple, Self

import yaml
from pydantic import AfterValidator, Field, model_validator

from evomerge.checkpoint.location import Location
from evomerge.errors import suggestion
from evomerge.merge.methods import METHODS
from evomerge.settings import Settings

FORMAT = 1


def _known_method(name: str) -> str:
    if name not in METHODS:
        raise ValueError(f"unknown method '{name}'.{suggestion(name, METHODS)}")
    return name


MethodName = Annotated[str, AfterValidator(_known_method)]
DtypeName = Literal["float32", "float16", "bfloat16"]
Density = Annotated[float, Field(gt=0, le=1)]


class Blend(Settings):
    """A merge in parameter space. Each coefficient is one number, or one for each tensor."""

    name: str
    space: Literal["parameters"] = "parameters"
    method: MethodName
    base: str | None = None
    normalize: bool = False
    seed: int = 0
    freeze: tuple[str, ...] = ()
    weights: dict[str, float | dict[str, float]] = Field(min_length=1)
    densities: dict[str, Density | dict[str, Density]] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if METHODS[self.method].needs_base and self.base is None:
            raise ValueError(f"{self.method} needs a 'base'")
        if strays := self.densities.keys() - self.weights.keys():
            raise ValueError(f"'{min(strays)}' has a density but no weight")
        return self

    @property
    def inputs(self) -> list[str]:
        return [*self.weights, *([self.base] if self.base else [])]


class Hop(NamedTuple):
    """The hidden state is multiplied by `scale`, then enters this layer of this model."""

    model: str
    layer: Annotated[int, Field(ge=0)]
    scale: Annotated[float, Field(gt=0)] = 1.0


class Route(Settings):
    """A merge in data-flow space. `ends` gives the embeddings, the final norm and the head."""

    name: str
    space: Literal["data_flow"] = "data_flow"
    ends: str
    path: tuple[Hop, ...] = Field(min_length=1)

    @model_validator(mode="after")
    def _first_hop_is_plain(self) -> Self:
        if self.path[0].scale != 1:
            raise ValueError("the first hop of a path must have scale 1")
        return self

    @property
    def inputs(self) -> list[str]:
        return [self.ends, *(hop.model for hop in self.path)]


class Unchanged(Settings):
    """A stage that found nothing better than one of its inputs."""

    name: str
    space: Literal["unchanged"] = "unchanged"
    model: str

    @property
    def inputs(self) -> list[str]:
        return [self.model]


Step = Blend | Route | Unchanged


class Output(Settings):
    like: str
    dtype: DtypeName


class Merge(Settings):
    format: int
    sources: dict[str, Location] = Field(min_length=1)
    stages: tuple[Annotated[Step, Field(discriminator="space")], ...] = Field(min_length=1)
    output: Output

    @model_validator(mode="before")
    @classmethod
    def _readable_format(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("format") != FORMAT:
            if "format" not in given:
                raise ValueError("it has no 'format', so it is not a merge.yaml from `evomerge search`")
            raise ValueError(f"it has format {given['format']}, and this evomerge reads format {FORMAT}; upgrade it")
        return given

    @model_validator(mode="after")
    def _names_resolve(self) -> Self:
        known = set(self.sources)
        if self.output.like not in known:
            raise ValueError(f"output.like: '{self.output.like}' is not a source")
        for step in self.stages:
            if unknown := set(step.inputs) - known:
                raise ValueError(f"stage '{step.name}' uses '{min(unknown)}', which is no source or earlier stage")
            if step.name in known:
                raise ValueError(f"the name '{step.name}' is used twice")
            known.add(step.name)
        return self

    def to_yaml(self) -> str:
        document = self.model_dump(mode="json", exclude_none=True)
        return yaml.dump(document, Dumper=_Dumper, sort_keys=False, allow_unicode=True, default_flow_style=False)


class _Dumper(yaml.SafeDumper):
    """Writes a hop on one line."""

    def represent_sequence(self, tag: str, sequence: Any, flow_style: bool | None = None) -> yaml.SequenceNode:
        return super().represent_sequence(tag, sequence, not any(isinstance(item, list | dict) for item in sequence))
