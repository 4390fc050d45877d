"""Defines a source model, which is opened without loading its weights."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from evomerge.checkpoint.architecture import PREDICTION_HEAD, is_position_embedding, stated_depth, writes_text
from evomerge.checkpoint.aux_files import AuxFiles
from evomerge.checkpoint.location import Location, Stamp
from evomerge.checkpoint.lora import LoraTensor
from evomerge.checkpoint.remapped_rows import RemappedRows
from evomerge.checkpoint.tensors import TOWERS, StoredTensor, TensorKey, TensorNames, is_head

SourceTensor = StoredTensor | LoraTensor | RemappedRows


class VLMParts(NamedTuple):
    """Holds the parts of a vision-language model that surround its language model."""

    config: dict[str, Any]
    naming: TensorNames  # the names that the language model's tensors have in the whole checkpoint
    non_text_tensors: Mapping[str, StoredTensor | LoraTensor]  # the towers and projectors


class Source(NamedTuple):
    """Holds an opened checkpoint or adapter: its config, its auxiliary files and references to its tensors.

    For a vision-language model, `config`, `naming` and `tensors` are those of its language model.
    """

    location: Location
    config: dict[str, Any]
    naming: TensorNames
    tensors: Mapping[TensorKey, SourceTensor]
    dtype: torch.dtype
    aux_files: AuxFiles
    folder: Path
    vlm: VLMParts | None = None
    stamps: Mapping[Path, Stamp] = {}  # the stamps that its weight files had when it was opened

    @property
    def depth(self) -> int:
        """Returns the number of decoder layers."""
        return len({key.layer for key in self.tensors} - {None})

    @property
    def non_text_numel(self) -> int:
        """Returns the number of parameters outside the language model, such as those of a vision tower."""
        return sum(math.prod(tensor.shape) for tensor in self.vlm.non_text_tensors.values()) if self.vlm else 0

    @property
    def by_token(self) -> list[TensorKey]:
        """Returns the keys of the tensors with a row for each token: the embedding, then the head if it is stored."""
        ends = (key for key in self.tensors if key.layer is None and not is_position_embedding(key.role))
        ends = (key for key in ends if not key.role.startswith(TOWERS))
        ends = (key for key in ends if is_head(key) or len(self.tensors[key].shape) == 2)
        found = (key for key in ends if self.tensors[key].shape[0] == self.config.get("vocab_size"))
        # Further embeddings, such as Gemma 4's for each layer, have longer names than the main one.
        return sorted(found, key=lambda key: (is_head(key), len(key.role)))

    @property
    def prediction_head(self) -> dict[TensorKey, SourceTensor]:
        """Returns the tensors of the multi-token prediction head, if the checkpoint has one."""
        return {
            key: each for key, each in self.tensors.items() if key.layer is None and PREDICTION_HEAD.match(key.role)
        }

    @property
    def writes_text(self) -> bool:
        """Returns whether this is a text generator, and not an encoder, a classifier or an embedding model."""
        architectures = (self.vlm or self).config.get("architectures") or ()
        return "modules.json" not in self.aux_files and all(map(writes_text, architectures))

    @property
    def generation_config(self) -> dict[str, Any]:
        """Returns the contents of `generation_config.json`, or else just the config's `eos_token_id`."""
        return self.aux_files.json("generation_config.json") or {"eos_token_id": self.config.get("eos_token_id")}

    def tokenizer(self) -> Any:
        """Loads this source's transformers tokenizer."""
        return self.aux_files.tokenizer(self.config)

    def whole[T](self, lazy_tensors: Mapping[TensorKey, T]) -> tuple[dict[str, Any], dict[str, T | SourceTensor]]:
        """Returns the config and named tensors of a checkpoint like this one, with these language-model tensors."""
        naming, depth = (self.vlm or self).naming, stated_depth(self.config)
        named = {naming.name(key, depth): lazy for key, lazy in lazy_tensors.items()}
        if self.vlm is None:
            return self.config, {**named}
        # Some configs repeat the language model's settings at the top, and older ones have them only there.
        is_flat = "text_config" not in self.vlm.config
        repeated = (
            self.config.keys() - {"model_type", "architectures"} if is_flat else ("tie_word_embeddings", "vocab_size")
        )
        unmerged = {name: tensor for name, tensor in self.vlm.non_text_tensors.items() if name not in named}
        shared = {key: self.config[key] for key in repeated if key in self.vlm.config}
        return self.vlm.config | shared | {"text_config": self.config}, {**named, **unmerged}
