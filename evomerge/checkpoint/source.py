"""A source model, opened without loading its weights."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch

from evomerge.checkpoint.architecture import is_position_embedding
from evomerge.checkpoint.aux_files import AuxFiles
from evomerge.checkpoint.location import Location, Stamp
from evomerge.checkpoint.lora import LoraTensor
from evomerge.checkpoint.remapped_rows import RemappedRows
from evomerge.checkpoint.tensors import StoredTensor, TensorKey, TensorNames, is_head

SourceTensor = StoredTensor | LoraTensor | RemappedRows
T = TypeVar("T")


class VLMParts(NamedTuple):
    """The vision-language model around a language model."""

    config: dict[str, Any]
    naming: TensorNames  # of the language model's tensors within it
    carried: dict[str, StoredTensor]  # the vision tower and the projector


class Source(NamedTuple):
    """For a vision-language model, `config`, `naming` and `tensors` are its language model's."""

    location: Location
    config: dict[str, Any]
    naming: TensorNames
    tensors: Mapping[TensorKey, SourceTensor]
    dtype: torch.dtype
    aux_files: AuxFiles
    folder: Path
    vlm: VLMParts | None = None
    stamps: Mapping[Path, Stamp] = {}  # of its weight files, when it was opened

    @property
    def depth(self) -> int:
        return len({key.layer for key in self.tensors} - {None})

    @property
    def carried_size(self) -> int:
        return sum(math.prod(tensor.shape) for tensor in self.vlm.carried.values()) if self.vlm else 0

    @property
    def by_token(self) -> list[TensorKey]:
        """The tensors that have a row for each token: the embedding first, then the head if it is stored."""
        ends = (key for key in self.tensors if key.layer is None and not is_position_embedding(key.role))
        ends = (key for key in ends if is_head(key) or len(self.tensors[key].shape) == 2)
        return sorted((key for key in ends if self.tensors[key].shape[0] == self.config.get("vocab_size")), key=is_head)

    @property
    def generation_config(self) -> dict[str, Any]:
        return self.aux_files.json("generation_config.json") or {"eos_token_id": self.config.get("eos_token_id")}

    def tokenizer(self) -> Any:
        return self.aux_files.tokenizer(self.config)

    def whole(self, lazy_tensors: Mapping[TensorKey, T]) -> tuple[dict[str, Any], dict[str, T | StoredTensor]]:
        """The config, and the tensors by name, of a checkpoint like this one whose language model has these."""
        if self.vlm is None:
            return self.config, {self.naming.name(key): lazy for key, lazy in lazy_tensors.items()}
        shared = {key: self.config[key] for key in ("tie_word_embeddings", "vocab_size") if key in self.vlm.config}
        named = {self.vlm.naming.name(key): lazy for key, lazy in lazy_tensors.items()}
        return self.vlm.config | shared | {"text_config": self.config}, {**named, **self.vlm.carried}
