"""Holds what differs by architecture: tensor names, config keys, and how layers can be moved and scaled."""

import json
import math
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from evomerge.errors import InputError

LayerConfig = tuple[tuple[str, Any], ...]  # one layer's values of the per-layer config keys, such as `layer_types`

HEAD_NAME = re.compile(r"(lm_head|embed_out)\.\w+$")
# Old releases of transformers saved these constants beside the weights.
CONSTANT_NAME = re.compile(r"(^|\.)(attn|attention)\.(masked_)?bias$|rotary_emb\.inv_freq$|\.position_ids$")
# Their layers use Conv1D, which stores its weight as [in, out]. Other families give the same names to Linear.
CONV1D_FAMILIES = ("gpt2", "gpt-sw3", "openai-gpt", "imagegpt", "decision_transformer")
OUTSIDE_THE_LANGUAGE_MODEL = re.compile(r"vision|visual|projector|connector|image_newline|audio")
LANGUAGE_MODEL_PREFIX = re.compile(r"^language_model\.|(?<=^model\.)(language_model|text_model)\.")

# transformers does not load a multi-token prediction head, and so a fine-tune lacks it.
PREDICTION_HEAD = re.compile(r"(mtp|layers\.\d+)[._]")
LEGACY_ROPE_KEYS = ("rope_theta", "rope_scaling", "rope_local_base_freq", "partial_rotary_factor")

WINDOW_KEYS = ("sliding_window", "attention_chunk_size")
KEYS_THAT_CHANGE_THE_ARITHMETIC = (
    "model_type",
    "num_attention_heads",
    "num_key_value_heads",
    "rope_parameters",
    "rms_norm_eps",
    "layer_norm_eps",
    "layer_norm_epsilon",
    "hidden_act",
    "hidden_activation",
    "activation_function",
    "sliding_window",
    "query_pre_attn_scalar",
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "num_experts_per_tok",
)
_PER_LAYER_LISTS = ("layer_types", "no_rope_layers", "mlp_layer_types")
_PER_LAYER_NAME = re.compile(r"layer_(?!ids|ind)|layers_|_layer$|_types$")  # and not a list of layers' indices
_DEPTH_KEYS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
_SHARED_INPUTS = ("num_kv_shared_layers", "hidden_size_per_layer_input")
# Each ties what a layer does to its index in a way that a config cannot restate for a new order.
_IMMOVABLE = (*_SHARED_INPUTS, "scale_attn_by_inverse_layer_idx", "first_k_dense_replace", "attention_types")
# Configs of these families are complete as saved; others may leave per-layer lists for transformers to derive.
_UNIFORM_FAMILIES = ("llama", "mistral", "mixtral", "gpt2", "gpt_neox", "phi3", "olmo2")


class ScaleFolding(NamedTuple):
    """Says which of a layer's tensors take up a scale of the residual stream, by patterns of their names."""

    divide: str  # matches the tensors that write to the stream
    multiply: str = "(?!)"  # matches those that read it with no norm before them
    offset: float = 0.0  # 1 for norms that store their weight minus one


_POST_NORMS = r"post_(attention|feedforward)_layernorm\."
_FOLDS = {
    **dict.fromkeys(
        ("llama", "mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "phi3", "smollm3", "gemma"),
        ScaleFolding(r"\.(o_proj|down_proj|w2)(\.|$)"),
    ),
    "gpt2": ScaleFolding(r"\.c_proj\."),
    "gpt_neox": ScaleFolding(r"\.(dense|dense_4h_to_h)\."),
    **dict.fromkeys(("gemma2", "gemma3_text"), ScaleFolding(_POST_NORMS, offset=1.0)),
    "olmo2": ScaleFolding(_POST_NORMS, multiply=r"\.(q|k|v|gate|up)_proj\."),
}


def can_fold_scales(model_type: str) -> bool:
    """Returns whether a checkpoint of this architecture can express hop scales."""
    return model_type in _FOLDS


def scale_folding(model_type: str) -> ScaleFolding:
    """Returns how hop scales fold into the weights of this architecture, or raises if that is not known."""
    if not can_fold_scales(model_type):
        raise InputError(f"hop scales cannot be folded into the weights of a {model_type} model; set `scaling: none`")
    return _FOLDS[model_type]


def is_before_the_layers(role: str) -> bool:
    """Returns whether a tensor that is in no layer is an embedding, and not the final norm or the head."""
    return bool(re.search(r"embed(?!_out)|wte|wpe", role))


def is_position_embedding(role: str) -> bool:
    """Returns whether a tensor that is in no layer has a row for each position, and not for each token."""
    return role.startswith("wpe") or "pos" in role


def ties_embeddings(config: dict[str, Any]) -> bool:
    """Returns whether a saved config ties the head to the embedding."""
    return bool(config.get("tie_word_embeddings", config.get("model_type") == "gpt2"))


def key_shape(config: Any) -> tuple[int, int]:
    """Returns the number of heads and the width of one token's keys in the widest layer, from a transformers config."""

    def of_layer(layer: Any) -> tuple[int, int]:
        heads = getattr(layer, "num_attention_heads", None) or 1  # a recurrent model has none
        if latent_width := getattr(layer, "qk_head_dim", None):  # latent attention expands its keys for every head
            return heads, latent_width
        width = getattr(layer, "head_dim", None) or layer.hidden_size // heads
        return getattr(layer, "num_key_value_heads", None) or heads, width

    layers = config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config]
    return max(map(of_layer, layers), key=lambda shape: shape[0] * shape[1])


def long_rope_threshold(config: Any) -> float:
    """Returns the length beyond which LongRoPE switches factors for a whole batch, from a transformers config."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else math.inf


def pads_to_chunks(config: Any) -> bool:
    """Returns whether the model has gated delta layers, which pad even a few tokens to `chunk_size` unless told one."""
    return hasattr(config.get_text_config(), "linear_key_head_dim")


def layers_share_inputs(config: dict[str, Any]) -> bool:
    """Returns whether some layers read an embedding of their own, or another layer's KV cache."""
    return any(config.get(key) for key in _SHARED_INPUTS)


def stated_depth(config: dict[str, Any]) -> int | None:
    """Returns the number of layers that a saved config states."""
    return next((config[key] for key in _DEPTH_KEYS if key in config), None)


def is_causal_lm(config: dict[str, Any]) -> bool:
    """Returns whether transformers has a causal language model for this config."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    return _config_class(config) in MODEL_FOR_CAUSAL_LM_MAPPING


def writes_text(architecture: str) -> bool:
    """Returns whether a class that a config's `architectures` names continues a text, as an encoder's does not."""
    if architecture.endswith("ForCausalLM"):
        return True
    from transformers.models.auto import modeling_auto

    tables = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    return any(architecture in table.values() for table in tables)


def float32_modules(config: dict[str, Any]) -> Sequence[str]:
    """Returns patterns for the tensors that transformers keeps in float32 in any dtype, such as a router's bias."""
    if config.get("model_type") in _FOLDS:  # none of these has any, and transformers is slow to import
        return ()
    from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING

    if config.get("model_type") not in CONFIG_MAPPING:
        return ()
    model = MODEL_FOR_CAUSAL_LM_MAPPING.get(CONFIG_MAPPING[config["model_type"]], None)
    return list(getattr(model, "_keep_in_fp32_modules_strict", None) or ())


def with_defaults(config: Any, saved: dict[str, Any]) -> dict[str, Any]:
    """Returns a transformers config as a dict, with RoPE in the form in which it was saved.

    transformers 4 does not read `rope_parameters`, and would silently take its default frequencies.
    """
    complete = dict(json.loads(config.to_json_string()))
    if "rope_theta" not in saved or "rope_parameters" in saved:
        return complete
    complete.pop("rope_parameters", None)
    return complete | {key: saved[key] for key in LEGACY_ROPE_KEYS if key in saved}


def needs_eager_attention(config: Any) -> bool:
    """Returns whether a transformers config caps attention logits, which SDPA cannot do."""
    return bool(getattr(config, "attn_logit_softcapping", None))


def per_layer_keys(config: dict[str, Any]) -> list[str]:
    """Returns the keys of a config that hold a value for each layer, such as `layer_types`."""

    def is_per_layer(key: str, value: Any) -> bool:
        is_flat = isinstance(value, list) and all(isinstance(each, int | float | str | None) for each in value)
        return is_flat and len(value) == stated_depth(config) and bool(_PER_LAYER_NAME.search(key))

    known = [key for key in _PER_LAYER_LISTS if config.get(key)]
    return known + sorted(key for key, value in config.items() if key not in known and is_per_layer(key, value))


def with_layer_lists(config: dict[str, Any]) -> dict[str, Any]:
    """Returns the config with the per-layer lists, such as `layer_types`, that transformers would derive for it."""
    if config.get("model_type") in _UNIFORM_FAMILIES or "layer_types" in config:
        return config
    derived = hf_config(config).to_dict()
    return config | {key: derived[key] for key in (*per_layer_keys(derived), "mlp_only_layers") if key in derived}


def hf_config(config: dict[str, Any]) -> Any:
    """Returns the transformers config object for the contents of a `config.json`. No remote code is run."""
    with tempfile.TemporaryDirectory() as folder:  # only from a file does transformers decode values such as infinity
        (file := Path(folder, "config.json")).write_text(json.dumps(config))
        return _config_class(config).from_json_file(file)


def _config_class(config: dict[str, Any]) -> Any:
    from transformers import CONFIG_MAPPING

    if config.get("model_type") not in CONFIG_MAPPING:
        raise InputError(
            f"transformers does not know the model type '{config.get('model_type')}'; no remote code is run"
        )
    return CONFIG_MAPPING[config["model_type"]]


def layer_config(config: dict[str, Any], layer: int) -> LayerConfig:
    """Returns the config values that can set this layer apart from the others, such as its attention type."""
    traits = [(key, config[key][layer]) for key in per_layer_keys(config) if layer < len(config[key])]
    if config.get("mlp_only_layers") or config.get("decoder_sparse_step", 1) > 1:
        dense = layer in (config.get("mlp_only_layers") or ()) or (layer + 1) % config.get("decoder_sparse_step", 1)
        traits.append(("mlp_only_layers", bool(dense)))
    if overrides := config.get("per_layer_config"):
        own = {int(index): values for index, values in overrides.items()}.get(layer, {})
        traits.append(("per_layer_config", json.dumps(own, sort_keys=True)))
    return tuple(traits)


def immovable_key(config: dict[str, Any]) -> str | None:
    """Returns a key of the config that is known to tie its layers to their places, if it sets one."""
    return next((key for key in _IMMOVABLE if config.get(key)), None)


def config_for_layers(config: dict[str, Any], layers: Sequence[LayerConfig]) -> dict[str, Any]:
    """Returns the config of a model that has these layers in this order."""
    changes: dict[str, Any] = {key: len(layers) for key in _DEPTH_KEYS if key in config}
    for key in dict(layers[0]):
        changes[key] = [dict(traits)[key] for traits in layers]
    if "mlp_only_layers" in changes:
        changes["mlp_only_layers"] = [index for index, dense in enumerate(changes["mlp_only_layers"]) if dense]
        changes["decoder_sparse_step"] = 1
    if "per_layer_config" in changes:
        overrides = enumerate(map(json.loads, changes["per_layer_config"]))
        changes["per_layer_config"] = {str(index): values for index, values in overrides if values}
    return config | changes
