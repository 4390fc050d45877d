"""The folder that a search writes. Nothing in it is replaced unless the same recipe put it there."""

import json
import math
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from evomerge.checkpoint.location import fingerprint_files
from evomerge.checkpoint.tensors import read_json
from evomerge.checkpoint.writing import check_unused
from evomerge.errors import InputError, blaming

FORMAT = 1
_MARKER = "run.json"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.model = path, path / "model"
        self._state: dict[str, Any] = {}

    def check(self, recipe: dict[str, Any]) -> None:
        """Refuses a folder that holds anything but a run of this recipe."""
        if not (self.path / _MARKER).exists():
            return check_unused(self.path)
        self._state = read_json(self.path / _MARKER)
        if self._state.get("format") != FORMAT or "recipe" not in self._state:
            raise InputError(f"{self.path} is not a run folder that this evomerge can read; choose another --out")
        if changed := _first_difference(self._state["recipe"], recipe):
            raise InputError(f"{self.path} holds a run of another recipe ({changed} differs); choose another --out")

    @contextmanager
    def claimed(self, recipe: dict[str, Any], sources: dict[str, Any]) -> Iterator[None]:
        with blaming(f"cannot write to {self.path}", OSError):
            self.check(recipe)
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock = FileLock(self.path / ".lock").acquire(blocking=False)
            except Timeout:
                raise InputError(f"another search is running in {self.path}") from None
        with lock:
            if changed := _first_difference(self._state.get("sources", sources), sources):
                raise InputError(f"{self.path} holds a run on other weights ({changed} differs); choose another --out")
            if self.model.exists() and self._state.get("model") != self._model_fingerprint():
                raise InputError(
                    f"{self.model} has changed since the search wrote it; move it, or choose another --out"
                )
            self._save(format=FORMAT, recipe=recipe, sources=sources)
            with (self.path / "history.jsonl").open("w", encoding="utf-8", buffering=1) as self._history:
                yield

    def record(self, line: dict[str, Any]) -> None:
        self._history.write(to_json(line) + "\n")

    def write(self, name: str, text: str) -> None:
        path = self.path / name
        path.parent.mkdir(exist_ok=True)
        draft = path.with_name(f".{path.name}.draft")
        draft.write_text(text, encoding="utf-8")
        os.replace(draft, path)

    def replace_model(self, write: Callable[[Path], None]) -> None:
        fresh = self.path / ".model.new"
        shutil.rmtree(fresh, ignore_errors=True)
        write(fresh)
        shutil.rmtree(self.model, ignore_errors=True)
        self._save(model=self._model_fingerprint(fresh))
        os.replace(fresh, self.model)

    def _model_fingerprint(self, folder: Path | None = None) -> str:
        return fingerprint_files(sorted(file for file in (folder or self.model).rglob("*") if file.is_file()))

    def _save(self, **changes: Any) -> None:
        self._state |= changes
        self.write(_MARKER, to_json(self._state, indent=2) + "\n")


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON: what is not a finite number becomes null."""

    def plain(item: Any) -> Any:
        if hasattr(item, "_asdict") or isinstance(item, dict):
            return {key: plain(each) for key, each in (item if isinstance(item, dict) else item._asdict()).items()}
        if isinstance(item, list | tuple):
            return [plain(each) for each in item]
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(plain(value), indent=indent, ensure_ascii=False)


def _first_difference(old: Any, new: Any, place: str = "") -> str | None:
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if isinstance(old, dict) and isinstance(new, dict):
        found = (_first_difference(old.get(key), new.get(key), f"{place}.{key}") for key in {**old, **new})
        return next(filter(None, found), None)
    return None if old == new else place.lstrip(".")
