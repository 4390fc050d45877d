"""Writes files and folders atomically, so that they appear whole or not at all."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

TEMPORARY_GLOB = ".*.draft-*"  # matches the temporary folders that a killed process may leave behind


@contextmanager
def atomic_path(target: Path, durable: bool = False) -> Iterator[Path]:
    """Yields a path at which to create a file or a folder, which then takes the target's place.

    If `durable`, the data is on disk before that, so that it outlasts a loss of power.
    """
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    # An empty folder that is a mounted volume, or whose parent is read-only, cannot be replaced: it is filled instead.
    may_replace = os.access(target.parent, os.W_OK, effective_ids=os.access in os.supports_effective_ids)
    fill_in_place = target.is_dir() and not any(target.iterdir()) and (os.path.ismount(target) or not may_replace)
    with tempfile.TemporaryDirectory(
        prefix=f".{target.name}.draft-", dir=target if fill_in_place else target.parent
    ) as scratch:
        yield (draft := Path(scratch, "new"))
        if durable:
            for file in filter(Path.is_file, [draft, *draft.rglob("*")]):
                with file.open("ab") as opened:
                    os.fsync(opened.fileno())
        if fill_in_place:
            for each in list(draft.iterdir()):
                os.replace(each, target / each.name)
            return
        old = Path(scratch, "old")
        try:
            if target.is_dir():
                os.replace(target, old)
            os.replace(draft, target)
        finally:
            if old.exists() and not target.exists():  # or it would be deleted with the temporary folder
                os.replace(old, target)


def write_atomically(path: Path, content: str | bytes) -> None:
    """Writes a file so that, even after a loss of power, it is the old one or the new one."""
    with atomic_path(path, durable=True) as draft:
        draft.write_bytes(content.encode(errors="backslashreplace") if isinstance(content, str) else content)
