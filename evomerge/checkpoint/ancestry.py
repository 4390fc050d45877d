"""Whether models descend from the base that a recipe names, judged by a sample of their task vectors."""

from collections.abc import Mapping
from itertools import combinations

import torch

from evomerge.checkpoint.adapter import Adapted
from evomerge.checkpoint.source import Source
from evomerge.checkpoint.tensors import Key, Stored
from evomerge.errors import InputError

_MATRICES, _ENTRIES = 8, 1 << 16
_LEAST_COSINE = 0.1  # even long further pretraining stays well above it, and unrelated weights are near 0
_COMMON_SHARE = 0.25  # of their distance from the base: models that are closer to each other share a later ancestor


def check_ancestry(base: Source, models: Mapping[str, Source]) -> list[str]:
    """Refuses a base that none of the models descends from, and returns a sentence for each lesser doubt."""
    keys = [key for key, tensor in base.tensors.items() if key.layer is not None and len(tensor.shape) == 2]
    keys = [key for key in keys if all(key in model.tensors for model in models.values())]
    keys = keys[:: max(1, len(keys) // _MATRICES)]
    others = {name: model for name, model in models.items() if model.location != base.location}
    if not keys or not others:
        return []
    start, samples = _sample(base, keys), {name: _sample(model, keys) for name, model in others.items()}
    sizes = {name: float((each - start).norm() / start.norm()) for name, each in samples.items()}
    unrelated = [name for name, each in samples.items() if torch.cosine_similarity(each, start, 0) < _LEAST_COSINE]
    notes = [
        f"'{name}' does not descend from the base: its task vector is {sizes[name]:.1f} times the size of the weights."
        for name in unrelated
    ]
    if len(unrelated) == len(samples):
        raise InputError(f"{notes[0]} Name what the models were tuned from, or leave `base` out")
    for name, model in others.items():
        if model.location.base not in (None, base.location):
            notes.append(f"'{name}' is an adapter on {model.location.base}, and not on the recipe's base.")
    for first, second in combinations(samples, 2):
        gap, size = float((samples[first] - samples[second]).norm() / start.norm()), min(sizes[first], sizes[second])
        is_twice = others[first].location == others[second].location
        if gap < _COMMON_SHARE * size and not is_twice:
            return [
                *notes,
                f"'{first}' and '{second}' differ from the base by {size:.1%} of its size, but from each other by "
                f"only {gap:.1%}. They seem to be tuned from another model, which would be the better `base`.",
            ]
    return notes


def _sample(source: Source, keys: list[Key]) -> torch.Tensor:
    """An adapter counts as the checkpoint that it lies on."""
    terms = (source.tensors[key] for key in keys)
    stored = (term.base if isinstance(term, Adapted) else term for term in terms)
    return torch.cat([each.read().view(-1)[:_ENTRIES].float() for each in stored if isinstance(each, Stored)])
