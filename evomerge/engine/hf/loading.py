"""Loads a transformers model from a config and tensors, as `from_pretrained` would from their files."""

from typing import Any

import torch
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

from evomerge.checkpoint.architecture import hf_config, needs_eager_attention
from evomerge.engine.memory_plan import GPU_CONTEXT_BYTES, MemoryPlan
from evomerge.errors import InputError


def model_class(config: Any) -> Any:
    """Returns the transformers class for a config: a vision-language model, or else a causal language model."""
    for mapping in (MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING):
        if type(config) in mapping and (mapping is MODEL_FOR_CAUSAL_LM_MAPPING or hasattr(config, "text_config")):
            return mapping[type(config)]
    raise InputError(f"a {config.model_type} model is not a causal language model")


def load_hf_model(config: dict[str, Any], tensors: dict[str, Tensor], dtype: torch.dtype, **placement: Any) -> Any:
    """Returns a transformers model loaded from a config and a state dict. Raises if a weight is missing."""
    model_config = hf_config(config)
    if needs_eager_attention(model_config):
        placement["attn_implementation"] = "eager"
    # On a GPU, transformers would otherwise download kernels from the Hub and run them.
    model, report = model_class(model_config).from_pretrained(
        None,
        config=model_config,
        state_dict=tensors,
        dtype=dtype,
        output_loading_info=True,
        use_kernels=False,
        **placement,
    )
    if report["missing_keys"]:
        missing = min(report["missing_keys"])
        raise InputError(f"the checkpoints lack {missing}, which a {model_config.model_type} model needs")
    # Computed buffers, such as RoPE's frequencies, may still be on the host.
    return model.to(device) if isinstance(device := placement.get("device_map"), torch.device) else model


def spread_placement(plan: MemoryPlan) -> dict[str, Any]:
    """Returns the `from_pretrained` arguments with which accelerate spreads a model over GPUs and the host.

    Each GPU is filled to three quarters, which leaves room for activations, and the rest is offloaded to the host.
    """
    free = {index: torch.cuda.mem_get_info(index)[0] - GPU_CONTEXT_BYTES for index in range(torch.cuda.device_count())}
    free[plan.device.index] = plan.total - torch.cuda.memory_allocated(plan.device)
    limits = {index: size * 3 // 4 for index, size in free.items() if plan.spread or index == plan.device.index}
    return {"device_map": "auto", "max_memory": {**limits, "cpu": 1 << 60}}
