"""A source model, opened without loading its weights."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch

from evomerge.checkpoint.adapter import Adapted
from evomerge.checkpoint.companions import Companions
from evomerge.checkpoint.location import Location, Stamp
from evomerge.checkpoint.rows import Rows
from evomerge.checkpoint.tensors import Key, Naming, Stored, is_head

SourceTerm = Stored | Adapted | Rows
T = TypeVar("T")


class Host(NamedTuple):
    """The vision-language model around a language model."""

    config: dict[str, Any]
    naming: Naming  # of the language model's tensors within it
    carried: dict[str, Stored]  # the vision tower and the projector


class Source(NamedTuple):
    """For a vision-language model, `config`, `naming` and `tensors` are its language model's."""

    location: Location
    config: dict[str, Any]
    naming: Naming
    tensors: Mapping[Key, SourceTerm]
    dtype: torch.dtype
    companions: Companions
    folder: Path
    host: Host | None = None
    stamps: Mapping[Path, Stamp] = {}  # of its weight files, when it was opened

    @property
    def depth(self) -> int:
        return len({key.layer for key in self.tensors} - {None})

    @property
    def carried_size(self) -> int:
        return sum(math.prod(tensor.shape) for tensor in self.host.carried.values()) if self.host else 0

    @property
    def by_token(self) -> list[Key]:
        """The tensors that have a row for each token: the embedding first, then the head if it is stored."""
        ends = (key for key in self.tensors if key.layer is None and not key.role.startswith("wpe"))
        ends = (key for key in ends if is_head(key) or (len(self.tensors[key].shape) == 2 and "pos" not in key.role))
        return sorted((key for key in ends if self.tensors[key].shape[0] == self.config.get("vocab_size")), key=is_head)

    @property
    def generation_config(self) -> dict[str, Any]:
        return self.companions.json("generation_config.json") or {"eos_token_id": self.config.get("eos_token_id")}

    def tokenizer(self) -> Any:
        return self.companions.tokenizer(self.config)

    def whole(self, terms: Mapping[Key, T]) -> tuple[dict[str, Any], dict[str, T | Stored]]:
        """The config, and the tensors by name, of a checkpoint like this one whose language model has these."""
        if self.host is None:
            return self.config, {self.naming.name(key): term for key, term in terms.items()}
        shared = {key: self.config[key] for key in ("tie_word_embeddings", "vocab_size") if key in self.host.config}
        named = {self.host.naming.name(key): term for key, term in terms.items()}
        return self.host.config | shared | {"text_config": self.config}, {**named, **self.host.carried}
