"""Finds which model a source was fine-tuned from, and checks a recipe's base against samples of the weights.

Finding the ancestors reads only model cards and configs, and downloads no weights.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from itertools import combinations
from pathlib import Path
from typing import Any

import torch
import yaml

from evomerge.checkpoint.location import Location
from evomerge.checkpoint.lora import LoraTensor
from evomerge.checkpoint.quantisation import unquantised
from evomerge.checkpoint.source import Source
from evomerge.checkpoint.tensors import StoredTensor, TensorKey, read_json
from evomerge.errors import InputError

_MAX_LINEAGE = 6


def card_data(folder: Path) -> dict[str, Any]:
    """Returns the YAML metadata of the model card in a folder, or an empty dict if there is none to read."""
    from huggingface_hub import metadata_load

    with suppress(OSError, ValueError, yaml.YAMLError):  # a card is optional
        return metadata_load(folder / "README.md") or {}
    return {}


def lineage(location: Location) -> list[Location]:
    """Returns the model, the one that it was fine-tuned from, that one's parent, and so on."""
    line, parent = [location], _parent(location)
    with suppress(InputError):  # an ancestor may be gated or gone
        while parent is not None and parent not in line and len(line) < _MAX_LINEAGE:
            line.append(parent)
            parent = _parent(parent)
    return line


def _parent(location: Location) -> Location | None:
    folder = location.fetch_metadata()
    configs = {
        file.name: read_json(file) for file in (folder / "adapter_config.json", folder / "config.json") if file.exists()
    }
    if not configs:
        raise InputError(f"{location} holds neither config.json nor adapter_config.json")
    on_card = card_data(folder).get("base_model")
    names = [
        configs.get("adapter_config.json", {}).get("base_model_name_or_path"),
        on_card[0] if isinstance(on_card, list) and len(on_card) == 1 else on_card,
        configs.get("config.json", {}).get("_name_or_path"),
    ]
    parents = (unquantised(Location.named_by(folder, name)) for name in names if isinstance(name, str) and name)
    exists = (p for p in parents if (p.path.is_dir() if p.path else re.fullmatch(r"[\w.-]+(/[\w.-]+)?", str(p))))
    return next((parent for parent in exists if str(parent) != str(location)), None)


_SAMPLED_MATRICES, _SAMPLED_ENTRIES = 8, 1 << 16
_MIN_COSINE = 0.1  # even long further pretraining stays well above it, and unrelated weights are near 0
# Two models that are closer to each other than this fraction of their distance from the base share a later ancestor.
_SIBLING_DISTANCE = 0.25


def check_ancestry(base: Source, models: Mapping[str, Source]) -> list[str]:
    """Raises if none of the models descends from the base, and returns a warning for each lesser doubt."""
    keys = [key for key, tensor in base.tensors.items() if key.layer is not None and len(tensor.shape) == 2]
    keys = [key for key in keys if all(key in model.tensors for model in models.values())]
    keys = keys[:: max(1, len(keys) // _SAMPLED_MATRICES)]
    others = {name: model for name, model in models.items() if model.location != base.location}
    if not keys or not others:
        return []
    start, samples = _sample(base, keys), {name: _sample(model, keys) for name, model in others.items()}
    sizes = {name: float((each - start).norm() / start.norm()) for name, each in samples.items()}
    unrelated = [name for name, each in samples.items() if torch.cosine_similarity(each, start, 0) < _MIN_COSINE]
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
        is_same_model = others[first].location == others[second].location
        if gap < _SIBLING_DISTANCE * size and not is_same_model:
            return [
                *notes,
                f"'{first}' and '{second}' differ from the base by {size:.1%} of its size, but from each other by "
                f"only {gap:.1%}. They seem to be tuned from another model, which would be the better `base`.",
            ]
    return notes


def _sample(source: Source, keys: list[TensorKey]) -> torch.Tensor:
    """Returns the first entries of these tensors as one vector. For a LoRA tensor, those of its base are taken."""
    lazy_tensors = (source.tensors[key] for key in keys)
    stored = (lazy.base if isinstance(lazy, LoraTensor) else lazy for lazy in lazy_tensors)
    return torch.cat(
        [each.read().view(-1)[:_SAMPLED_ENTRIES].float() for each in stored if isinstance(each, StoredTensor)]
    )
