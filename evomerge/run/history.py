"""Reads and writes the JSON Lines histories of a search."""

import json
import math
from contextlib import suppress
from pathlib import Path
from typing import Any


class History:
    """Appends to a JSON Lines file whose lines a resumed search produces again. Nothing is resumed from it.

    Lines that match those of the earlier run stay in place, so that replaying loses none of them.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._end = path, 0

    def add(self, line: dict[str, Any]) -> bool:
        """Adds a line, and returns whether it is new. If it differs from the old line here, the rest is dropped."""
        text = f"{to_json(line)}\n".encode()
        with self._path.open("a+b", buffering=0) as file:
            file.seek(self._end)
            if is_new := file.read(len(text)) != text:
                file.truncate(self._end)
                if file.write(text) != len(text):
                    file.truncate(self._end)
                    raise OSError("No space left on device")
        self._end += len(text)
        return is_new

    def is_replaying(self) -> bool:
        """Returns whether the file holds lines of an earlier run that this one has not yet reached."""
        return self._path.exists() and self._path.stat().st_size > self._end

    def finish(self) -> None:
        """Drops the lines of an earlier run that this one did not reach."""
        with self._path.open("ab") as file:
            file.truncate(self._end)


def read_lines(path: Path) -> list[dict[str, Any]]:
    """Returns the lines that are whole and undamaged."""
    lines = []
    for line in path.read_bytes().split(b"\n")[:-1] if path.exists() else []:
        with suppress(ValueError):
            lines.append(json.loads(line))
    return lines


def to_json(value: Any, indent: int | None = None) -> str:
    """Returns the value as strict JSON, in which NaN and infinities become null and named tuples become objects."""

    def plain(item: Any) -> Any:
        if hasattr(item, "_asdict") or isinstance(item, dict):
            return {key: plain(each) for key, each in (item if isinstance(item, dict) else item._asdict()).items()}
        if isinstance(item, list | tuple):
            return [plain(each) for each in item]
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(plain(value), indent=indent, ensure_ascii=False)
