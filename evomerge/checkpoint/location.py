"""Where a source lies, pinned so that it can be found again unchanged."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Self

import xxhash
from pydantic import model_validator

from evomerge.errors import InputError
from evomerge.settings import LocalPath, Settings

WEIGHT_FILES = ("model.safetensors", "model-*.safetensors", "adapter_model.safetensors")
CONFIG_FILES = ("config.json", "adapter_config.json", "model.safetensors.index.json")
COMPANION_FILES = (
    "tokenizer*",
    "*.model",
    "*.tiktoken",
    "vocab.*",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.*",
    "generation_config.json",
)
_HASH_PIECE, _READ_SIZE = 256 << 20, 1 << 20


class Location(Settings):
    hub: str | None = None
    revision: str | None = None
    path: LocalPath | None = None
    fingerprint: str | None = None
    base: "Location | None" = None  # an adapter's

    @model_validator(mode="after")
    def _one_place(self) -> Self:
        if (self.hub is None) == (self.path is None):
            raise ValueError("give either 'hub' or 'path'")
        return self

    @classmethod
    def parse(cls, text: str, folder: Path) -> "Location":
        """`text` is a folder, relative to `folder`, or a hub id with an optional @revision."""
        path = folder / Path(text).expanduser()
        hub, _, revision = text.partition("@")
        if path.exists() or text.startswith((".", "/", "~")) or hub.count("/") > 1:
            return cls(path=path)
        return cls(hub=hub, revision=revision or None)

    def __str__(self) -> str:
        return self.hub or str(self.path)

    def fetch(self) -> tuple[Path, "Location"]:
        """The folder that holds the files, and this location pinned to them."""
        if self.path is None:
            folder = _download(str(self.hub), self.revision)
            return folder, self.model_copy(update={"revision": folder.name})
        if not self.path.is_dir():
            raise InputError(f"there is no folder {self.path}")
        fingerprint = fingerprint_files(matching(self.path, WEIGHT_FILES + CONFIG_FILES))
        if self.fingerprint not in (None, fingerprint):
            raise InputError(f"the files in {self.path} are not the ones that this merge was made from")
        return self.path, self.model_copy(update={"fingerprint": fingerprint})


def matching(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    return sorted({file for pattern in patterns for file in folder.glob(pattern) if file.is_file()})


def fingerprint_files(files: list[Path]) -> str:
    pieces = [(file, start) for file in files for start in range(0, file.stat().st_size, _HASH_PIECE)]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return "xxh3:" + xxhash.xxh3_128_hexdigest(b"".join(pool.map(lambda piece: _hash_piece(*piece), pieces)))


def _hash_piece(path: Path, start: int) -> bytes:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        file.seek(start)
        for _ in range(_HASH_PIECE // _READ_SIZE):
            digest.update(file.read(_READ_SIZE))
    return digest.digest()


def _download(repository: str, revision: str | None) -> Path:
    from huggingface_hub import errors, snapshot_download

    wanted = list(WEIGHT_FILES + CONFIG_FILES + COMPANION_FILES)
    try:
        return Path(snapshot_download(repository, revision=revision, allow_patterns=wanted, ignore_patterns="*/*"))
    except errors.GatedRepoError as error:
        raise InputError(f"{repository} is gated: accept its terms on the Hub, then run `hf auth login`") from error
    except errors.RevisionNotFoundError as error:
        raise InputError(f"{repository} has no revision '{revision}'") from error
    except (OSError, ValueError) as error:
        cause = str(error).strip().splitlines()[0]
        raise InputError(f"'{repository}' is not a folder, and the Hub did not provide it ({cause})") from error
