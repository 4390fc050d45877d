"""Writing a PEFT adapter."""

import json
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from safetensors.torch import save
from torch import Tensor

from evomerge.checkpoint.writing import appearing_whole

_PREFIX = "base_model.model."


class Factors(NamedTuple):
    """A change of up·down to a matrix, as it is stored."""

    up: Tensor
    down: Tensor


def write_adapter(
    folder: Path, base: str | None, revision: str | None, factors: Mapping[str, Factors], whole: Mapping[str, Tensor],
    transposed: bool, papers: Mapping[str, bytes],
) -> None:  # fmt: skip
    """`factors` are by module, and `whole` by parameter. `transposed` matrices are stored inputs first.

    `base` is a hub id, or None for a local folder, whose path is private.
    """
    tensors: dict[str, Tensor] = {}
    for module, (up, down) in factors.items():
        up, down = (down.T, up.T) if transposed else (up, down)
        tensors |= {f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up}
    for name, tensor in whole.items():
        module, _, parameter = name.rpartition(".")
        tensors[f"{module}.base_layer.{parameter}" if module in factors else name] = tensor
    ranks = {module: len(each.down) for module, each in factors.items()}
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
    with appearing_whole(folder) as draft:
        named = {_PREFIX + name: tensor.cpu().contiguous().clone() for name, tensor in tensors.items()}
        # `save_file` would make it readable by its owner alone.
        (draft / "adapter_model.safetensors").write_bytes(save(named, {"format": "pt"}))
        (draft / "adapter_config.json").write_text(json.dumps(config, indent=2) + "\n")
        for name, content in papers.items():
            (draft / name).write_bytes(content)
