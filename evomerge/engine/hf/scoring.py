"""Computes log-likelihoods with a whole transformers model, in padded batches."""

import inspect
from collections.abc import Sequence
from functools import lru_cache
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor

from evomerge.checkpoint.architecture import long_rope_threshold, pads_to_chunks
from evomerge.engine.hf.batching import padded
from evomerge.engine.hf.scoring_plan import ForwardPass, plan_passes
from evomerge.engine.requests import LoglikelihoodRequest, Tokens

# The error that sharing may add, as a share of what the prefix itself changes, by the bytes of the dtype.
_TOLERANCE = {4: 0.01, 2: 0.15}
_LINEAR_ATTENTION_CHUNK = 64
_plan_passes = lru_cache(maxsize=8)(plan_passes)


def score(
    model: Any, requests: Sequence[LoglikelihoodRequest], batch_tokens: int, shares_prefixes: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Returns each request's log-likelihood, and how many of its scored tokens are not greedy."""
    sums, misses = np.zeros((2, len(requests)))
    for passes in _plan_passes(tuple(requests), batch_tokens, long_rope_threshold(model.config), shares_prefixes):
        cache, results = None, []
        for each in passes:
            *result, cache = log_probabilities(model, each, cache, use_cache=len(passes) > 1)
            results.append(result)
        for each, (values, is_greedy) in zip(passes, results, strict=True):
            np.add.at(sums, each.owners, values.cpu().numpy())
            np.add.at(misses, each.owners, ~is_greedy.cpu().numpy())
    return sums, misses


def log_probabilities(
    model: Any, forward: ForwardPass, cache: Any = None, use_cache: bool = False
) -> tuple[Tensor, Tensor, Any]:
    """Returns each scored token's log-probability, whether it is the most likely token, and the cache."""
    needed, inverse = np.unique(forward.places, return_inverse=True)
    logits, cache = logits_at(model, forward.sequences, needed, forward.start, forward.cache_rows, cache, use_cache)
    logits = logits.float().log_softmax(-1)
    rows, targets = (torch.from_numpy(each).to(logits.device) for each in (inverse, forward.targets))
    return logits[rows, targets], logits.argmax(-1)[rows] == targets, cache


def logits_at(
    model: Any, sequences: Sequence[Tokens], places: np.ndarray, start: int = 0, cache_rows: Sequence[int] = (),
    cache: Any = None, use_cache: bool = False,
) -> tuple[Tensor, Any]:  # fmt: skip
    """Returns the logits at these places of a padded batch, and the cache. The arguments are as in `ForwardPass`."""
    # Padding on the right comes after every scored token, so it changes nothing even in a recurrent layer.
    tokens, mask = padded(sequences, "right", model.device)
    needed = torch.from_numpy(places).to(model.device)
    inputs: dict[str, Any] = {
        "input_ids": tokens,
        "attention_mask": torch.nn.functional.pad(mask, (start, 0), value=1),
    }
    if start:
        cache.reorder_cache(torch.tensor(cache_rows).to(model.device))
        inputs["cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"] = cache
    if pads_to_chunks(model.config) and not (tokens.is_cuda and find_spec("fla")):
        inputs["chunk_size"] = min(tokens.shape[1], _LINEAR_ATTENTION_CHUNK)
    is_selected = False

    def select(_: Any, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        nonlocal is_selected
        if is_selected := arguments[0].shape[:-1] == tokens.shape:
            return (arguments[0].flatten(0, 1)[None, needed.to(arguments[0].device)], *arguments[1:])
        return arguments

    # Logits are computed only where they are read, if the model has an ordinary head.
    with (model.get_output_embeddings() or torch.nn.Identity()).register_forward_pre_hook(select):
        output = model(**inputs, use_cache=use_cache)
    logits = output.logits.flatten(0, 1)
    return logits if is_selected else logits[needed], output.get("cache", output.get("past_key_values"))


def can_share_prefixes(model: Any) -> bool:
    """Returns whether continuing copied rows of the model's cache, by one token or several, gives the right values."""
    vocabulary = min(256, len(model.get_input_embeddings().weight))
    contexts = np.random.default_rng(0).integers(vocabulary, size=(3, 9)).tolist()
    tails = np.random.default_rng(1).integers(vocabulary, size=(4, 5)).tolist()
    for length in (2, 5):
        requests = [LoglikelihoodRequest((*context, *tail[:length]), length) for context in contexts for tail in tails]
        expected = score(model, requests, 256)[0].reshape(len(contexts), -1)
        try:
            found = score(model, requests, 256, shares_prefixes=True)[0].reshape(expected.shape)
        except torch.OutOfMemoryError:
            raise
        except Exception:  # an unfamiliar cache can fail in any way
            return False
        if not np.abs(found - expected).mean() <= _TOLERANCE[model.dtype.itemsize] * expected.std(0).mean():
            return False
    return True
