"""Writes a LoRA adapter in PEFT's format."""

import json
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from safetensors.torch import save
from torch import Tensor

from evomerge.checkpoint.aux_files import write_files
from evomerge.checkpoint.writing import new_folder

_PREFIX = "base_model.model."


class LoraFactors(NamedTuple):
    """Holds the factors of the update lora_B @ lora_A to a matrix, in the orientation in which the matrix is stored."""

    lora_B: Tensor
    lora_A: Tensor


def write_adapter(
    folder: Path, base: str | None, revision: str | None, factors: Mapping[str, LoraFactors],
    whole: Mapping[str, Tensor],
    transposed: bool, extra_files: Mapping[str, bytes],
) -> None:  # fmt: skip
    """Writes a PEFT adapter from LoRA `factors` by module name and `whole` tensors by parameter name.

    `transposed` says that the matrices are stored as [in, out]. `base` is a Hub id, or None for a local folder, whose
    path is private.
    """
    tensors: dict[str, Tensor] = {}
    for module, (lora_B, lora_A) in factors.items():
        lora_B, lora_A = (lora_A.T, lora_B.T) if transposed else (lora_B, lora_A)
        tensors |= {f"{module}.lora_A.weight": lora_A, f"{module}.lora_B.weight": lora_B}
    for name, tensor in whole.items():
        module, _, parameter = name.rpartition(".")
        tensors[f"{module}.base_layer.{parameter}" if module in factors else name] = tensor
    ranks = {module: len(each.lora_A) for module, each in factors.items()}
    usual = Counter(ranks.values()).most_common(1)[0][0]
    special = {module: rank for module, rank in ranks.items() if rank != usual}
    saved = sorted({name.rpartition(".")[0] for name in whole} - factors.keys())
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "revision": revision,
        "target_modules": sorted(factors),
        "r": usual,
        "lora_alpha": usual,
        "rank_pattern": special,
        "alpha_pattern": special,
        "modules_to_save": saved or None,
        "fan_in_fan_out": transposed,
        "bias": "none",
        "inference_mode": True,
    }
    with new_folder(folder) as draft:
        named = {_PREFIX + name: tensor.cpu().contiguous().clone() for name, tensor in tensors.items()}
        # `save_file` would make it readable by its owner alone.
        (draft / "adapter_model.safetensors").write_bytes(save(named, {"format": "pt"}))
        (draft / "adapter_config.json").write_text(json.dumps(config, indent=2) + "\n")
        write_files(draft, extra_files)
