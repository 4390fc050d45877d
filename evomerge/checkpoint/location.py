"""Locates a source on the Hub or on disk, and pins it so that the same files can be found again."""

import os
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

import xxhash
from pydantic import model_validator

from evomerge.checkpoint.aux_files import AUX_FILES
from evomerge.config.settings import LocalPath, Settings
from evomerge.errors import InputError, first_line

_SAFE_WEIGHTS = ("model.safetensors*", "model-*.safetensors", "adapter_model.safetensors")
_PICKLED_WEIGHTS = ("pytorch_model.bin*", "pytorch_model-*.bin", "adapter_model.bin")
_NESTED_WEIGHTS = ["*/*.safetensors*", "*/*.bin*"]
_CONFIGS, _CARD = ("config.json", "adapter_config.json"), "README.md"
_SETTINGS = (*_CONFIGS, *AUX_FILES)
# Saved merges hold fingerprints over these, so the patterns are part of their format.
_FINGERPRINTED = (
    *_CONFIGS, "tokenizer*", "*.model", "*.tiktoken", "vocab.*", "merges.txt", "added_tokens.json",
    "special_tokens_map.json", "*processor_config.json", "chat_template.*", "generation_config.json",
)  # fmt: skip
_HASH_PIECE, _READ_SIZE = 256 << 20, 1 << 20
Stamp = tuple[int, int, int] | None  # a file's size, mtime and ctime; None if it is missing


class Location(Settings):
    """Names a model by a Hub id and revision, or by a local folder and the fingerprint of its files."""

    hub: str | None = None
    revision: str | None = None
    path: LocalPath | None = None
    fingerprint: str | None = None
    base: "Location | None" = None  # the base model, if this is an adapter

    @model_validator(mode="after")
    def _one_place(self) -> Self:
        if (self.hub is None) == (self.path is None):
            raise ValueError("give either 'hub' or 'path'")
        return self

    @classmethod
    def parse(cls, text: str, folder: Path) -> "Location":
        """Parses a folder path, which is relative to `folder`, or a Hub id with an optional @revision."""
        path = folder / Path(text).expanduser()
        hub, _, revision = text.partition("@")
        if path.exists() or text.startswith((".", "/", "~")) or hub.count("/") > 1:
            return cls(path=path)
        return cls(hub=hub, revision=revision or None)

    @classmethod
    def named_by(cls, folder: Path, text: str) -> "Location":
        """Returns the model that a config in this folder names. It may have been written on another machine."""
        if cached := re.search(r"models--([^/\\]+?)--([^/\\]+)[/\\]snapshots[/\\](\w+)", text):
            return cls(hub=f"{cached[1]}/{cached[2]}", revision=cached[3])
        # A relative path starts where the training ran, which is usually above the folder that it wrote.
        homes = (home for home in (folder, *folder.parents) if (home / text / "config.json").is_file())
        return cls.parse(text, next((home for home in homes if (home / text).resolve() != folder), folder))

    def __str__(self) -> str:
        return self.hub or str(self.path)

    def as_written(self) -> str | dict[str, Any]:
        """Returns this location in the form in which a recipe gives it."""
        named = f"{self}@{self.revision}" if self.revision else str(self)
        return {"adapter": named, "base": self.base.as_written()} if self.base else named

    def fetch(self) -> tuple[Path, "Location"]:
        """Downloads the files if needed, and returns their folder and this location pinned to them."""
        if self.path is None:
            folder = _download(str(self.hub), self.revision, (*_SAFE_WEIGHTS, *_SETTINGS))
            self.model_copy(update={"revision": folder.name})._fetch_card()
            if not files_matching(folder, _SAFE_WEIGHTS):
                _download(str(self.hub), folder.name, _PICKLED_WEIGHTS)
            return folder, self.model_copy(update={"revision": folder.name})
        self.fetch_configs()
        weights = files_matching(self.path, _SAFE_WEIGHTS) or files_matching(self.path, _PICKLED_WEIGHTS)
        fingerprint = fingerprint_files(weights + files_matching(self.path, _FINGERPRINTED))
        if self.fingerprint not in (None, fingerprint):
            raise InputError(f"the files in {self.path} are not the ones that this merge was made from")
        return self.path, self.model_copy(update={"fingerprint": fingerprint})

    def fetch_configs(self) -> Path:
        """Returns a folder with the configs, without downloading any weights."""
        if self.path is not None and not self.path.is_dir():
            raise InputError(f"there is no folder {self.path}")
        return self.path or _download(str(self.hub), self.revision, _CONFIGS)

    def fetch_metadata(self) -> Path:
        """Returns a folder with the configs and, if it can be had, the model card."""
        folder = self.fetch_configs()
        self._fetch_card()
        return folder

    def _fetch_card(self) -> None:
        if self.hub:
            with suppress(InputError):  # a cache that `from_pretrained` filled has none
                _download(self.hub, self.revision, (_CARD,))


def short_names(locations: Iterable[Location], taken: Iterable[str] = ()) -> list[str]:
    """Returns a unique name for each location, made from the last part of its id or path and not in `taken`."""
    names, used = [], set(taken)
    for location in locations:
        stem = re.sub(r"[^\w.-]", "_", Path(str(location)).name) or "model"
        names.append(
            next(name for name in (stem, *(f"{stem}-{n}" for n in range(2, len(used) + 3))) if name not in used)
        )
        used.add(names[-1])
    return names


def files_matching(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    """Returns the files in a folder that match any of the glob patterns, sorted."""
    return sorted({file for pattern in patterns for file in folder.glob(pattern) if file.is_file()})


def file_stamp(file: Path) -> Stamp:
    """Returns a file's size, mtime and ctime, which change when it is written or replaced, or None if it is gone."""
    with suppress(OSError):
        status = file.stat()
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return None


def weight_stamps(folder: Path) -> dict[Path, Stamp]:
    """Returns the stamp of each weight file in a folder."""
    return {
        file: file_stamp(file)
        for file in files_matching(folder, _SAFE_WEIGHTS) or files_matching(folder, _PICKLED_WEIGHTS)
    }


def fingerprint_files(files: list[Path]) -> str:
    """Returns an xxh3 hash of the files' contents, cached for as long as their sizes and ctimes stay the same."""
    return _fingerprint(tuple((file, file.stat().st_size, file.stat().st_ctime_ns) for file in files))


@lru_cache(maxsize=64)
def _fingerprint(files: tuple[tuple[Path, int, int], ...]) -> str:
    pieces = [(file, start) for file, size, _ in files for start in range(0, size, _HASH_PIECE)]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return "xxh3:" + xxhash.xxh3_128_hexdigest(b"".join(pool.map(lambda piece: _hash_piece(*piece), pieces)))


def _hash_piece(path: Path, start: int) -> bytes:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        file.seek(start)
        for _ in range(_HASH_PIECE // _READ_SIZE):
            digest.update(file.read(_READ_SIZE))
    return digest.digest()


def _download(repository: str, revision: str | None, wanted: tuple[str, ...]) -> Path:
    from huggingface_hub import errors, snapshot_download

    from evomerge.checkpoint.download_progress import logging_tqdm

    patterns: dict[str, Any] = {"allow_patterns": [*wanted], "ignore_patterns": _NESTED_WEIGHTS}
    try:
        return Path(snapshot_download(repository, revision=revision, tqdm_class=logging_tqdm(repository), **patterns))
    except errors.GatedRepoError as error:
        raise InputError(f"{repository} is gated: accept its terms on the Hub, then run `hf auth login`") from error
    except errors.RevisionNotFoundError as error:
        raise InputError(f"{repository} has no revision '{revision}'") from error
    except (OSError, ValueError) as error:
        raise InputError(
            f"'{repository}' is not a folder, and the Hub did not provide it ({first_line(error)})"
        ) from error
    except Exception as error:  # its HTTP library's, once huggingface_hub has used up its retries
        raise InputError(f"the download of {repository} failed ({first_line(error)}); run the command again") from error
