"""What a config says about each layer, and the config of a new stack of layers."""

from collections.abc import Sequence
from typing import Any

from evomerge.errors import InputError

Traits = tuple[tuple[str, Any], ...]

_PER_LAYER_LISTS = ("layer_types", "no_rope_layers", "mlp_layer_types")
_DEPTH_KEYS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
# Each ties what a layer does to its index in a way that a config cannot restate for a new order.
_IMMOVABLE = ("num_kv_shared_layers", "scale_attn_by_inverse_layer_idx", "first_k_dense_replace", "attention_types")
# Configs of these families are complete as saved; others may leave per-layer lists for transformers to derive.
_UNIFORM_FAMILIES = ("llama", "mistral", "mixtral", "gpt2", "gpt_neox", "phi3", "olmo2")


def with_layer_lists(config: dict[str, Any]) -> dict[str, Any]:
    if config.get("model_type") in _UNIFORM_FAMILIES or "layer_types" in config:
        return config
    derived = stock_config(config).to_dict()
    return config | {key: derived[key] for key in (*_PER_LAYER_LISTS, "mlp_only_layers") if key in derived}


def stock_config(config: dict[str, Any]) -> Any:
    from transformers import CONFIG_MAPPING

    if config.get("model_type") not in CONFIG_MAPPING:
        raise InputError(
            f"transformers does not know the model type '{config.get('model_type')}'; no remote code is run"
        )
    return CONFIG_MAPPING[config["model_type"]].from_dict(dict(config))


def layer_traits(config: dict[str, Any], layer: int) -> Traits:
    """All that sets this layer's module apart from its siblings."""
    traits = [(key, config[key][layer]) for key in _PER_LAYER_LISTS if config.get(key)]
    if config.get("mlp_only_layers") or config.get("decoder_sparse_step", 1) > 1:
        dense = layer in (config.get("mlp_only_layers") or ()) or (layer + 1) % config.get("decoder_sparse_step", 1)
        traits.append(("mlp_only_layers", bool(dense)))
    return tuple(traits)


def check_movable(config: dict[str, Any]) -> None:
    for key in _IMMOVABLE:
        if config.get(key):
            raise InputError(f"its layers cannot be reordered, because its config sets {key}")
    if not any(key in config for key in _DEPTH_KEYS):
        raise InputError("its layers cannot be reordered, because its config does not state their number")


def restacked(config: dict[str, Any], layers: Sequence[Traits]) -> dict[str, Any]:
    """The config of a model that has these layers in this order."""
    changes: dict[str, Any] = {key: len(layers) for key in _DEPTH_KEYS if key in config}
    for key in dict(layers[0]):
        changes[key] = [dict(traits)[key] for traits in layers]
    if "mlp_only_layers" in changes:
        changes["mlp_only_layers"] = [index for index, dense in enumerate(changes["mlp_only_layers"]) if dense]
        changes["decoder_sparse_step"] = 1
    return config | changes
