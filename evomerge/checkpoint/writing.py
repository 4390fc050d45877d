"""Writes a standard transformers checkpoint, one tensor at a time."""

import json
import math
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from evomerge.atomic import atomic_path
from evomerge.checkpoint.aux_files import write_files
from evomerge.checkpoint.tensors import FLOATS
from evomerge.errors import InputError

SHARD_BYTES = 5 * 10**9
_SOURCE_ONLY_KEYS = ("dtype", "torch_dtype", "_name_or_path", "name_or_path", "auto_map")
Headers = dict[str, tuple[tuple[int, ...], torch.dtype]]  # each tensor's shape and dtype, by name


def write_checkpoint(
    folder: Path,
    headers: Headers,
    dtype: torch.dtype,
    compute: Callable[[str], torch.Tensor],
    config: dict[str, Any],
    aux_files: Mapping[str, bytes],
) -> None:
    """Writes safetensors shards, the config and the auxiliary files, which appear in `folder` only when complete.

    `compute` is called for one tensor name at a time, so the whole model is never in memory.
    """
    sizes = {name: math.prod(shape) * own_dtype.itemsize for name, (shape, own_dtype) in headers.items()}
    check_disk_space(folder, sum(sizes.values()))
    shards = _split(sizes)
    files = [f"model-{number + 1:05}-of-{len(shards):05}.safetensors" for number in range(len(shards))]
    with new_folder(folder) as draft:
        for file, names in zip(files if len(shards) > 1 else ["model.safetensors"], shards, strict=True):
            _write_shard(draft / file, {name: headers[name] for name in names}, compute)
        if len(shards) > 1:
            where = {name: file for file, names in zip(files, shards, strict=True) for name in names}
            index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": where}
            (draft / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")
        config = _without_origin(config) | {"dtype": str(dtype).removeprefix("torch.")}
        (draft / "config.json").write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")
        write_files(draft, aux_files)


def _without_origin(config: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in config.items() if key not in _SOURCE_ONLY_KEYS}
    return {key: _without_origin(value) if isinstance(value, dict) else value for key, value in kept.items()}


def check_disk_space(folder: Path, needed: int) -> None:
    """Raises if the disk that `folder` is or will be on has fewer than `needed` bytes free."""
    existing = next(place for place in (folder.resolve(), *folder.resolve().parents) if place.exists())
    if (free := shutil.disk_usage(existing).free) < needed:
        raise InputError(f"the model needs {needed / 1e9:.1f} GB, but {existing} has {free / 1e9:.1f} GB free")


def check_unused(folder: Path) -> None:
    """Raises unless `folder` is an empty folder or does not exist. A dangling link is refused too."""
    if os.path.islink(folder) and not os.path.exists(folder):
        raise InputError(f"{folder} is a link that leads nowhere; choose another --out")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} already exists and is not empty; choose another --out")


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Yields an empty folder, whose files appear in `folder` once all are written. `folder` must be empty or absent."""
    check_unused(folder)
    with atomic_path(folder) as draft:
        draft.mkdir()
        yield draft


def _split(sizes: dict[str, int]) -> list[list[str]]:
    shards: list[list[str]] = [[]]
    filled = 0
    for name, size in sizes.items():
        if filled and filled + size > SHARD_BYTES:
            shards.append([])
            filled = 0
        shards[-1].append(name)
        filled += size
    return shards


def _write_shard(path: Path, headers: Headers, compute: Callable[[str], torch.Tensor]) -> None:
    # The safetensors library wants every tensor of a file in memory at once, so we write the header ourselves.
    labels = {dtype: label for label, dtype in FLOATS.items()}
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, (shape, dtype) in headers.items():
        start, end = end, end + math.prod(shape) * dtype.itemsize
        header[name] = {"dtype": labels[dtype], "shape": shape, "data_offsets": [start, end]}
    encoded = json.dumps(header, separators=(",", ":")).encode()
    encoded += b" " * (-len(encoded) % 64 + 56)  # the data then starts on a cache line
    with path.open("wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        for name in headers:
            file.write(compute(name).cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
