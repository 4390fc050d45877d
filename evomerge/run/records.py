"""Finds what a finished run has recorded about one of its merges, or about its model."""

from pathlib import Path
from typing import Any

from evomerge.checkpoint.location import fingerprint_files
from evomerge.checkpoint.tensors import read_json
from evomerge.run.folder import MARKER, RESULT, SEARCHED, read_state


def run_folder_of(path: Path) -> Path | None:
    """Returns the run folder that this is, or whose model or saved merge it is."""
    folders = [path, *path.resolve().parents[: 2 if path.is_file() else 1]] if path.exists() else []
    return next((each for each in folders if (each / MARKER).is_file() and (each / RESULT).is_file()), None)


def summary_of(merge: Path) -> dict[str, Any] | None:
    """Returns result.json as it is for a run's winner or a point of its front, unless that merge has been edited."""
    file = merge / "merge.yaml" if merge.is_dir() else merge
    if (folder := run_folder_of(file)) is None or not (state := read_state(folder)).get("finished"):
        return None
    name, records = file.resolve().relative_to(folder.resolve()).as_posix(), state.get("records", {})
    if any(records.get(each) != fingerprint_files([folder / each]) for each in (name, RESULT)):
        return None
    result = read_json(folder / RESULT)
    points = {point["merge"]: point for stage in result["stages"] for point in stage["pareto"]}
    if name not in points:
        return result
    return result | {key: points[name][key] for key in ("summary", "holdout")} if "summary" in points[name] else None


def searched_keys(folder: Path) -> set[int] | None:
    """Returns the dedup keys of the documents that a run searched on, or None for a run of format 1."""
    return set(read_json(folder / SEARCHED)["keys"]) if (folder / SEARCHED).exists() else None
