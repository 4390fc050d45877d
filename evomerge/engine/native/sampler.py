"""Samples the next token from logits, as transformers' `generate` would."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from evomerge.engine.native.scoring import argmax
from evomerge.engine.requests import GenerationOptions

WITHOUT_EFFECT = {
    *("_from_model_config", "transformers_version", "bos_token_id", "eos_token_id", "pad_token_id"),
    *("max_length", "max_new_tokens", "use_cache", "cache_implementation", "output_attentions", "output_hidden_states"),
}


class Sampler(NamedTuple):
    """Holds sampling parameters, with the defaults of transformers' `generate`, and chooses tokens with them."""

    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 50
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0

    @classmethod
    def of(cls, generation_config: dict[str, Any], options: GenerationOptions) -> "Sampler":
        """Returns the sampler for a model's generation config, overridden by a request's options."""
        settings = generation_config | dict(options)
        return cls(**{key: settings[key] for key in cls._fields if settings.get(key) is not None})

    def sample(self, logits: Tensor, history: Tensor, slots: Tensor, positions: Tensor, uniform: Tensor) -> Tensor:
        """Returns each sequence's next token.

        Each sequence has its own random number in `uniform`, so its sample does not depend on the rest of the batch.
        """
        if self.repetition_penalty != 1:
            tokens = history[slots]
            so_far = torch.arange(tokens.shape[1], device=tokens.device) <= positions[:, None]
            penalise = RepetitionPenaltyLogitsProcessor(float(self.repetition_penalty))
            logits = penalise(tokens.where(so_far, tokens[:, :1]), logits.float())
        if not self.do_sample or not self.temperature:
            return argmax(logits)
        logits = TemperatureLogitsWarper(float(self.temperature))(None, logits.float())
        logits = TopKLogitsWarper(self.top_k)(None, logits) if self.top_k else logits
        logits = TopPLogitsWarper(self.top_p)(None, logits) if self.top_p < 1 else logits
        logits = MinPLogitsWarper(self.min_p)(None, logits) if self.min_p else logits
        cumulative = logits.softmax(-1).cumsum(-1)
        chosen = torch.searchsorted(cumulative, uniform[:, None] * cumulative[:, -1:], right=True)
        return chosen[:, 0].clamp_max(logits.shape[1] - 1)


def unsupported_options(generation_config: dict[str, Any], options: GenerationOptions) -> list[str]:
    """Returns the names of the options that only transformers' `generate` supports, such as beam search."""
    settings = generation_config | dict(options)
    others = settings.keys() - set(Sampler._fields) - WITHOUT_EFFECT
    return sorted(key for key in others if settings[key] and (key, settings[key]) != ("num_beams", 1))
