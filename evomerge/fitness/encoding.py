"""lm-eval's requests as tokens, split, prefixed and truncated as its Hugging Face model does it."""

import json
import re
from collections.abc import Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any

from jinja2 import TemplateError
from lm_eval.models.utils import normalize_gen_kwargs, resolve_max_length
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from transformers import GenerationConfig

from evomerge.engine.packing import shared_length
from evomerge.engine.requests import Generate, Likelihood, Tokens
from evomerge.errors import InputError, blaming, suggestion

_TOKEN_LIMITS = ("max_gen_toks", "max_new_tokens", "max_tokens", "max_completion_tokens")
_DATE = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
_GENERATION_KEYS = {"until", *_TOKEN_LIMITS, *vars(GenerationConfig())}


class Conversation(str):
    """A prompt as one chat template wrote it. It keeps its messages, so that another template can write it too."""

    messages: list[dict[str, Any]]
    options: dict[str, Any]
    reply: dict[str, Any] | None  # the turn to score, in place of a continuation


class Encoder:
    def __init__(
        self, tokenizer: Any, config: Any, now: datetime, end_tokens: Sequence[int] = (), sees: bool = False
    ) -> None:
        """`now` is the date for chat templates that print one. `sees` says that the model takes images.

        `end_tokens` replace those of the result's generation config.
        """
        self._now = now
        self.tokenizer, self._end_tokens, self.sees = tokenizer, tuple(end_tokens), sees
        self._max_length: int = resolve_max_length(config, tokenizer)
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
        ending = {"add_generation_prompt": add_generation_prompt, "continue_final_message": not add_generation_prompt}
        options: dict[str, Any] = {**ending, "tools": tools, **extras}
        prompt = Conversation(self._apply_template(messages, options))
        prompt.messages, prompt.options, prompt.reply = messages, options, reply
        return prompt

    def likelihood(self, context: str, continuation: str) -> Likelihood:
        if isinstance(context, Conversation) and context.reply:
            whole = self._apply_template(
                [*context.messages, context.reply], context.options | {"add_generation_prompt": False}
            )
            context = whole[: shared_length(self._in_own_template(context), whole)]
            continuation = whole[len(context) :]
        context = self._in_own_template(context)
        if not context:
            tokens = tuple(self.tokenizer.encode(continuation, add_special_tokens=False))
            tokens = tokens if tokens[:1] == (self._prefix,) else (self._prefix, *tokens)
            return self._fitted(tokens[:1], tokens[1:])
        # Spaces that end the context belong to the continuation's first token.
        before = self._encode(context.rstrip())
        return self._fitted(before or (self._prefix,), self._encode(context + continuation)[len(before) :])

    def rolling(self, text: str) -> list[Likelihood]:
        windows = get_rolling_token_windows(list(self._encode(text)), self._prefix, self._max_length, context_len=1)
        return [self._fitted(*map(tuple, make_disjoint_window(window))) for window in windows]

    def generate(self, context: str, settings: dict[str, Any], overrides: dict[str, Any]) -> Generate:
        for key in overrides.keys() - _GENERATION_KEYS:
            raise InputError(f"generation: unknown key '{key}'.{suggestion(key, _GENERATION_KEYS)}")
        # The task's own limit, and its choice of greedy decoding, give way to what the recipe asks for.
        displaced = {*(_TOKEN_LIMITS if overrides.keys() & _TOKEN_LIMITS else ())}
        displaced |= {"do_sample", "temperature"} if overrides.keys() & {"do_sample", "temperature"} else set()
        settings = {key: value for key, value in settings.items() if key not in displaced} | overrides
        settings = ({"temperature": 1.0} if overrides.get("do_sample") else {}) | settings
        options = ({"eos_token_id": self._end_tokens} if self._end_tokens else {}) | normalize_gen_kwargs(settings)
        context = self._in_own_template(context)
        stops, max_tokens = tuple(stop for stop in options.pop("until") if stop), options.pop("max_gen_toks")
        if not options["do_sample"]:
            options.pop("temperature", None)
        if not 0 < max_tokens < self._max_length:
            raise InputError(f"answers of {max_tokens} tokens do not fit a model that takes {self._max_length} in all")
        prompt = self._encode(context)[max_tokens - self._max_length :] or (self._prefix,)
        if (total := options.pop("max_length", None)) is not None:
            max_tokens = max(1, min(total, self._max_length) - len(prompt))
        for key, value in options.items():
            if any(isinstance(item, list | dict) for item in (value if isinstance(value, list) else [value])):
                raise InputError(
                    f"generation: '{key}' is nested, and only plain values and lists of them are supported"
                )
        frozen = ((key, tuple(value) if isinstance(value, list) else value) for key, value in options.items())
        return Generate(prompt, max_tokens, stops, tuple(sorted(frozen)))

    def _in_own_template(self, context: str) -> str:
        return self._apply_template(context.messages, context.options) if isinstance(context, Conversation) else context

    def _apply_template(self, messages: list[dict[str, Any]], options: dict[str, Any]) -> str:
        template = self.tokenizer.get_chat_template(tools=options.get("tools"))
        template = _DATE.sub(lambda call: json.dumps(self._now.strftime(call[2]), ensure_ascii=False), template)
        with blaming("the chat template refuses it", TemplateError):
            return str(self.tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False, **options))

    def _encode_once(self, text: str) -> Tokens:
        return tuple(self.tokenizer.encode(text, add_special_tokens=not text.startswith(self._prefix_text)))

    def _fitted(self, context: Tokens, continuation: Tokens) -> Likelihood:
        if len(continuation) > self._max_length:
            raise InputError(f"an answer of {len(continuation)} tokens is longer than the model's {self._max_length}")
        return Likelihood((context + continuation)[-(self._max_length + 1) :], len(continuation))
