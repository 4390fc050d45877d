"""A mergekit config, as people publish them."""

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

MARK = "merge_method"  # the key that tells such a file from others
_MOST_MODELS, _MOST_SLICES = 256, 1024
_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32", "float": "float32"}


def _locate(given: Any, info: ValidationInfo) -> Location:
    if isinstance(given, dict) and "path" in given:
        given = "@".join(str(given[key]) for key in ("path", "revision") if given.get(key))
    if isinstance(given, dict) and given.get("override_architecture"):
        raise ValueError("'override_architecture' is not supported")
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
    """Stray keys have no effect in mergekit, and so none here."""

    model_config = ConfigDict(extra="ignore")

    @model_validator(mode="before")
    @classmethod
    def _mention_stray_keys(cls, given: Any) -> Any:
        for key in [key for key in given if key not in cls.model_fields][:5] if isinstance(given, dict) else []:
            log.warning("Ignoring the key '%s', as mergekit does.%s", key, suggestion(str(key), cls.model_fields))
        return given


class ModelInput(MergekitSettings):
    model: ModelReference
    parameters: Parameters


class SliceInput(ModelInput):
    layer_range: tuple[NonNegativeInt, NonNegativeInt]

    @property
    def length(self) -> int:
        return self.layer_range[1] - self.layer_range[0]


class Slice(MergekitSettings):
    sources: list[SliceInput] = Field(min_length=1, max_length=_MOST_MODELS)
    base_model: ModelReference | None = None
    parameters: Parameters


class Module(MergekitSettings):
    models: list[ModelInput] | None = Field(None, max_length=_MOST_MODELS)
    slices: list[Slice] | None = Field(None, max_length=_MOST_SLICES)
    parameters: Parameters


class TokenSource(MergekitSettings):
    kind: Literal["model_token", "zero"]
    model: ModelReference | None = None
    token: str | None = None
    token_id: NonNegativeInt | None = None


class Token(MergekitSettings):
    source: TokenSource
    force: bool = False

    @model_validator(mode="before")
    @classmethod
    def _model_alone(cls, given: Any) -> Any:
        source = given.get("source") if isinstance(given, dict) else None
        is_alone = source is not None and not (isinstance(source, dict) and "kind" in source)
        return given | {"source": {"kind": "model_token", "model": source}} if is_alone else given


class TokenizerConfig(MergekitSettings):
    source: Vocabulary = "union"
    tokens: dict[str, Token] | None = None
    pad_to_multiple_of: int | None = None


class MergekitConfig(Module):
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
        for key in (self.modules or {}).keys() - {"default", "text_decoder"}:
            raise ValueError(f"modules: '{key}' is not supported; only the language model is merged")
        if sum(map(bool, (self.models, self.slices, self.modules))) != 1 or len(self.modules or {}) > 1:
            raise ValueError("give exactly one of 'models', 'slices' and one of 'modules'")
        if bool(self.module.models) == bool(self.module.slices):
            raise ValueError("a module needs either 'models' or 'slices'")
        if self.tokenizer and self.tokenizer_source:
            raise ValueError("give only one of 'tokenizer' and 'tokenizer_source'")
        return self

    @property
    def module(self) -> Module:
        return next(iter(self.modules.values())) if self.modules else self

    @property
    def vocabulary(self) -> TokenizerConfig | None:
        return (
            TokenizerConfig.model_construct(source=self.tokenizer_source) if self.tokenizer_source else self.tokenizer
        )

    def locations(self) -> Iterator[Location]:
        """The base first."""
        slices, vocabulary = self.module.slices or [], self.vocabulary
        inputs = [*(self.module.models or []), *(source for each in slices for source in each.sources)]
        named: list[Any] = [self.base_model, *(each.model for each in inputs), *(each.base_model for each in slices)]
        named += (
            [vocabulary.source, *(t.source.model for t in (vocabulary.tokens or {}).values())] if vocabulary else []
        )
        return (each for each in named if isinstance(each, Location))
