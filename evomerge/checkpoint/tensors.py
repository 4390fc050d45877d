"""Tensors on disk, and their names in a form that all sources share."""

import json
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from evomerge.errors import InputError, blaming

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "F64": torch.float64}
# Old releases of transformers saved these constants beside the weights.
_CONSTANTS = re.compile(r"(^|\.)(attn|attention)\.(masked_)?bias$|rotary_emb\.inv_freq$")


class Stored(NamedTuple):
    file: str
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype

    def read(self) -> torch.Tensor:
        """Memory-mapped for as long as the tensor lives."""
        with safe_open(self.file, "pt") as file:
            return file.get_tensor(self.name)


class Key(NamedTuple):
    """A tensor's place in a model. Embeddings, final norm and head are in no layer."""

    layer: int | None
    role: str

    def __str__(self) -> str:
        return self.role if self.layer is None else f"layers.{self.layer}.{self.role}"


class Naming:
    """One checkpoint's names to keys and back, whatever prefix it was saved under."""

    def __init__(self, names: Iterable[str]) -> None:
        names = list(names)
        stacks = Counter(match[1] for name in names if (match := re.match(r"(.+?\.)\d+\.", name)))
        if not stacks:
            raise InputError("it has no stack of layers, so it is not a language model that evomerge can read")
        self.stack = stacks.most_common(1)[0][0]
        self._root = self.stack[: self.stack.rfind(".", 0, -1) + 1]
        self._outside_layers = {key.role: name for name in names if (key := self.key(name)).layer is None}

    def key(self, name: str) -> Key:
        if name.startswith(self.stack):
            layer, role = name.removeprefix(self.stack).split(".", 1)
            return Key(int(layer), role)
        return Key(None, name.removeprefix(self._root))

    def name(self, key: Key) -> str:
        return self._outside_layers[key.role] if key.layer is None else f"{self.stack}{key.layer}.{key.role}"


def read_json(path: Path) -> dict[str, Any]:
    with blaming(f"cannot read {path}", OSError, ValueError):
        return dict(json.loads(path.read_bytes()))


def list_tensors(path: Path) -> dict[str, Stored]:
    tensors = {}
    with blaming(f"{path} is missing, cut off or damaged", OSError, SafetensorError), safe_open(path, "pt") as file:
        views = {name: file.get_slice(name) for name in file.keys() if not _CONSTANTS.search(name)}  # noqa: SIM118
    for name, view in views.items():
        if view.get_dtype() not in FLOATS:
            raise InputError(f"{name} is stored as {view.get_dtype()}; merge the unquantised model instead")
        tensors[name] = Stored(str(path), name, tuple(view.get_shape()), FLOATS[view.get_dtype()])
    return tensors


def list_checkpoint(folder: Path) -> dict[str, Stored]:
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.exists():
        return list_tensors(single)
    if not index.exists():
        raise InputError(f"{folder} holds no model.safetensors and no shards of one")
    shards = sorted(set(read_json(index)["weight_map"].values()))
    return {name: tensor for shard in shards for name, tensor in list_tensors(folder / shard).items()}


def same_values(first: Stored, second: Stored) -> bool:
    if first.shape != second.shape:
        return False
    a, b = first.read().view(-1), second.read().view(-1)
    # Tensors that differ nearly always do so at once, and then the rest is never read.
    return torch.equal(a[:1024], b[:1024]) and torch.equal(a, b)
