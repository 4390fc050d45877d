"""Checks that a config can describe a model's layers in another order, by asking transformers."""

import json
import re
from functools import cache
from typing import Any

import torch

from evomerge.checkpoint.architecture import (
    can_fold_scales,
    config_for_layers,
    hf_config,
    immovable_key,
    layer_config,
    per_layer_keys,
    stated_depth,
)
from evomerge.checkpoint.layout import weightless_model
from evomerge.errors import InputError, first_line

_NO_SETTING = re.compile(r"^_|^layer_(idx|id|index|num|number)$")  # torch's attributes, and the cache's index


def check_movable(config: dict[str, Any]) -> None:
    """Raises if what a layer computes depends on its place, in a way that a config cannot restate."""
    if key := immovable_key(config):
        cause: str | None = f"its config sets {key}"
    elif stated_depth(config) is None:
        cause = "its config does not state their number"
    else:  # the tests cover the families whose scales fold, which spares them the slow import of transformers
        cause = None if can_fold_scales(config["model_type"]) else _change_on_moving(json.dumps(config))
    if cause:
        raise InputError(f"its layers cannot be reordered, because {cause}")


def check_expressible(config: dict[str, Any]) -> None:
    """Raises if transformers would override the per-layer settings of a restacked config."""
    if not can_fold_scales(config["model_type"]):
        loaded = hf_config(config).to_dict()
        for key in per_layer_keys(config):
            # transformers may rename a kind of layer, so only the pattern of the values is compared.
            pairs = set(zip(config[key], loaded.get(key) or config[key], strict=False))
            if len(pairs) > len(set(config[key])):
                raise InputError(f"a {config['model_type']} model cannot have the {key} of this path: {config[key]}")


@cache
def _change_on_moving(saved: str) -> str | None:
    """Returns what differs once the first layer is repeated, which moves every other one and changes the depth."""
    config = json.loads(saved)
    origins = [0, *range(stated_depth(config) or 0)]
    try:
        before = _layers(config)
        after = _layers(config_for_layers(config, [layer_config(config, origin) for origin in origins]))
    except Exception as error:  # an unfamiliar architecture can fail in any way
        return f"transformers cannot build it so ({first_line(error)})"
    for origin, layer in zip(origins, after, strict=True):
        if differing := {name for name, _ in layer.items() ^ before[origin].items()}:
            return f"a layer's {min(differing).split('.')[0]} depends on its place"
    return None


def _layers(config: dict[str, Any]) -> list[dict[str, object]]:
    """Builds the model without weights, and returns each layer's shapes and plain settings by name."""
    model = weightless_model(config)
    stacks = (each for each in model.modules() if isinstance(each, torch.nn.ModuleList))
    if (stack := next((each for each in stacks if len(each) == stated_depth(config)), None)) is None:
        raise ValueError("it has no single stack of layers")
    return [
        {name: tensor.shape for name, tensor in layer.state_dict().items()}
        | {
            f"{name}.{key}".lstrip("."): value
            for name, module in layer.named_modules()
            for key, value in vars(module).items()
            if isinstance(value, int | float | str | None) and not _NO_SETTING.search(key)
        }
        for layer in stack
    ]
