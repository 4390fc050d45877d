"""Presents a checkpoint's layers in the layout that transformers has in memory, where a layer's experts are stacked."""

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from evomerge.checkpoint.architecture import hf_config, is_causal_lm
from evomerge.checkpoint.tensors import StoredTensor, TensorKey, TensorNames


def weightless_model(config: dict[str, Any]) -> Any:
    """Returns the transformers model of a config on the meta device: the causal language model, if there is one."""
    return _weightless_model(json.dumps(config))[0]


def in_memory_layout[T](
    config: dict[str, Any], naming: TensorNames, tensors: Mapping[TensorKey, T]
) -> dict[TensorKey, T | StoredTensor]:
    """Returns the tensors with the layers' renamed and converted as `from_pretrained` would. Nothing is read yet."""
    saved, converted = json.dumps(config), dict[TensorKey, T | StoredTensor]()
    _, names = _weightless_model(saved)
    groups: dict[str, dict[str, StoredTensor]] = {}
    for key, tensor in tensors.items():
        target, conversion = names.target(name := naming.name(key))
        if key.layer is not None and conversion and isinstance(tensor, StoredTensor):
            groups.setdefault(target, {})[name] = tensor
        else:
            converted[key if key.layer is None or conversion else naming.key(target)] = tensor
    for parts in groups.values():
        shapes = {name: torch.empty(part.shape, device="meta") for name, part in parts.items()}
        for name, result in names.convert(shapes).items():
            decode = _Converted(saved, name, tuple(sorted(parts.items())))
            converted[naming.key(name)] = decode.parts[0][1]._replace(
                name=name, shape=tuple(result.shape), decode=decode
            )
    return converted


class _Converted(NamedTuple):
    config: str
    name: str
    parts: tuple[tuple[str, StoredTensor], ...]

    def __call__(self) -> torch.Tensor:
        _, names = _weightless_model(self.config)
        return names.convert({name: part.read() for name, part in self.parts})[self.name]


@lru_cache(maxsize=8)
def _weightless_model(saved: str) -> tuple[Any, Any]:
    from transformers import AutoModel, AutoModelForCausalLM

    from evomerge.checkpoint.parameter_names import ParameterNames

    config = json.loads(saved)
    with torch.device("meta"):
        model = (AutoModelForCausalLM if is_causal_lm(config) else AutoModel).from_config(hf_config(config))
    return model, ParameterNames(model)
