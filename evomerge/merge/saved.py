"""Defines the schema of `merge.yaml`, which records a merge so that it can be rebuilt."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Protocol, Self

from pydantic import AfterValidator, Field, NonNegativeInt, PrivateAttr, TypeAdapter, ValidationError, model_validator
from safetensors import SafetensorError

from evomerge.checkpoint.location import Location
from evomerge.checkpoint.output import Output
from evomerge.config.settings import InvalidSettings, Settings
from evomerge.config.validation import Validation
from evomerge.config.yaml_file import MERGE_SIZE_FACTOR, YamlFile, read_yaml, to_yaml
from evomerge.errors import InputError, ValidationIssue, error_context, suggestion, unknown_name
from evomerge.merge.factors import Correction, Factors
from evomerge.merge.method import Parameter, Value
from evomerge.merge.methods import METHODS

FORMAT = 2  # a merge that needs nothing of format 2 is written as format 1
FACTORS_FOLDER = "fit"  # not beside the weights, where servers would load any safetensors file
Coefficient = Value | dict[str, Value]  # one value for all tensors, or one for each tensor name


def _known_method(name: str) -> str:
    if name not in METHODS:
        raise InvalidSettings([unknown_name((), "method", name, METHODS)])
    return name


MethodName = Annotated[str, AfterValidator(_known_method)]


def check_inputs(method: str, count: int) -> None:
    """Raises ValueError if the merge method does not take this number of models."""
    fewest, most = METHODS[method].inputs
    if not fewest <= count <= (most or count):
        raise ValueError(f"{method} takes {'exactly' if most else 'at least'} {fewest} models, not {count}")


def validate_parameters(method: str, given: Mapping[str, Any], per_input: bool | None = None) -> dict[str, Any]:
    """Returns the given parameters of a method, each parsed to its type, or raises ValueError.

    With `per_input` set, only the per-input (True) or only the shared (False) parameters are accepted.
    """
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


class Fit(Settings):
    """Describes the low-rank corrections that were fitted to a stage's matrices. `SavedMerge` stores their factors."""

    teachers: dict[str, str]  # by task
    settings: dict[str, float] = Field(default_factory=dict)  # for the reader; the factors alone decide the weights
    _factors: Factors | None = PrivateAttr(None)
    _coefficients: tuple[float, ...] = PrivateAttr(())
    _keys: dict[str, str] | None = PrivateAttr(None)

    def with_factors(
        self, factors: Factors, coefficients: tuple[float, ...] = (), keys: dict[str, str] | None = None
    ) -> "Fit":
        """Returns a copy that has these factors, whose stacks are added up with these coefficients.

        With `keys`, only the tensors that it names are corrected, each by the factors of the key that it gives.
        """
        fit = self.model_copy()
        fit._factors, fit._coefficients, fit._keys = factors, coefficients, keys
        return fit

    @property
    def factors(self) -> Factors:
        """Returns the factors as they are saved, without stacks."""
        assert self._factors is not None
        if self._keys is not None:
            pairs = ((tensor, key, side) for tensor, key in self._keys.items() for side in ("left", "right"))
            return Factors({f"{tensor}.{side}": self._factors.tensors[f"{key}.{side}"] for tensor, key, side in pairs})
        return self._factors.mixed(self._coefficients) if self._coefficients else self._factors

    def correction(self, tensor: str, shape: tuple[int, ...]) -> Correction | None:
        """Returns what is added to the tensor of this name, if anything."""
        assert self._factors is not None
        key = tensor if self._keys is None else self._keys.get(tensor, "")
        if (left := self._factors.tensors.get(f"{key}.left")) is None:
            return None
        right = self._factors.tensors.get(f"{key}.right")
        if right is None or (left.shape[-2], right.shape[-1]) != shape or left.shape[-1] != right.shape[-2]:
            raise InputError(f"the fitted factors of {tensor} do not have its shape")
        return Correction(self._factors, key, self._coefficients)


class Blend(Settings):
    """Describes a merge in parameter space. `models` holds per-input parameters, and `parameters` the shared ones."""

    name: str
    space: Literal["parameters"] = "parameters"
    method: MethodName
    base: str | None = None
    seed: int = 0
    freeze: tuple[str, ...] = ()
    # For each input and the base, the range of its layers to blend; the result has only those layers.
    layers: dict[str, tuple[NonNegativeInt, NonNegativeInt]] | None = None
    parameters: dict[str, Coefficient] = Field(default_factory=dict)
    fit: Fit | None = None
    models: dict[str, dict[str, Coefficient]]

    @model_validator(mode="after")
    def _complete(self) -> Self:
        check_inputs(self.method, len(self.models))
        if METHODS[self.method].base == "required" and self.base is None:
            raise ValueError(f"{self.method} needs a 'base'")
        self.parameters.update(validate_parameters(self.method, self.parameters, per_input=False))
        for own in self.models.values():
            own.update(validate_parameters(self.method, own, per_input=True))
        if self.layers is not None:
            lengths = {stop - start for start, stop in self.layers.values()}
            if self.layers.keys() != set(self.inputs) or len(lengths) > 1 or min(lengths) < 1:
                raise ValueError("each model, and the base, needs a range of layers, and all of the same length")
        return self

    @property
    def inputs(self) -> list[str]:
        """Returns the names of the models that are merged, then that of the base if there is one."""
        return [*self.models, *([self.base] if self.base else [])]


class Hop(NamedTuple):
    """Describes one step of a path: the hidden state is multiplied by `scale`, then enters this layer of this model."""

    model: str
    layer: NonNegativeInt
    scale: Annotated[float, Field(gt=0)] = 1.0


class LayerPath(Settings):
    """Describes a merge in data-flow space, which stacks layers of several models (a frankenmerge).

    `ends` names the model that gives the embeddings and, unless `exit` names another, the final norm and the head.
    `blend_next` gives, for some steps of the path, the weight of the following layer of that step's model.
    """

    name: str
    space: Literal["data_flow"] = "data_flow"
    ends: str
    exit: str | None = None
    fit: Fit | None = None
    blend_next: dict[NonNegativeInt, Annotated[float, Field(ge=0, le=1)]] | None = None
    path: tuple[Hop, ...] = Field(min_length=1)

    @model_validator(mode="after")
    def _first_hop_is_plain(self) -> Self:
        if self.path[0].scale != 1:
            raise ValueError("the first hop of a path must have scale 1")
        if max(self.blend_next or [0]) >= len(self.path):
            raise ValueError("'blend_next' names a step beyond the end of the path")
        return self

    @property
    def inputs(self) -> list[str]:
        """Returns the names of the models that give the embeddings, the head and each layer, with repeats."""
        return [self.ends, self.exit or self.ends, *(hop.model for hop in self.path)]


class Unchanged(Settings):
    """Records a stage that found nothing better than one of its inputs, and passes that input on."""

    name: str
    space: Literal["unchanged"] = "unchanged"
    model: str

    @property
    def inputs(self) -> list[str]:
        """Returns the name of the model that is passed on, as a list."""
        return [self.model]


SavedStage = Blend | LayerPath | Unchanged


class StageNode(Protocol):
    """Describes a stage of a recipe or of a saved merge as a node in the graph of stages."""

    @property
    def name(self) -> str:
        """Returns the name by which later stages refer to this one."""

    @property
    def space(self) -> str:
        """Returns the kind of stage, such as "parameters" or "data_flow"."""

    @property
    def inputs(self) -> list[str]:
        """Returns the names of the sources and stages that this stage uses."""


def graph_faults(sources: Iterable[str], stages: Sequence[StageNode]) -> Iterator[ValidationIssue]:
    """Yields a fault for each name that is used twice, or used before it is defined."""
    known, later = set(sources), {stage.name for stage in stages}
    for index, stage in enumerate(stages):
        if stage.name in known:
            yield ValidationIssue(
                ("stages", index), f"the name '{stage.name}' is used twice among the models and stages"
            )
        for number, name in enumerate(stage.inputs):
            place = "stages", index, "models", number
            if name in later - known:
                yield ValidationIssue(place, f"stage '{stage.name}' uses stage '{name}', which does not come before it")
            elif name not in known:
                fault = unknown_name(place, "model", name, known)
                yield fault._replace(message=f"stage '{stage.name}' uses the {fault.message}")
        known.add(stage.name)


def stages_with_a_path(stages: Iterable[StageNode]) -> set[str]:
    """Returns the names of the data-flow stages, and of all that are made from one."""
    names: set[str] = set()
    for stage in stages:
        if stage.space == "data_flow" or names.intersection(stage.inputs):
            names.add(stage.name)
    return names


class SavedMerge(Settings):
    """Holds a whole `merge.yaml`: the pinned sources, the stages and the output settings."""

    format: int
    sources: dict[str, Location] = Field(min_length=1)
    factors: Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")] | None = None  # the fingerprint that names the fits' file
    base: str | None = None  # the source that the others were tuned from
    stages: tuple[Annotated[SavedStage, Field(discriminator="space")], ...] = Field(min_length=1)
    output: Output

    @model_validator(mode="before")
    @classmethod
    def _readable_format(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("format") not in range(1, FORMAT + 1):
            if "format" not in given:
                raise ValueError("it has no 'format', so it is neither a merge.yaml nor a mergekit config")
            raise ValueError(
                f"it has format {given['format']}, and this evomerge reads up to format {FORMAT}; upgrade it"
            )
        return given

    @model_validator(mode="after")
    def _names_resolve(self) -> Self:
        if unknown := {*self.output.sources_named().values(), self.base} - self.sources.keys() - {None}:
            raise ValueError(f"'{unknown.pop()}' is not a source")
        if self.fits and self.factors is None:
            raise ValueError("a stage has a 'fit', but 'factors' is missing")
        if fault := next(graph_faults(self.sources, self.stages), None):
            raise InvalidSettings([ValidationIssue((), fault.message)])
        return self

    @classmethod
    def read(cls, path: Path) -> Self:
        """Reads and validates a `merge.yaml`, and the factors that it names."""
        return cls.from_yaml(read_yaml(path, room=MERGE_SIZE_FACTOR))

    @classmethod
    def from_yaml(cls, file: YamlFile) -> Self:
        """Validates the content of a `merge.yaml`, and reads the factors that it names."""
        merge = Validation(cls, file).validated()
        if merge.factors is None:
            return merge
        path = file.folder / _factors_file(merge.factors)
        with error_context(f"{file.name} needs its fitted factors, {path}", OSError, SafetensorError):
            if (stored := Factors.from_bytes(path.read_bytes())).fingerprint != merge.factors:
                raise InputError("they are not the ones that it was saved with")

        def loaded(stage: SavedStage) -> SavedStage:
            if isinstance(stage, Unchanged) or stage.fit is None:
                return stage
            names = {name.rpartition("/"): tensor for name, tensor in stored.tensors.items()}
            own = Factors({name: tensor for (owner, _, name), tensor in names.items() if owner == stage.name})
            return stage.model_copy(update={"fit": stage.fit.with_factors(own)})

        return merge.model_copy(update={"stages": tuple(map(loaded, merge.stages))})

    @property
    def fits(self) -> dict[str, Fit]:
        """Returns the fit of each stage that has one."""
        return {stage.name: stage.fit for stage in self.stages if not isinstance(stage, Unchanged) and stage.fit}

    def every_location(self) -> dict[str, Location]:
        """Returns the sources' locations by name, and as NAME.base each adapter's base that is not a source."""
        named = dict(self.sources)
        for name, location in self.sources.items():
            if location.base and location.base not in named.values():
                named[f"{name}.base"] = location.base
        return named

    def with_locations(self, change: Callable[[Location], Location]) -> "SavedMerge":
        """Returns a copy with `change` applied to the location of every source and of every adapter's base."""

        def changed(location: Location) -> Location:
            return change(location).model_copy(update={"base": location.base and changed(location.base)})

        return self.model_copy(update={"sources": {name: changed(each) for name, each in self.sources.items()}})

    def files(self, name: str = "merge.yaml") -> dict[str, bytes]:
        """Returns the files that hold this merge, by relative path: any factors first, and then the YAML file."""
        files, fingerprint = {}, None
        if self.fits:
            tensors = {
                f"{stage}/{key}": t for stage, fit in self.fits.items() for key, t in fit.factors.tensors.items()
            }
            fingerprint = (factors := Factors(tensors)).fingerprint
            files[(Path(name).parent / _factors_file(fingerprint)).as_posix()] = factors.to_bytes()
        has_blended_layers = any(isinstance(stage, LayerPath) and stage.blend_next for stage in self.stages)
        version = FORMAT if self.fits or self.output.merge_towers or has_blended_layers else 1
        document = self.model_copy(update={"format": version, "factors": fingerprint}).model_dump(
            mode="json", exclude_none=True
        )
        document["output"] = self.output.model_dump(mode="json", exclude_defaults=True)
        return files | {name: to_yaml(document).encode(errors="backslashreplace")}


def _factors_file(fingerprint: str) -> Path:
    """Returns the file's path. Each content has its own, so that a crash never pairs a merge with other factors."""
    return Path(FACTORS_FOLDER, f"{fingerprint[:12]}.safetensors")
