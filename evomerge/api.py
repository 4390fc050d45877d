"""Defines the Python interface. Each function imports lazily, so that `import evomerge` is instant."""

import os
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from evomerge.errors import InputError
from evomerge.logs import logging_to_stderr
from evomerge.results import Applied, Generation, Run
from evomerge.runtime.options import Options, in_bytes

AnyPath = str | os.PathLike[str]
MAX_ERROR = 0.1


def search(
    recipe: AnyPath | Mapping[str, Any],
    out: AnyPath | None = None,
    *,
    device: str | None = None,
    max_memory: int | str | None = None,
    workers: int | None = None,
    ray_address: str | None = None,
    task_path: AnyPath | None = None,
    allow_code_execution: bool = False,
    on_generation: Callable[[Generation], object] | None = None,
    quiet: bool = False,
) -> Run:
    """Searches for the best merge, and writes it with its verdict and report to `out`. The same call resumes.

    `recipe` is a file, or a mapping with the same keys. `on_generation` is called once for each new generation.
    """
    from evomerge.recipe.loading import open_recipe

    given = recipe if isinstance(recipe, Mapping) else Path(recipe)
    options = Options(device, in_bytes(max_memory), allow_code_execution, workers, ray_address)
    with logging_to_stderr(quiet):
        validation = open_recipe(given, None if task_path is None else Path(task_path))
        folders = [each for each in validation.validated().locations.values() if each.path]
        # Hash the local models while transformers and lm-eval are imported. The fingerprints are cached.
        (fingerprinting := threading.Thread(target=_fetch, args=[folders], daemon=True)).start()
        from evomerge.commands.search import search as run_search
        from evomerge.run.terminal import showing_progress

        fingerprinting.join()
        with showing_progress(quiet) as progress:
            return run_search(validation, run_folder(given, out), options, progress, on_generation)


def apply(
    merge: AnyPath,
    out: AnyPath,
    *,
    sources: Mapping[str, AnyPath] | None = None,
    scale: Mapping[str, float] | None = None,
    adapter: bool = False,
    rank: int | None = None,
    max_error: float = MAX_ERROR,
    device: str | None = None,
    quiet: bool = False,
) -> Applied:
    """Builds a saved merge, a run folder's merge or a mergekit config, as a checkpoint or an adapter.

    `sources` maps the name of a source model that has moved to its new folder, and `scale` to a factor on its
    merge weights. An adapter that would miss more than `max_error` of the merge's change to the base is refused.
    """
    if rank is not None and (not adapter or rank < 1):
        raise InputError("--rank must be at least 1, and needs --adapter")
    from evomerge.commands.apply import apply as run_apply

    with logging_to_stderr(quiet):
        moved = {name: Path(folder) for name, folder in (sources or {}).items()}
        return run_apply(Path(merge), Path(out), moved, scale or {}, adapter, rank, max_error, device)


def run_folder(recipe: Path | Mapping[str, Any], out: AnyPath | None) -> Path:
    """Returns the run folder: `out` if it is given, and otherwise runs/<the recipe's name>."""
    return Path(out) if out else Path("runs") / (recipe.stem if isinstance(recipe, Path) else "recipe")


def _fetch(locations: list[Any]) -> None:
    for location in locations:
        with suppress(InputError, OSError):  # reported later, when the model is opened
            location.fetch()
