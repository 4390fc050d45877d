"""The folder that a search writes. Nothing in it is replaced unless the same recipe, budgets aside, put it there."""

import math
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from evomerge.checkpoint.location import fingerprint_files
from evomerge.checkpoint.tensors import read_json
from evomerge.checkpoint.writing import check_unused
from evomerge.errors import InputError, blaming
from evomerge.evolve.history import History, to_json
from evomerge.memo import Memo
from evomerge.merge.description import Merge

FORMAT = 1
CANDIDATES, STEPS = "history.jsonl", "warm_start.jsonl"
_MARKER = "run.json"
_BUDGETS = re.compile(r"(\.stages\.\d+)?\.(candidates|minutes)")
# A project may move to another machine or folder: what these paths hold is pinned by its content.
_PATHS = re.compile(r"\.base(\..*)?|\.models\..*|.*\.(task_path|data|reward|start|holdout\.\d+)")
_SECONDS_BETWEEN_BESTS = 5


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.model = path, path / "model"
        self._state: dict[str, Any] = {}
        self._best_kept_at = -math.inf
        self._histories = {name: History(path / name) for name in (CANDIDATES, STEPS)}

    @property
    def began(self) -> datetime:
        """When the first run here did. Prompts that tell the date keep this one, so that a later run can resume."""
        return datetime.fromisoformat(self._state.setdefault("began", datetime.now().isoformat()))

    def check(self, recipe: dict[str, Any]) -> None:
        """Refuses a folder that holds anything but a run of this recipe."""
        if not (self.path / _MARKER).exists():
            # A search that was killed at once has left only these.
            is_bare = self.path.is_dir() and set(self.path.iterdir()) <= {self.path / ".lock", *self._drafts()}
            return None if is_bare else check_unused(self.path)
        self._state = read_state(self.path)
        if changed := _first_difference(self._state["recipe"], recipe):
            raise InputError(f"{self.path} holds a run of another recipe ({changed} differs); choose another --out")

    @contextmanager
    def claimed(self, recipe: dict[str, Any], inputs: dict[str, Any]) -> Iterator[Memo]:
        """`inputs` pins the weights and the documents. Yields what earlier runs in this folder have finished."""
        with self.writing():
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
            with self.writing():
                for draft in self._drafts():
                    draft.unlink(missing_ok=True)
                self._save(format=FORMAT, recipe=recipe, inputs=inputs)
                (self.path / CANDIDATES).touch()
            with closing(Memo(self.path / "state.sqlite")) as memo:
                yield memo

    def writing(self) -> AbstractContextManager[None]:
        return blaming(f"cannot write to {self.path}", OSError)

    def record(self, history: str, line: dict[str, Any]) -> bool:
        """Returns whether the line is new, and not one that an earlier run wrote."""
        with self.writing():
            if (is_new := self._histories[history].add(line)) and self._state.get("finished"):
                self._save(finished=False)
        return is_new

    def keep_best(self, merge: Callable[[], Merge]) -> None:
        if time.monotonic() - self._best_kept_at >= _SECONDS_BETWEEN_BESTS:
            with self.writing():
                write_whole(self.path / "merge.yaml", merge().to_yaml())
            self._best_kept_at = time.monotonic()

    def finish(self, files: Mapping[str, str], write_model: Callable[[Path], None]) -> None:
        with self.writing():
            for history in self._histories.values():
                history.finish()
            for name, text in files.items():
                write_whole(self.path / name, text)
            self._replace_model(write_model)

    def _replace_model(self, write: Callable[[Path], None]) -> None:
        scratch = self.path / ".scratch"
        shutil.rmtree(scratch, ignore_errors=True)
        write(scratch / "new")
        for file in (scratch / "new").iterdir():
            _flush(file)
        if self.model.exists():
            os.replace(self.model, scratch / "old")
        self._save(model=self._model_fingerprint(scratch / "new"), finished=True)
        os.replace(scratch / "new", self.model)
        shutil.rmtree(scratch)

    def _drafts(self) -> list[Path]:
        return [draft for pattern in (".*.draft", "pareto/.*.draft") for draft in self.path.glob(pattern)]

    def _model_fingerprint(self, folder: Path | None = None) -> str:
        return fingerprint_files(sorted(file for file in (folder or self.model).rglob("*") if file.is_file()))

    def _save(self, **changes: Any) -> None:
        self._state |= changes
        write_whole(self.path / _MARKER, to_json(self._state, indent=2) + "\n")


def write_whole(path: Path, text: str) -> None:
    """Even after a loss of power, the file is the old one or the new one."""
    path.parent.mkdir(exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}.draft")  # `evomerge report` may be writing too
    try:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")
        _flush(draft)
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def read_state(folder: Path) -> dict[str, Any]:
    state = read_json(folder / _MARKER) if (folder / _MARKER).exists() else {}
    if state.get("format") != FORMAT or "recipe" not in state:
        raise InputError(f"{folder} is not a run folder that this evomerge can read")
    return state


def _flush(path: Path) -> None:
    with path.open("ab") as file:
        os.fsync(file.fileno())


def _first_difference(old: Any, new: Any, place: str = "") -> str | None:
    are_paths = all(isinstance(each, str) and os.path.isabs(each) for each in (old, new))
    if _BUDGETS.fullmatch(place) or (are_paths and _PATHS.fullmatch(place)):
        return None
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if isinstance(old, dict) and isinstance(new, dict):
        found = (_first_difference(old.get(key), new.get(key), f"{place}.{key}") for key in {**old, **new})
        return next(filter(None, found), None)
    return None if old == new else place.lstrip(".")
