"""Reads the adapters that PEFT puts on bare parameters (`target_parameters`) and on single tokens."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from evomerge.checkpoint.tensors import StoredTensor
from evomerge.errors import InputError

_KNOWN_ORIENTATION = (0, 20)  # earlier releases of PEFT may take an expert's inputs for its outputs


def name_parameters(saved: dict[str, StoredTensor], config: dict[str, Any], model: Any) -> dict[str, StoredTensor]:
    """Returns the saved tensors with the factors of `target_parameters` named after the parameter that they adapt.

    PEFT wraps a module once for each such parameter, in the module's order, and names the factors by their nesting.
    """
    renamed = dict(saved)
    for path, module in model.named_modules():
        parameters = [name for name, _ in module.named_parameters(recurse=False)]
        targeted = [
            name
            for name in parameters
            if any(f".{path}.{name}".endswith(f".{each}") for each in config["target_parameters"])
        ]
        for nesting, parameter in enumerate(reversed(targeted)):
            for factor in ("lora_A.weight", "lora_B.weight"):
                if tensor := renamed.pop(f"{path}{'.base_layer' * nesting}.{factor}", None):
                    renamed[f"{path}.{parameter}.{factor}"] = tensor
    return renamed


def are_experts_transposed(name: str, shape: tuple[int, ...], inputs: int, config: dict[str, Any], model: Any) -> bool:
    """Returns whether the factors' product must be transposed to fit each matrix of a stack of experts."""
    if shape[1] != shape[2]:
        return inputs == shape[1]
    if getattr(model.get_submodule(name.rpartition(".")[0]), "is_transposed", False):
        return True
    if tuple(map(int, re.findall(r"\d+", config.get("peft_version") or "0")[:2])) < _KNOWN_ORIENTATION:
        raise InputError(
            f"{name} is square, and releases of PEFT before 0.20 differ in which way round they adapt it; "
            "merge the adapter with merge_and_unload in the release that trained it"
        )
    return False


def with_trained_tokens(
    module: str, embedding: StoredTensor, rows: StoredTensor, config: dict[str, Any]
) -> StoredTensor:
    """Returns an embedding or head in which the rows of `trainable_token_indices` are the adapter's."""
    indices = next(_token_indices(module, config["trainable_token_indices"]), [])
    if rows.shape != (len(indices), embedding.shape[1]) or not all(0 <= each < embedding.shape[0] for each in indices):
        raise InputError(f"the adapter's trainable_token_indices do not fit its {module}")
    return embedding._replace(decode=_ReplacedRows(embedding, rows, tuple(indices)))


def _token_indices(module: str, given: list[int] | dict[str, list[int]]) -> Iterator[list[int]]:
    if isinstance(given, dict):
        yield from (indices for name, indices in given.items() if module.endswith(name))
    # A tied head has the embedding's rows.
    yield from given.values() if isinstance(given, dict) else [given]


class _ReplacedRows(NamedTuple):
    matrix: StoredTensor
    rows: StoredTensor
    indices: tuple[int, ...]

    def __call__(self) -> torch.Tensor:
        return self.matrix.read().index_copy(0, torch.tensor(self.indices), self.rows.read().to(self.matrix.dtype))
