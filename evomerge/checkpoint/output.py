"""What the result takes from where, besides its weights."""

from typing import Literal

from pydantic import Field, JsonValue, NonNegativeInt, PositiveInt

from evomerge.config.settings import Settings

UNION = "union"


class TokenRow(Settings):
    """The row of a token, for the models that lack it."""

    source: str | None = None  # with none, it is zero
    token: str | None = None  # that source's token to take it from, if not the same
    token_id: NonNegativeInt | None = None
    force: bool = False  # also for the models that have it


class Output(Settings):
    like: str | None = None
    dtype: Literal["float32", "float16", "bfloat16"] | None = None
    tokenizer: str | None = None  # a source, or UNION
    tokens: dict[str, TokenRow] = Field(default_factory=dict)
    pad_to_multiple_of: PositiveInt | None = None
    chat_template: str | None = None  # a source, or the template itself
    config: dict[str, JsonValue] = Field(default_factory=dict)
    generation_config: dict[str, JsonValue] = Field(default_factory=dict)

    @property
    def chat_source(self) -> str | None:
        return self.chat_template if self.chat_template and "{" not in self.chat_template else None

    def sources_named(self) -> dict[tuple[str, ...], str]:
        """By the keys that lead to them."""
        named: dict[tuple[str, ...], str | None] = {
            ("like",): self.like,
            ("tokenizer",): None if self.tokenizer == UNION else self.tokenizer,
            ("chat_template",): self.chat_source,
        }
        named |= {("tokens", token, "source"): row.source for token, row in self.tokens.items()}
        return {place: name for place, name in named.items() if name is not None}
