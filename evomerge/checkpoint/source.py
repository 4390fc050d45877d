"""A source model, opened without loading its weights."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from evomerge.checkpoint.adapter import Adapted, overlay
from evomerge.checkpoint.location import COMPANION_FILES, Location, matching
from evomerge.checkpoint.tensors import Key, Naming, Stored, list_checkpoint, read_json, same_values
from evomerge.errors import InputError, blaming

_HEAD = Key(None, "lm_head.weight")


@dataclass(frozen=True)
class Source:
    location: Location
    config: dict[str, Any]
    naming: Naming
    tensors: dict[Key, Stored | Adapted]
    dtype: torch.dtype
    config_folder: Path
    tokenizer_folder: Path

    @property
    def depth(self) -> int:
        return len({key.layer for key in self.tensors} - {None})

    @property
    def has_chat_template(self) -> bool:
        settings = matching(self.tokenizer_folder, ("tokenizer_config.json",))
        return bool(matching(self.tokenizer_folder, ("chat_template.*",))) or any(
            read_json(f).get("chat_template") for f in settings
        )

    def generation_config(self) -> dict[str, Any]:
        saved = [file for file in self.companion_files() if file.name == "generation_config.json"]
        return read_json(saved[0]) if saved else {"eos_token_id": self.config.get("eos_token_id")}

    def companion_files(self) -> list[Path]:
        """The tokenizer, chat template and generation config."""
        generation = matching(self.config_folder, ("generation_config.json",))
        return list({f.name: f for f in generation + matching(self.tokenizer_folder, COMPANION_FILES)}.values())


def open_sources(locations: dict[str, Location], base: Location | None = None) -> dict[str, Source]:
    opener = _Opener(base)
    sources = {}
    for name, location in locations.items():
        with blaming(f"model '{name}'", OSError):
            sources[name] = opener.open(location)
    return _share_equal_tensors(sources)


class _Opener:
    def __init__(self, base: Location | None) -> None:
        self._base = base
        self._opened: dict[Location, Source] = {}

    def open(self, location: Location) -> Source:
        if location not in self._opened:
            folder, pinned = location.fetch()
            is_adapter = (folder / "adapter_model.safetensors").exists() or not (folder / "config.json").exists()
            is_adapter = is_adapter and (folder / "adapter_config.json").exists()
            self._opened[location] = self._adapter(folder, pinned) if is_adapter else _checkpoint(folder, pinned)
        return self._opened[location]

    def _adapter(self, folder: Path, location: Location) -> Source:
        config = read_json(folder / "adapter_config.json")
        with blaming("its base"):
            base = self.open(location.base or self._base_of(config.get("base_model_name_or_path"), folder))
        stored = {key: tensor for key, tensor in base.tensors.items() if isinstance(tensor, Stored)}
        if len(stored) < len(base.tensors):
            raise InputError("an adapter's base must be a full checkpoint")
        return replace(
            base,
            location=location.model_copy(update={"base": base.location}),
            tensors=overlay(folder, config, stored),
            tokenizer_folder=folder if (folder / "tokenizer_config.json").exists() else base.tokenizer_folder,
        )

    def _base_of(self, declared: str | None, folder: Path) -> Location:
        """What the adapter names, or the recipe's base where that is a copy of it or the name leads nowhere."""
        named = Location.parse(declared, folder) if declared else None
        if named is None or (named.path and not named.path.exists()):
            if self._base is None:
                raise InputError(f"the adapter names no base that exists here ({declared}); set `base`")
            return self._base
        is_copy = self._base and not named.path and Path(str(self._base)).name == Path(str(named)).name
        return self._base if self._base and is_copy else named


def _checkpoint(folder: Path, location: Location) -> Source:
    if not (folder / "config.json").exists():
        raise InputError(f"{location} holds neither config.json nor adapter_config.json")
    config = read_json(folder / "config.json")
    if config.get("quantization_config"):
        raise InputError(f"{location} is quantised; merge the unquantised model instead")
    stored = list_checkpoint(folder)
    naming = Naming(stored)
    tensors = {naming.key(name): tensor for name, tensor in stored.items()}
    if _HEAD in tensors and config.get("tie_word_embeddings", config.get("model_type") == "gpt2"):
        others = (tensor for key, tensor in tensors.items() if key.layer is None and key != _HEAD)
        if any(same_values(tensors[_HEAD], tensor) for tensor in others):
            del tensors[_HEAD]
    sizes = Counter[torch.dtype]()
    for tensor in tensors.values():
        sizes[tensor.dtype] += math.prod(tensor.shape)
    return Source(location, config, naming, dict(tensors), sizes.most_common(1)[0][0], folder, folder)


def _share_equal_tensors(sources: dict[str, Source]) -> dict[str, Source]:
    """A tensor that a source left as the first source has it becomes that very tensor, so it is never merged."""
    first = next(iter(sources.values())).tensors

    def shared(key: Key, tensor: Stored | Adapted) -> Stored | Adapted:
        original = first.get(key)
        comparable = isinstance(tensor, Stored) and isinstance(original, Stored) and tensor != original
        return original if comparable and same_values(tensor, original) else tensor  # type: ignore[arg-type,return-value]

    return {
        name: replace(source, tensors={key: shared(key, tensor) for key, tensor in source.tensors.items()})
        for name, source in sources.items()
    }
