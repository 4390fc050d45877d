"""Dequantises FP8 and MXFP4 checkpoints on reading, refuses other formats, and finds a bitsandbytes copy's original."""

import math
import re
from pathlib import Path
from typing import Any, NamedTuple

import torch

from evomerge.checkpoint.location import Location
from evomerge.checkpoint.tensors import StoredTensor, read_json
from evomerge.errors import InputError

_BITSANDBYTES_SUFFIX = re.compile(r"(-unsloth)?-bnb-[48]bit$")
_ONLY_FOR_FP8_ARITHMETIC = ("_scale_inv", "activation_scale")


def check_readable(location: Location) -> None:
    """Raises if a checkpoint is quantised in a format that cannot be dequantised. No weights are downloaded."""
    settings = _quantization_config(location)
    # Other tools also write `fp8`, with scales that transformers does not read.
    is_fp8 = settings.get("quant_method") == "fp8" and "weight_block_size" in settings
    if settings and not is_fp8 and settings.get("quant_method") != "mxfp4":
        raise InputError(
            f"{location} is quantised with {settings.get('quant_method', 'an unnamed method')}, and only MXFP4 and "
            "transformers' FP8 are read; merge the unquantised model instead"
        )


def unquantised(location: Location) -> Location:
    """Returns the original of a bitsandbytes copy, by the suffix that such copies have, or else the same location."""
    if (name := _BITSANDBYTES_SUFFIX.sub("", str(location))) == str(location):
        return location
    if location.path and location.path.is_dir() and not _quantization_config(location):  # it was dequantised in place
        return location
    return Location(hub=name) if location.hub else Location(path=Path(name))


def dequantised(
    config: dict[str, Any], stored: dict[str, StoredTensor]
) -> tuple[dict[str, Any], dict[str, StoredTensor]]:
    """Returns the config and tensors of a checkpoint as they would be without quantisation. Nothing is read yet."""
    if not (settings := config.get("quantization_config")):
        return config, stored
    dtype = getattr(torch, config.get("dtype") or config.get("torch_dtype") or "bfloat16")
    tensors = {}
    for name, tensor in stored.items():
        if scales := stored.get(f"{name}_scale_inv"):
            block = tuple(settings.get("weight_block_size") or ())
            if tensor.dtype == "F8_E4M3":
                tensor = tensor._replace(dtype=dtype, decode=_Fp8(tensor, scales, block, dtype))
        elif name.endswith("_blocks") and (scales := stored.get(f"{name.removesuffix('_blocks')}_scales")):
            (experts, outputs, groups, packed), name = tensor.shape, name.removesuffix("_blocks")
            shape = experts, 2 * groups * packed, outputs
            tensor = tensor._replace(name=name, shape=shape, dtype=dtype, decode=_Mxfp4(tensor, scales, dtype))
        elif name.endswith(_ONLY_FOR_FP8_ARITHMETIC) or f"{name.removesuffix('_scales')}_blocks" in stored:
            continue
        tensors[name] = tensor
    return {key: value for key, value in config.items() if key != "quantization_config"}, tensors


class _Fp8(NamedTuple):
    weight: StoredTensor
    scales: StoredTensor
    block: tuple[int, ...]
    dtype: torch.dtype

    def __call__(self) -> torch.Tensor:
        from transformers.integrations.finegrained_fp8 import Fp8Dequantize

        weight, scales = self.weight.read().float(), self.scales.read()
        rows, columns = weight.shape[-2:]
        # transformers takes whole blocks only, and DeepSeek has matrices of 4.5.
        if self.block and math.prod(scales.shape[-2:]) > 1:
            weight = torch.nn.functional.pad(weight, (0, -columns % self.block[1], 0, -rows % self.block[0]))
        return Fp8Dequantize(None)._dequantize_one(weight, scales, self.dtype)[..., :rows, :columns]


class _Mxfp4(NamedTuple):
    blocks: StoredTensor
    scales: StoredTensor
    dtype: torch.dtype

    def __call__(self) -> torch.Tensor:
        from transformers.integrations.mxfp4 import convert_moe_packed_tensors

        return convert_moe_packed_tensors(self.blocks.read(), self.scales.read(), dtype=self.dtype)


def _quantization_config(location: Location) -> dict[str, Any]:
    config = location.fetch_configs() / "config.json"
    return (config.exists() and read_json(config).get("quantization_config")) or {}
