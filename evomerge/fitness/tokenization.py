"""Tokenises lm-eval's requests, splitting, prefixing and truncating them as its Hugging Face model (HFLM) does."""

import json
import re
from datetime import datetime
from functools import lru_cache
from typing import Any, Literal

from jinja2 import TemplateError
from lm_eval.models.utils import normalize_gen_kwargs, resolve_max_length
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from transformers import GenerationConfig

from evomerge.engine.prefix_tree import common_prefix_length
from evomerge.engine.requests import GenerateRequest, LoglikelihoodRequest, Tokens
from evomerge.errors import InputError, error_context, suggestion

_TOKEN_LIMITS = ("max_gen_toks", "max_new_tokens", "max_tokens", "max_completion_tokens")
_SPECIAL_TOKENS = 4  # the most that a tokenizer adds to a text
_DATE = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
_GENERATION_KEYS = {"until", *_TOKEN_LIMITS, *vars(GenerationConfig())}


Truncation = Literal["left", "middle"] | None


class ContextOverflow(InputError):
    """Signals that a prompt and its answer do not fit the model's context, and that no truncation applies."""


class Conversation(str):
    """Holds a prompt rendered by one chat template, with its messages, so that another template can render it too."""

    messages: list[dict[str, Any]]
    options: dict[str, Any]
    reply: dict[str, Any] | None  # the turn to score, in place of a continuation


class RequestTokenizer:
    """Turns lm-eval's requests into tokens for one tokenizer and context length."""

    def __init__(
        self,
        tokenizer: Any,
        config: Any,
        now: datetime,
        defaults: dict[str, Any] | None = None,
        takes_images: bool = False,
    ) -> None:
        """Takes `now` as the date for chat templates that print one, and `takes_images` for a vision-language model.

        `defaults` override settings of the merged model's generation config.
        """
        self._now = now
        self.tokenizer, self._defaults, self.takes_images = tokenizer, defaults or {}, takes_images
        self.max_length: int = resolve_max_length(config, tokenizer)
        self._prefix = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        self._prefix_text = tokenizer.decode(self._prefix)
        self._encode = lru_cache(maxsize=8)(self._encode_once)  # a document's choices share their context

    def chat(
        self,
        messages: list[dict[str, Any]],
        extras: dict[str, Any],
        add_generation_prompt: bool = True,
        tools: list[Any] | None = None,
        reply: dict[str, Any] | None = None,
    ) -> Conversation:
        """Applies the chat template to the messages. `extras` are further keyword arguments for the template."""
        ending = {"add_generation_prompt": add_generation_prompt, "continue_final_message": not add_generation_prompt}
        options: dict[str, Any] = {**ending, "tools": tools, **extras}
        prompt = Conversation(self._apply_template(messages, options))
        prompt.messages, prompt.options, prompt.reply = messages, options, reply
        return prompt

    def surely_fits(self, context: str, answer_tokens: int) -> bool:
        """Returns True only if the prompt and answer fit. It counts bytes, because no token is shorter than a byte."""
        return len(self._in_own_template(context).encode()) + answer_tokens + _SPECIAL_TOKENS <= self.max_length

    def likelihood(
        self, context: str, continuation: str, truncate: Truncation, as_lm_eval: bool = True
    ) -> LoglikelihoodRequest:
        """Returns the request that scores a continuation given its context.

        A token that spans the two texts is dropped, as lm-eval does, unless `as_lm_eval` is False; then it is scored.
        """
        if isinstance(context, Conversation) and context.reply:
            whole = self._apply_template(
                [*context.messages, context.reply], context.options | {"add_generation_prompt": False}
            )
            context = whole[: common_prefix_length(self._in_own_template(context), whole)]
            continuation = whole[len(context) :]
        context = self._in_own_template(context)
        if not context:
            tokens = tuple(self.tokenizer.encode(continuation, add_special_tokens=False))
            tokens = tokens if tokens[:1] == (self._prefix,) else (self._prefix, *tokens)
            return self._fitted(tokens[:1], tokens[1:], truncate)
        # Spaces that end the context belong to the continuation's first token.
        before, whole_tokens = self._encode(context.rstrip()), self._encode(context + continuation)
        before = before if as_lm_eval else before[: common_prefix_length(before, whole_tokens)]
        return self._fitted(before or (self._prefix,), whole_tokens[len(before) :], truncate)

    def rolling(self, text: str) -> list[LoglikelihoodRequest]:
        """Returns the requests that score a whole text in disjoint windows, as `loglikelihood_rolling` does."""
        windows = get_rolling_token_windows(list(self._encode(text)), self._prefix, self.max_length, context_len=1)
        pairs = map(make_disjoint_window, windows)
        return [self._fitted(tuple(context), tuple(scored), "left") for context, scored in pairs]

    def generate(
        self, context: str, settings: dict[str, Any], overrides: dict[str, Any], truncate: Truncation
    ) -> GenerateRequest:
        """Returns the generation request for a prompt, from the task's `settings` and the recipe's `overrides`."""
        if unknown := overrides.keys() - _GENERATION_KEYS:
            key = min(unknown)
            raise InputError(f"generation: unknown key '{key}'.{suggestion(key, _GENERATION_KEYS)}")
        # The recipe's token limit and sampling settings replace the task's, under whichever key the task sets them.
        displaced = {*(_TOKEN_LIMITS if overrides.keys() & _TOKEN_LIMITS else ())}
        displaced |= {"do_sample", "temperature"} if overrides.keys() & {"do_sample", "temperature"} else set()
        settings = {key: value for key, value in settings.items() if key not in displaced} | overrides
        settings = ({"temperature": 1.0} if overrides.get("do_sample") else {}) | settings
        options = self._defaults | normalize_gen_kwargs(settings)
        context = self._in_own_template(context)
        stops, max_tokens = tuple(stop for stop in options.pop("until") if stop), options.pop("max_gen_toks")
        if not options["do_sample"]:
            options.pop("temperature", None)
        if not 0 < max_tokens < self.max_length:
            raise ContextOverflow(
                f"answers of {max_tokens} tokens do not fit a model that takes {self.max_length} in all"
            )
        prompt = self._cut(self._encode(context), max_tokens, self.max_length, truncate) or (self._prefix,)
        if (total := options.pop("max_length", None)) is not None:
            max_tokens = max(1, min(total, self.max_length) - len(prompt))
        for key, value in options.items():
            if any(isinstance(item, list | dict) for item in (value if isinstance(value, list) else [value])):
                raise InputError(
                    f"generation: '{key}' is nested, and only plain values and lists of them are supported"
                )
        frozen = ((key, tuple(value) if isinstance(value, list) else value) for key, value in options.items())
        return GenerateRequest(prompt, max_tokens, stops, tuple(sorted(frozen)))

    def _in_own_template(self, context: str) -> str:
        return self._apply_template(context.messages, context.options) if isinstance(context, Conversation) else context

    def _apply_template(self, messages: list[dict[str, Any]], options: dict[str, Any]) -> str:
        template = self.tokenizer.get_chat_template(tools=options.get("tools"))
        template = _DATE.sub(lambda call: json.dumps(self._now.strftime(call[2]), ensure_ascii=False), template)
        with error_context("the chat template refuses it", TemplateError):
            return str(self.tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False, **options))

    def _encode_once(self, text: str) -> Tokens:
        return tuple(self.tokenizer.encode(text, add_special_tokens=not text.startswith(self._prefix_text)))

    def _fitted(self, context: Tokens, continuation: Tokens, truncate: Truncation) -> LoglikelihoodRequest:
        if len(continuation) > self.max_length:
            raise ContextOverflow(
                f"an answer of {len(continuation)} tokens is longer than the model's {self.max_length}"
            )
        # The last token is only predicted, never fed in, so it does not count towards the context length.
        context = self._cut(context, len(continuation), self.max_length + 1, truncate)
        return LoglikelihoodRequest(context + continuation, len(continuation))

    def _cut(self, prompt: Tokens, answer_tokens: int, total: int, truncate: Truncation) -> Tokens:
        if len(prompt) <= (room := total - answer_tokens):
            return prompt
        if truncate is None:
            raise ContextOverflow(
                f"a prompt of {len(prompt)} tokens and an answer of {answer_tokens} exceed {self.max_length}"
            )
        start = room // 2 if truncate == "middle" else 0
        return prompt[:start] + prompt[start - room :]
