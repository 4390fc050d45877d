"""Reads tensors from safetensors and pickled checkpoints, and names them in a form that all sources share."""

import json
import pickle
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from evomerge.checkpoint.architecture import CONSTANT_NAME, HEAD_NAME
from evomerge.errors import InputError, error_context

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "F64": torch.float64}


class StoredTensor(NamedTuple):
    """Refers to one tensor in a checkpoint file, without loading it."""

    file: str
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    keeps_float32: bool = False  # it, and what is merged from it, is never rounded to the output dtype
    decode: Any = None  # a hashable function that computes it, if it is stored in another form

    def read(self) -> torch.Tensor:
        """Returns the tensor on the CPU. Where the format allows, it is memory-mapped for as long as it lives."""
        if self.decode:
            return self.decode().contiguous()
        with error_context(f"{self.file} changed or vanished while it was in use", OSError, SafetensorError, KeyError):
            if self.file.endswith(".bin"):
                return _unpickle(self.file)[self.name].detach().contiguous()
            with safe_open(self.file, "pt") as file:
                return file.get_tensor(self.name)


class TensorKey(NamedTuple):
    """Identifies a tensor by its layer index and its `role`, which is its name within the layer.

    For the embeddings, the final norm and the head, `layer` is None.
    """

    layer: int | None
    role: str

    def __str__(self) -> str:
        return self.role if self.layer is None else f"layers.{self.layer}.{self.role}"


HEAD = TensorKey(None, "lm_head.weight")
TOWERS = "towers."  # with its name in the checkpoint, the role of a merged tensor outside the language model


def is_head(key: TensorKey) -> bool:
    """Returns whether the key is that of the language-model head's weight or bias."""
    return key.layer is None and bool(HEAD_NAME.match(key.role))


class TensorNames:
    """Translates between one checkpoint's tensor names and `TensorKey`s, whatever prefix it was saved under."""

    def __init__(self, names: Iterable[str], depth: int | None = None) -> None:
        """Layers beyond `depth` are a multi-token prediction head, and count as lying outside the layers."""
        names, self._depth = list(names), depth
        stacks = Counter(match[1] for name in names if (match := re.match(r"(.+?\.)\d+\.", name)))
        if not stacks:
            raise InputError("it has no stack of layers, so it is not a language model that evomerge can read")
        self.stack = stacks.most_common(1)[0][0]
        self._root = self.stack[: self.stack.rfind(".", 0, -1) + 1]
        self._outside_layers = {key.role: name for name in names if (key := self.key(name)).layer is None}

    def key(self, name: str) -> TensorKey:
        """Returns the key of the tensor that has this name in the checkpoint."""
        if name.startswith(self.stack):
            layer, role = name.removeprefix(self.stack).split(".", 1)
            if self._depth is None or int(layer) < self._depth:
                return TensorKey(int(layer), role)
            return TensorKey(None, f"layers.{layer}.{role}")
        head = HEAD_NAME.search(name)
        return TensorKey(None, head[0] if head else name.removeprefix(self._root))

    def name(self, key: TensorKey, depth: int | None = None) -> str:
        """Returns the name that the tensor with this key has, or would have, in a checkpoint of this depth."""
        if key.layer is not None:
            return f"{self.stack}{key.layer}.{key.role}"
        if key.role.startswith(TOWERS):
            return key.role.removeprefix(TOWERS)
        if self._depth is not None and (extra := re.fullmatch(r"layers\.(\d+)\.(.+)", key.role)):
            return f"{self.stack}{int(extra[1]) + (depth or self._depth) - self._depth}.{extra[2]}"
        # A checkpoint with a tied head has no name for one: it belongs beside the model that holds the layers.
        beside = self._root.removesuffix("model.") if self._root.endswith(".model.") else ""
        return self._outside_layers.get(key.role, beside + key.role)


def read_json(path: Path) -> dict[str, Any]:
    """Returns the JSON object in a file, or raises an InputError that names the file."""
    with error_context(f"cannot read {path}", OSError, ValueError):
        return dict(json.loads(path.read_bytes()))


def list_checkpoint(folder: Path, *stems: str) -> dict[str, StoredTensor]:
    """Returns the tensors, by name, of the first weight file or set of shards that has one of these stems.

    Safetensors files are preferred to `.bin` files.
    """
    for name in (stem + suffix for suffix in (".safetensors", ".bin") for stem in stems):
        if (folder / name).exists():
            return _list_file(folder / name)
        if (index := folder / f"{name}.index.json").exists():
            shards = sorted(set(read_json(index).get("weight_map", {}).values()))
            return {name: tensor for shard in shards for name, tensor in _list_file(folder / shard).items()}
    raise InputError(f"{folder} holds no {stems[0]}.safetensors, no {stems[-1]}.bin and no shards of either")


def _list_file(path: Path) -> dict[str, StoredTensor]:
    damage = f"{path} is missing, cut off or damaged; download or save it again"
    with error_context(damage, OSError, SafetensorError, RuntimeError, EOFError, ValueError):
        if path.suffix == ".bin":
            headers: dict[str, Any] = {name: (t.shape, t.dtype) for name, t in _unpickle(str(path)).items()}
        else:
            with safe_open(path, "pt") as file:
                views = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            headers = {name: (v.get_shape(), FLOATS.get(v.get_dtype(), v.get_dtype())) for name, v in views.items()}
    return {n: StoredTensor(str(path), n, tuple(h[0]), h[1]) for n, h in headers.items() if not CONSTANT_NAME.search(n)}


def check_floating_point(tensors: Iterable[StoredTensor]) -> None:
    """Raises if a tensor holds integers, or floats of under 16 bits that nothing has dequantised."""
    for tensor in tensors:
        if tensor.dtype not in FLOATS.values():
            raise InputError(
                f"{tensor.name} is stored as {tensor.dtype}, and only floating-point weights can be merged; "
                "if the model is quantised, merge the unquantised one"
            )


def _unpickle(file: str) -> dict[str, torch.Tensor]:
    """Loads a `.bin` file with `weights_only`, which allows only tensors and plain containers, so no code runs."""
    with open(file, "rb") as opened:
        if opened.read(1) == pickle.PROTO:  # where later files begin as a zip archive
            raise InputError("it is in the format of torch before 1.6, which cannot be loaded safely")
    try:
        return _only_tensors(torch.load(file, "cpu", weights_only=True, mmap=True))
    except pickle.UnpicklingError as error:
        raise InputError("it holds more than tensors, and loading it could run code") from error


def _only_tensors(loaded: Any) -> dict[str, torch.Tensor]:
    if not isinstance(loaded, dict) or not all(isinstance(value, torch.Tensor) for value in loaded.values()):
        raise InputError("it is not a model's tensors by name")
    return loaded


def same_values(first: StoredTensor, second: StoredTensor) -> bool:
    """Returns whether two stored tensors have the same shape and equal entries."""
    if first == second or first.shape != second.shape:
        return first == second
    a, b = first.read().view(-1), second.read().view(-1)
    # Tensors that differ nearly always do so in their first entries, and then the rest is never read.
    return torch.equal(a[:1024], b[:1024]) and torch.equal(a, b)
