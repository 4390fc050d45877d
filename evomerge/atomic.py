"""Writing a file or a folder so that it appears whole or not at all."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

DRAFTS = ".*.draft-*"  # what a killed process may leave beside its target


@contextmanager
def atomic_path(target: Path, durable: bool = False) -> Iterator[Path]:
    """Yields a path at which to create a file or a folder, which then takes the target's place.

    If `durable`, the data is on disk before that, so that it outlasts a loss of power.
    """
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    # An empty folder cannot be replaced if it is a mounted volume, or if its parent is read-only. It is filled.
    may_replace = os.access(target.parent, os.W_OK, effective_ids=os.access in os.supports_effective_ids)
    is_filled = target.is_dir() and not any(target.iterdir()) and (os.path.ismount(target) or not may_replace)
    with tempfile.TemporaryDirectory(
        prefix=f".{target.name}.draft-", dir=target if is_filled else target.parent
    ) as home:
        yield (draft := Path(home, "new"))
        if durable:
            for file in filter(Path.is_file, [draft, *draft.rglob("*")]):
                with file.open("ab") as opened:
                    os.fsync(opened.fileno())
        if is_filled:
            for each in list(draft.iterdir()):
                os.replace(each, target / each.name)
            return
        if target.is_dir():
            os.replace(target, Path(home, "old"))
        os.replace(draft, target)


def write_text_atomically(path: Path, text: str) -> None:
    """Writes a text so that, even after a loss of power, the file is the old one or the new one."""
    with atomic_path(path, durable=True) as draft:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")
