"""The folder that a search writes. Nothing in it is replaced unless the same recipe, budgets aside, put it there."""

import json
import math
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from evomerge.checkpoint.location import fingerprint_files
from evomerge.checkpoint.tensors import read_json
from evomerge.checkpoint.writing import check_unused
from evomerge.errors import InputError, blaming
from evomerge.memo import Memo
from evomerge.merge.description import Merge

FORMAT = 1
_MARKER = "run.json"
_BUDGETS = re.compile(r"(\.stages\.\d+)?\.(candidates|minutes)")
_SECONDS_BETWEEN_BESTS = 5


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.model = path, path / "model"
        self._state: dict[str, Any] = {}
        self._best_kept_at = -math.inf

    def check(self, recipe: dict[str, Any]) -> None:
        """Refuses a folder that holds anything but a run of this recipe."""
        if not (self.path / _MARKER).exists():
            # A search that was killed at once has left only these.
            is_bare = self.path.is_dir() and {file.name for file in self.path.iterdir()} <= {
                ".lock",
                f".{_MARKER}.draft",
            }
            return None if is_bare else check_unused(self.path)
        self._state = read_json(self.path / _MARKER)
        if self._state.get("format") != FORMAT or "recipe" not in self._state:
            raise InputError(f"{self.path} is not a run folder that this evomerge can read; choose another --out")
        if changed := _first_difference(self._state["recipe"], recipe):
            raise InputError(f"{self.path} holds a run of another recipe ({changed} differs); choose another --out")

    @contextmanager
    def claimed(self, recipe: dict[str, Any], inputs: dict[str, Any]) -> Iterator[Memo]:
        """`inputs` pins the weights and the documents. Yields what earlier runs in this folder have finished."""
        with blaming(f"cannot write to {self.path}", OSError):
            self.check(recipe)
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock = FileLock(self.path / ".lock").acquire(blocking=False)
            except Timeout:
                raise InputError(f"another search is running in {self.path}") from None
        with lock:
            if changed := _first_difference(self._state.get("inputs", inputs), inputs):
                raise InputError(
                    f"{self.path} holds a run on other weights or documents ({changed} differs); choose another --out"
                )
            if self.model.exists() and self._state.get("model") != self._model_fingerprint():
                raise InputError(
                    f"{self.model} has changed since the search wrote it; move it, or choose another --out"
                )
            with blaming(f"cannot write to {self.path}", OSError):
                self._save(format=FORMAT, recipe=recipe, inputs=inputs)
                self.write("history.jsonl", "")  # a resumed search writes its lines again
            with closing(Memo(self.path / "state.sqlite")) as memo:
                yield memo

    def record(self, line: dict[str, Any]) -> None:
        with blaming(f"cannot write to {self.path}", OSError), (self.path / "history.jsonl").open("ab") as history:
            history.write(f"{to_json(line)}\n".encode())

    def keep_best(self, merge: Callable[[], Merge]) -> None:
        if time.monotonic() - self._best_kept_at >= _SECONDS_BETWEEN_BESTS:
            with blaming(f"cannot write to {self.path}", OSError):
                self.write("merge.yaml", merge().to_yaml())
            self._best_kept_at = time.monotonic()

    def write(self, name: str, text: str) -> None:
        path = self.path / name
        path.parent.mkdir(exist_ok=True)
        draft = path.with_name(f".{path.name}.draft")
        draft.write_text(text, encoding="utf-8")
        os.replace(draft, path)

    def replace_model(self, write: Callable[[Path], None]) -> None:
        scratch = self.path / ".scratch"
        shutil.rmtree(scratch, ignore_errors=True)
        write(scratch / "new")
        if self.model.exists():
            os.replace(self.model, scratch / "old")
        self._save(model=self._model_fingerprint(scratch / "new"))
        os.replace(scratch / "new", self.model)
        shutil.rmtree(scratch)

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
    if _BUDGETS.fullmatch(place):
        return None
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if isinstance(old, dict) and isinstance(new, dict):
        found = (_first_difference(old.get(key), new.get(key), f"{place}.{key}") for key in {**old, **new})
        return next(filter(None, found), None)
    return None if old == new else place.lstrip(".")
