"""Applies a PEFT LoRA or DoRA adapter to its base lazily, so that its factors stay low-rank until they are needed."""

import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from evomerge.checkpoint.lora_parameters import are_experts_transposed, name_parameters, with_trained_tokens
from evomerge.checkpoint.tensors import HEAD, StoredTensor, TensorKey, TensorNames, is_head, same_values
from evomerge.errors import InputError

# Settings that are honoured here, or that the saved tensors already reflect. Any other that is set is refused.
_SUPPORTED_OPTIONS = {
    *(
        "peft_type",
        "peft_version",
        "task_type",
        "auto_mapping",
        "base_model_name_or_path",
        "revision",
        "inference_mode",
    ),
    *("r", "rank_pattern", "lora_alpha", "alpha_pattern", "use_rslora", "use_dora", "fan_in_fan_out", "lora_dropout"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save", "bias"),
    *("ensure_weight_tying", "merge_weights", "runtime_config", "megatron_core", "qalora_group_size"),
    *("target_parameters", "trainable_token_indices"),
    *("init_lora_weights", "loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
}
_INITS_THAT_KEEP_THE_BASE = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
_TRAINED_TOKENS = ".trainable_tokens_delta"
_PARTS = {
    "lora_A.weight": "lora_A",
    "lora_B.weight": "lora_B",
    "lora_embedding_A": "lora_A",
    "lora_embedding_B": "lora_B",
    "lora_magnitude_vector": "magnitude",
}


class LoraTensor(NamedTuple):
    """Describes the weight base + scale · lora_B @ lora_A, rescaled to DoRA's `magnitude` if that is given."""

    base: StoredTensor
    lora_A: StoredTensor
    lora_B: StoredTensor
    magnitude: StoredTensor | None
    scale: float
    transposed: bool

    @property
    def shape(self) -> tuple[int, ...]:
        """Returns the shape of the full weight, which is that of the base."""
        return self.base.shape

    def expand(
        self, base: torch.Tensor, lora_A: torch.Tensor, lora_B: torch.Tensor, magnitude: torch.Tensor | None
    ) -> torch.Tensor:
        """Returns the full weight in float32, computed from the loaded base, LoRA factors and DoRA magnitude."""
        if base.dim() == 3:  # a stack of experts, each with factors of its own
            lora_A, lora_B = lora_A.unflatten(0, (len(base), -1)), lora_B.unflatten(1, (-1, len(base))).permute(2, 0, 1)
        left, right = (lora_A.mT, lora_B.mT) if self.transposed else (lora_B, lora_A)
        weight = (left.float() @ right.float()).mul_(self.scale).add_(base)
        if magnitude is not None:
            lengths = weight.norm(dim=0 if self.transposed else 1, keepdim=True)
            weight *= magnitude.view_as(lengths) / lengths
        return weight


def apply_lora(
    saved: dict[str, StoredTensor],
    config: dict[str, Any],
    base: dict[TensorKey, StoredTensor],
    embedding: TensorKey | None,
    model: Any = None,
    key_of: Callable[[str], TensorKey] | None = None,
    has_conv1d: bool = False,
) -> dict[TensorKey, StoredTensor | LoraTensor]:
    """Returns the base's tensors with the adapter's saved tensors applied, as `LoraTensor`s or as replacements.

    `target_parameters` need the base's `model`. `key_of` finds a tensor's key, by default as in a language model.
    `has_conv1d` says that the layers' matrices are stored transposed; PEFT too ignores `fan_in_fan_out` for that.
    """
    _check_supported(config)
    saved = name_parameters(saved, config, model) if model else saved
    saved = {name.replace(".base_layer.", ".").replace(".token_adapter.", "."): t for name, t in saved.items()}
    key_of = (
        key_of
        or TensorNames(
            [*saved, *([] if any(re.search(r"\.\d+\.", name) for name in saved) else ["model.layers.0."])]
        ).key
    )
    # PEFT runs a tied head and its embedding as two modules, and an adapter may change either alone.
    is_tied = embedding is not None and not any(map(is_head, base))
    base = base | {HEAD: base[embedding]} if embedding and is_tied else base
    replaced, modules = dict(base), dict[str, dict[str, StoredTensor]]()
    for name, tensor in saved.items():
        if match := re.fullmatch(rf"(.+)\.({'|'.join(_PARTS)})", name):
            modules.setdefault(match[1], {})[_PARTS[match[2]]] = tensor
        elif not name.endswith(_TRAINED_TOKENS):
            replaced[_known(key_of(name), base)] = tensor
    for name in (name for name in saved if name.endswith(_TRAINED_TOKENS)):
        module = name.removesuffix(_TRAINED_TOKENS)
        key = _known(key_of(f"{module}.weight"), base)
        replaced[key] = with_trained_tokens(module, replaced[key], saved[name], config)
    if embedding and is_tied and any(name.endswith(_TRAINED_TOKENS) for name in saved):
        replaced[HEAD] = replaced[embedding]
    tensors: dict[TensorKey, StoredTensor | LoraTensor] = dict(replaced)
    for module, parts in modules.items():
        key = key_of(module) if key_of(module) in base else _known(key_of(f"{module}.weight"), base)
        if not {"lora_A", "lora_B"} <= parts.keys():
            raise InputError(f"the adapter has only one of the two factors of {module}")
        lora_A, lora_B = parts["lora_A"], parts["lora_B"]
        transposed = "lora_embedding" in lora_A.name or (key.layer is not None and has_conv1d)
        experts = base[key].shape[:1] if model and len(base[key].shape) == 3 else ()
        if experts:
            transposed = are_experts_transposed(module, base[key].shape, lora_A.shape[1], config, model)
        shape = (*experts, *(lora_B.shape[0], lora_A.shape[1])[:: -1 if transposed else 1])
        if shape != replaced[key].shape:
            raise InputError(f"the adapter's {module} has shape {shape}, but the base's has {replaced[key].shape}")
        scale = _scale(config, module, rank=lora_A.shape[0] // math.prod(experts))
        tensors[key] = LoraTensor(replaced[key], lora_A, lora_B, parts.get("magnitude"), scale, transposed)
    if embedding and is_tied:
        head, rows = tensors[HEAD], tensors[embedding]
        is_alike = isinstance(head, StoredTensor) and isinstance(rows, StoredTensor) and same_values(head, rows)
        if is_alike or head.shape != rows.shape or config.get("ensure_weight_tying"):
            del tensors[HEAD]
    return tensors


def _check_supported(config: dict[str, Any]) -> None:
    advice = "; merge it into its base with PEFT's merge_and_unload, and use that checkpoint"
    if config.get("peft_type", "LORA") != "LORA":
        raise InputError(f"it is a {config['peft_type']} adapter, not LoRA{advice}")
    if unknown := [option for option, value in config.items() if value and option not in _SUPPORTED_OPTIONS]:
        raise InputError(f"the adapter uses {unknown[0]}{advice}")
    if str(init := config.get("init_lora_weights", True)).lower() not in _INITS_THAT_KEEP_THE_BASE:
        raise InputError(f"the adapter was initialised by {init}, which may have changed its base{advice}")


def _known(key: TensorKey, base: dict[TensorKey, StoredTensor]) -> TensorKey:
    if key not in base:
        raise InputError(f"the adapter changes {key}, which its base does not store")
    return key


def _scale(config: dict[str, Any], module: str, rank: int) -> float:
    """Returns a module's LoRA scale: alpha / rank, or alpha / sqrt(rank) with rsLoRA."""
    patterns = config.get("alpha_pattern") or {}
    special = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", module))
    return float(next(special, config.get("lora_alpha", 8)) / (math.sqrt(rank) if config.get("use_rslora") else rank))
