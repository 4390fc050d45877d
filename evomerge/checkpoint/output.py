"""Defines the `output` section of a recipe: the result's dtype, config, tokenizer and chat template."""

from typing import Literal

from pydantic import Field, JsonValue, NonNegativeInt, PositiveInt

from evomerge.config.settings import Settings

UNION = "union"


class TokenRow(Settings):
    """Says where a token's embedding and head rows come from, for the models that lack the token."""

    source: str | None = None  # without a source, the row is zero
    token: str | None = None  # that source's token to take it from, if not the same
    token_id: NonNegativeInt | None = None
    force: bool = False  # also replaces the row in the models that have the token


class Output(Settings):
    """Says which dtype, config, tokenizer and chat template the merged model gets."""

    like: str | None = None  # the source whose config the result takes
    dtype: Literal["float32", "float16", "bfloat16"] | None = None
    tokenizer: str | None = None  # a source, or UNION
    merge_towers: bool = False  # otherwise a vision-language model keeps those of `like`
    tokens: dict[str, TokenRow] = Field(default_factory=dict)
    pad_to_multiple_of: PositiveInt | None = None
    chat_template: str | None = None  # a source, or the template itself
    config: dict[str, JsonValue] = Field(default_factory=dict)
    generation_config: dict[str, JsonValue] = Field(default_factory=dict)

    @property
    def chat_source(self) -> str | None:
        """Returns the source that `chat_template` names, or None if it is unset or is itself a template."""
        return self.chat_template if self.chat_template and "{" not in self.chat_template else None

    def sources_named(self) -> dict[tuple[str, ...], str]:
        """Returns each source name that these settings mention, keyed by the path of the setting."""
        named: dict[tuple[str, ...], str | None] = {
            ("like",): self.like,
            ("tokenizer",): None if self.tokenizer == UNION else self.tokenizer,
            ("chat_template",): self.chat_source,
        }
        named |= {("tokens", token, "source"): row.source for token, row in self.tokens.items()}
        return {place: name for place, name in named.items() if name is not None}
