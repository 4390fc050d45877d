"""Defines the schema of a mergekit config, in the forms in which people publish them."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, NonNegativeInt, ValidationInfo, model_validator

from evomerge.checkpoint.location import Location
from evomerge.config.settings import Settings, folder_of
from evomerge.errors import suggestion
from evomerge.merge.saved import MethodName

log = logging.getLogger(__name__)

MERGEKIT_KEY = "merge_method"  # the top-level key that identifies a mergekit config
_MAX_MODELS, _MAX_SLICES = 256, 1024
_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32", "float": "float32"}


def _locate(given: Any, info: ValidationInfo) -> Location:
    if isinstance(given, dict) and given.get("override_architecture"):
        raise ValueError("'override_architecture' is not supported")
    if isinstance(given, dict) and "path" in given:
        given = "@".join(str(given[key]) for key in ("path", "revision") if given.get(key))
    if isinstance(given, str) and "+" in given and not Path(given).exists():
        given = dict(zip(("model", "lora"), given.split("+", 1), strict=True))
    if isinstance(given, dict) and "model" in given:
        model = _locate(given["model"], info)
        return _locate(given["lora"], info).model_copy(update={"base": model}) if given.get("lora") else model
    if not isinstance(given, str) or not given.strip():
        raise ValueError("give a hub id or a folder")
    given = given.strip().removeprefix("model:")  # as a tokenizer's source is often written
    # mergekit's paths start from the working directory.
    return Location.parse(given, Path() if Path(given).exists() else folder_of(info))


def _dtype(given: Any) -> Any:
    return _DTYPES.get(name := given.lower().removeprefix("torch."), name) if isinstance(given, str) else given


ModelReference = Annotated[Location, BeforeValidator(_locate)]
Dtype = Annotated[Literal["float32", "float16", "bfloat16"] | None, BeforeValidator(_dtype)]
Parameters = Annotated[dict[str, Any], BeforeValidator(lambda given: given or {}), Field(default_factory=dict)]
Vocabulary = Annotated[Literal["union", "base"] | ModelReference, Field(union_mode="left_to_right")]


class MergekitSettings(Settings):
    """Serves as the base of mergekit's settings. It ignores unknown keys, as mergekit does, but warns of them."""

    model_config = ConfigDict(extra="ignore")

    @model_validator(mode="before")
    @classmethod
    def _mention_stray_keys(cls, given: Any) -> Any:
        for key in [key for key in given if key not in cls.model_fields][:5] if isinstance(given, dict) else []:
            log.warning("Ignoring the key '%s', as mergekit does.%s", key, suggestion(str(key), cls.model_fields))
        return given


class ModelInput(MergekitSettings):
    """Holds an entry of `models`: a model and its own parameters."""

    model: ModelReference
    parameters: Parameters


class SliceInput(ModelInput):
    """Holds an entry of a slice's `sources`: a model, its parameters and a range of its layers."""

    layer_range: tuple[NonNegativeInt, NonNegativeInt]

    @property
    def length(self) -> int:
        """Returns the number of layers in the range."""
        return self.layer_range[1] - self.layer_range[0]


class Slice(MergekitSettings):
    """Holds an entry of `slices`: the layer ranges that are merged into one block of layers."""

    sources: list[SliceInput] = Field(min_length=1, max_length=_MAX_MODELS)
    base_model: ModelReference | None = None
    parameters: Parameters


class Module(MergekitSettings):
    """Holds the `models` or `slices` of one module, and the parameters that they share."""

    models: list[ModelInput] | None = Field(None, max_length=_MAX_MODELS)
    slices: list[Slice] | None = Field(None, max_length=_MAX_SLICES)
    parameters: Parameters


class TokenSource(MergekitSettings):
    """Says where a token's embedding comes from: a token of one of the models, or zeros."""

    kind: Literal["model_token", "zero"]
    model: ModelReference | None = None
    token: str | None = None
    token_id: NonNegativeInt | None = None


class Token(MergekitSettings):
    """Holds an entry of `tokenizer.tokens`, which sets the source of one token's embedding."""

    source: TokenSource
    force: bool = False

    @model_validator(mode="before")
    @classmethod
    def _model_alone(cls, given: Any) -> Any:
        source = given.get("source") if isinstance(given, dict) else None
        is_alone = source is not None and not (isinstance(source, dict) and "kind" in source)
        return given | {"source": {"kind": "model_token", "model": source}} if is_alone else given


class TokenizerConfig(MergekitSettings):
    """Holds the `tokenizer` section, which chooses the merged model's vocabulary."""

    source: Vocabulary = "union"
    tokens: dict[str, Token] | None = None
    pad_to_multiple_of: int | None = None


class MergekitConfig(Module):
    """Holds a whole mergekit config."""

    name: str | None = None  # by which the file's other documents use this merge
    merge_method: MethodName
    modules: dict[str, Module] | None = None
    base_model: ModelReference | None = None
    dtype: Dtype = None
    out_dtype: Dtype = None
    tokenizer_source: Vocabulary | None = None
    tokenizer: TokenizerConfig | None = None
    chat_template: str | None = None

    @model_validator(mode="after")
    def _one_of_each(self) -> Self:
        if unsupported := (self.modules or {}).keys() - {"default", "text_decoder"}:
            key = next(iter(unsupported))
            raise ValueError(f"modules: '{key}' is not supported; list whole models to merge their towers too")
        if sum(map(bool, (self.models, self.slices, self.modules))) != 1 or len(self.modules or {}) > 1:
            raise ValueError("give exactly one of 'models', 'slices' and one of 'modules'")
        if bool(self.module.models) == bool(self.module.slices):
            raise ValueError("a module needs either 'models' or 'slices'")
        if self.tokenizer and self.tokenizer_source:
            raise ValueError("give only one of 'tokenizer' and 'tokenizer_source'")
        return self

    @property
    def module(self) -> Module:
        """Returns the language model's module: the one entry of `modules`, or else the config itself."""
        return next(iter(self.modules.values())) if self.modules else self

    @property
    def vocabulary(self) -> TokenizerConfig | None:
        """Returns the tokenizer settings, from either `tokenizer` or `tokenizer_source`."""
        return (
            TokenizerConfig.model_construct(source=self.tokenizer_source) if self.tokenizer_source else self.tokenizer
        )

    def locations(self) -> Iterator[Location]:
        """Returns every model that the config names, with the base first. A model may occur more than once."""
        slices, vocabulary = self.module.slices or [], self.vocabulary
        inputs = [*(self.module.models or []), *(source for each in slices for source in each.sources)]
        named: list[Any] = [self.base_model, *(each.model for each in inputs), *(each.base_model for each in slices)]
        named += (
            [vocabulary.source, *(t.source.model for t in (vocabulary.tokens or {}).values())] if vocabulary else []
        )
        return (each for each in named if isinstance(each, Location))
