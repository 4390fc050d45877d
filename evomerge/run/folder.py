"""Manages the folder that a search writes. Only the same search may resume in it, and a finished run is never lost."""

import json
import logging
import math
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from evomerge.atomic import TEMPORARY_GLOB, atomic_path, write_atomically
from evomerge.checkpoint.location import files_matching, fingerprint_files
from evomerge.checkpoint.tensors import read_json
from evomerge.checkpoint.writing import check_unused, new_folder
from evomerge.errors import InputError, error_context
from evomerge.merge.saved import FACTORS_FOLDER, SavedMerge
from evomerge.optimize.stage import BUDGET_KEYS
from evomerge.run.history import History, to_json
from evomerge.runtime.sqlite_cache import SqliteCache

log = logging.getLogger(__name__)

FORMAT = 2
CANDIDATES, STEPS, RESULT = "history.jsonl", "warm_start.jsonl", "result.json"
PROGRESS, SEARCHED = "progress.jsonl", "searched.json"
MARKER, _CACHE, _EARLIER = "run.json", "state.sqlite", "earlier"  # the second is the store of `ResultCache`
_FACTORS = (f"{FACTORS_FOLDER}/*.safetensors", f"pareto/{FACTORS_FOLDER}/*.safetensors")
_RECORDS = (CANDIDATES, STEPS, PROGRESS, RESULT, SEARCHED, "merge.yaml", "pareto/*.yaml", *_FACTORS)
_NEWER_KEYS = ("fit", "keep_chat", "paper_start")  # than format 1
_SECONDS_BETWEEN_BESTS = 5
_MAX_SAVING_TIME_SHARE = 0.02


class RunFolder:
    """Locks and writes a run folder: its state, histories, result cache, best merge and final model."""

    def __init__(self, path: Path) -> None:
        self.path, self.model = path, path / "model"
        self._state: dict[str, Any] = {}
        self._next_best_at = -math.inf
        self._histories = {name: History(path / name) for name in (CANDIDATES, STEPS, PROGRESS)}

    @property
    def began(self) -> datetime:
        """Returns when the first run here began. Prompts that hold the date use it, so that a later run can resume."""
        return datetime.fromisoformat(self._state.setdefault("began", datetime.now().isoformat()))

    @property
    def start(self) -> Path | None:
        """Returns the best merge of an earlier run of format 1, from which this one goes on."""
        return self.path / self._state["start"] if "start" in self._state else None

    def check(self) -> None:
        """Loads the state of the run in the folder, and refuses a folder that holds anything but a run."""
        if (self.path / MARKER).exists():
            self._state = read_state(self.path)
            return
        # A search that was killed at its start leaves only these, and a cache copied from another run is valid.
        harmless = {self.path / ".lock", *self.path.glob(f"{_CACHE}*"), *self._drafts()}
        if not (self.path.is_dir() and set(self.path.iterdir()) <= harmless):
            check_unused(self.path)

    @contextmanager
    def locked(self, recipe: dict[str, Any], fingerprints: dict[str, Any]) -> Iterator[None]:
        """Locks the folder, and refuses it if it holds the work of a search with other fingerprints."""
        with self.writing():
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock = FileLock(self.path / ".lock").acquire(blocking=False)
            except Timeout:
                raise InputError(f"another search is running in {self.path}") from None
        with lock:
            self.check()
            self._recipe, self._fingerprints = recipe, json.loads(to_json(fingerprints))
            if self._has_work() and (changed := self._what_changed()):
                raise InputError(
                    f"{self.path} holds a run of another recipe, or on other weights or documents ({changed} differs). "
                    f"Choose another --out; a copy of {_CACHE} in it saves the work that both runs share"
                )
            if self.model.exists() and self._model_fingerprint() not in map(
                self._state.get, ("model", "earlier_model")
            ):
                raise InputError(
                    f"{self.model} has changed since the search wrote it; move it, or choose another --out"
                )
            yield

    def finished_result(self) -> dict[str, Any] | None:
        """Returns the result if this search has finished here with the same budgets, and nothing is damaged."""
        state = self._state
        if not state.get("finished") or _budgets(state["recipe"]) != _budgets(self._recipe):
            return None
        records = self._record_fingerprints()
        is_whole = state["records"] == records if state["format"] == FORMAT else RESULT in records
        return read_json(self.path / RESULT) if is_whole and self.model.exists() else None

    @contextmanager
    def running(self) -> Iterator[SqliteCache]:
        """Marks the run as unfinished, and yields the result cache that earlier runs here have filled.

        The records of a finished run, or of one in an older format, are first copied to earlier/.
        """
        with self.writing():
            for draft in self._drafts():
                shutil.rmtree(draft, ignore_errors=True)
            if self._has_work() and (self._state.get("finished") or self._state["format"] != FORMAT):
                copy = self._keep_a_copy()
                if self._state["format"] != FORMAT and (copy / "merge.yaml").exists():
                    self._state["start"] = (copy / "merge.yaml").relative_to(self.path).as_posix()
            self._state.pop("inputs", None)
            self._save(format=FORMAT, recipe=self._recipe, fingerprints=self._fingerprints, finished=False)
            (self.path / CANDIDATES).touch()
        with closing(SqliteCache(self.path / _CACHE)) as cache:
            yield cache

    def _has_work(self) -> bool:
        histories = (self.path / name for name in (CANDIDATES, STEPS))
        return "model" in self._state or any(file.exists() and file.stat().st_size for file in histories)

    def _what_changed(self) -> str | None:
        if self._state["format"] == FORMAT:
            return _first_difference(self._state.get("fingerprints"), self._fingerprints)
        # Format 1 holds the recipe with its paths, and fingerprints of the models.
        old = self._state["recipe"] | {"models": self._state["inputs"]["models"]}
        return _first_difference(*map(_without_paths, (old, self._recipe | {"models": self._fingerprints["models"]})))

    def _keep_a_copy(self) -> Path:
        """Copies the run to earlier/<number> without its model, which `apply` can build again."""
        taken = [int(each.name) for each in self.path.glob(f"{_EARLIER}/*") if each.name.isdecimal()]
        copy = self.path / _EARLIER / str(max(taken, default=0) + 1)
        with new_folder(copy) as draft:
            for file in files_matching(self.path, (*_RECORDS, MARKER, "report.html")):
                (target := draft / file.relative_to(self.path)).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, target)
        log.info("The run that was in %s is kept in %s.", self.path, copy)
        return copy

    def _record_fingerprints(self) -> dict[str, str]:
        files = files_matching(self.path, _RECORDS)
        return {file.relative_to(self.path).as_posix(): fingerprint_files([file]) for file in files}

    def writing(self) -> AbstractContextManager[None]:
        """Returns a context that reports an `OSError` as an `InputError` which names this folder."""
        return error_context(f"cannot write to {self.path}", OSError)

    def record(self, history: str, line: dict[str, Any]) -> bool:
        """Adds a line to the named history, and returns whether it is new rather than replayed from an earlier run."""
        with self.writing():
            return self._histories[history].add(line)

    def save_best(self, merge: Callable[[], SavedMerge]) -> None:
        """Saves the best merge so far, at most every few seconds, and more rarely if its factors are large.

        Nothing is saved while a resumed run repeats cached work, because the merge on disk is then more recent.
        """
        is_due = (began := time.monotonic()) >= self._next_best_at
        if is_due and not any(history.is_replaying() for history in self._histories.values()):
            with self.writing():
                self._replace_files(merge().files(), _FACTORS[:1])
            pause = (time.monotonic() - began) / _MAX_SAVING_TIME_SHARE
            self._next_best_at = time.monotonic() + max(_SECONDS_BETWEEN_BESTS, pause)

    def finish(self, files: Mapping[str, bytes], write_model: Callable[[Path], None]) -> None:
        """Writes the model and the result files, and marks the run as finished."""
        with self.writing():
            for history in self._histories.values():
                history.finish()
            self._replace_model(write_model)
            self._replace_files(files, ("pareto/*.yaml", *_FACTORS))
            self._save(records=self._record_fingerprints(), finished=True)

    def _replace_files(self, files: Mapping[str, bytes], outdated: tuple[str, ...]) -> None:
        """Writes the files in order, and then removes any other that matches one of the patterns."""
        for name, content in files.items():
            write_atomically(self.path / name, content)
        for stale in set(files_matching(self.path, outdated)) - {self.path / name for name in files}:
            stale.unlink()

    def _replace_model(self, write: Callable[[Path], None]) -> None:
        with atomic_path(self.model, durable=True) as draft:
            write(draft)
            # Record the old and the new model, so that a run killed during the swap recognises either as its own.
            earlier = self._model_fingerprint() if self.model.exists() else None
            self._save(model=self._model_fingerprint(draft), earlier_model=earlier)

    def _drafts(self) -> list[Path]:
        return [
            draft
            for folder in ("", "pareto", FACTORS_FOLDER, _EARLIER)
            for draft in (self.path / folder).glob(TEMPORARY_GLOB)
        ]

    def _model_fingerprint(self, folder: Path | None = None) -> str:
        return fingerprint_files(sorted(file for file in (folder or self.model).rglob("*") if file.is_file()))

    def _save(self, **changes: Any) -> None:
        self._state |= changes
        write_atomically(self.path / MARKER, to_json(self._state, indent=2) + "\n")


def read_state(folder: Path) -> dict[str, Any]:
    """Returns the content of run.json, and raises `InputError` if it is missing or of an unknown format."""
    state = read_json(folder / MARKER) if (folder / MARKER).exists() else {}
    if state.get("format") not in range(1, FORMAT + 1) or "recipe" not in state:
        raise InputError(f"{folder} is not a run folder that this evomerge can read")
    return state


def _budgets(recipe: dict[str, Any]) -> list[Any]:
    return [[*map(part.get, BUDGET_KEYS)] for part in (recipe, *recipe["stages"])]


def _without_paths(value: Any) -> Any:
    """Returns the value without its paths and budgets. A reward keeps the name of its function."""
    if isinstance(value, dict):
        return {key: _without_paths(value[key]) for key in value if key not in ("path", *BUDGET_KEYS, *_NEWER_KEYS)}
    if isinstance(value, list):
        return [_without_paths(each) for each in value]
    return value.partition(".py:")[2] if isinstance(value, str) and value.startswith(("/", "../")) else value


def _first_difference(old: Any, new: Any, place: str = "") -> str | None:
    """Returns the dotted keys of the first value that differs, or None if there is none."""
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if isinstance(old, dict) and isinstance(new, dict):
        found = (_first_difference(old.get(key), new.get(key), f"{place}.{key}") for key in {**old, **new})
        return next(filter(None, found), None)
    return None if old == new else place.lstrip(".")
