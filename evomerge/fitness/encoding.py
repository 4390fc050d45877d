"""lm-eval's requests as tokens, split, prefixed and truncated as its Hugging Face model does it."""

from functools import lru_cache
from typing import Any

from lm_eval.models.utils import normalize_gen_kwargs, resolve_max_length
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from evomerge.engine.requests import Generate, Likelihood, Tokens
from evomerge.errors import InputError


class Encoder:
    def __init__(self, tokenizer: Any, config: Any) -> None:
        self.tokenizer = tokenizer
        self._max_length: int = resolve_max_length(config, tokenizer)
        self._prefix = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        self._prefix_text = tokenizer.decode(self._prefix)
        self._encode = lru_cache(maxsize=8)(self._encode_once)  # a document's choices share their context

    def likelihood(self, context: str, continuation: str) -> Likelihood:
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

    def generate(self, context: str, settings: dict[str, Any], seed: int) -> Generate:
        options = dict(normalize_gen_kwargs(settings))
        stops, max_tokens = tuple(stop for stop in options.pop("until") if stop), options.pop("max_gen_toks")
        if not options["do_sample"]:
            options.pop("temperature", None)
        if not 0 < max_tokens < self._max_length:
            raise InputError(f"answers of {max_tokens} tokens do not fit a model that takes {self._max_length} in all")
        prompt = self._encode(context)[max_tokens - self._max_length :] or (self._prefix,)
        if (total := options.pop("max_length", None)) is not None:
            max_tokens = max(1, min(total, self._max_length) - len(prompt))
        frozen = ((key, tuple(value) if isinstance(value, list) else value) for key, value in options.items())
        return Generate(prompt, max_tokens, stops, tuple(sorted(frozen)), seed)

    def _encode_once(self, text: str) -> Tokens:
        return tuple(self.tokenizer.encode(text, add_special_tokens=not text.startswith(self._prefix_text)))

    def _fitted(self, context: Tokens, continuation: Tokens) -> Likelihood:
        if len(continuation) > self._max_length:
            raise InputError(f"an answer of {len(continuation)} tokens is longer than the model's {self._max_length}")
        return Likelihood((context + continuation)[-(self._max_length + 1) :], len(continuation))
