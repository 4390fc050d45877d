"""Fingerprints the inputs of a run (recipe, models and tasks) by content, so that only the same search resumes it."""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import xxhash

from evomerge.checkpoint.location import Location, fingerprint_files
from evomerge.fitness.lm_eval_task import LmEvalTask, hash_row
from evomerge.fitness.task import Task
from evomerge.optimize.plan import SearchPlan
from evomerge.optimize.stage import BUDGET_KEYS
from evomerge.recipe.recipe import Recipe


def fingerprints(recipe: Recipe, plan: SearchPlan) -> dict[str, Any]:
    """Returns fingerprints of all that decides a search's scores.

    They include no path, so that a project can move, and no budget.
    """
    filled = recipe.model_copy(update={"stages": recipe.resolved_stages()})
    settings = filled.model_dump(exclude_defaults=True, exclude={"base", "models", *BUDGET_KEYS})
    settings["stages"] = [{key: stage[key] for key in stage if key not in BUDGET_KEYS} for stage in settings["stages"]]
    tasks = plan.every_task()
    names = [task.name for task in tasks]
    labels = [name if names.index(name) == place else f"{name} ({place + 1})" for place, name in enumerate(names)]
    return {
        "models": {name: _model_fingerprint(location) for name, location in plan.sources.locations.items()},
        "recipe": _by_content(settings),
        "tasks": dict(zip(labels, map(_task_fingerprint, tasks), strict=True)),
    }


def _model_fingerprint(location: Location) -> dict[str, Any]:
    base = {"base": _model_fingerprint(location.base)} if location.base else {}
    return location.model_dump(exclude_none=True, exclude={"path", "base"}) | base


def _task_fingerprint(task: Task) -> dict[str, Any]:
    documents = task.documents + task.holdout
    lm_tasks = dict.fromkeys(document.lm_task for document in documents)
    # A task that is made from a data file is fully described by the recipe.
    configs = [_config(lm_task) for lm_task in lm_tasks if not lm_task.is_from_file]
    keys = dict.fromkeys(key for config in configs for key in config)
    return {
        "config": {key: _digest([config.get(key) for config in configs]) for key in keys},
        "average": task.weight_by_size,
        "reward": next((lm_task.reward.depends_on for lm_task in lm_tasks if lm_task.reward), {}),
        "documents": _digest([[each.dedup_keys[0] for each in part] for part in (task.documents, task.holdout)]),
        "examples": _digest([[*map(hash_row, each.examples)] for each in documents if not each.lm_task.is_from_file]),
    }


def _config(lm_task: LmEvalTask) -> dict[str, Any]:
    own_class = {} if type(lm_task.task).__name__ == "ConfigurableTask" else {"class": type(lm_task.task)}
    config = vars(lm_task.task.config) | own_class
    return dict(_by_content({key: value for key, value in config.items() if value is not None and key != "metadata"}))


def _by_content(value: Any) -> Any:
    """Returns the value as plain data, with files, functions and classes replaced by hashes of their content."""
    if isinstance(value, str) and value.startswith("/") and len(value) < 256 and Path(value).exists():
        value = Path(value)
    if isinstance(value, Path):  # what is read from a folder is in the tasks' own fingerprints
        return fingerprint_files([value]) if value.is_file() else "a folder"
    if isinstance(value, Mapping):
        return {str(key): _by_content(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_by_content(each) for each in value]
    if isinstance(value, partial):
        return _by_content([value.func, value.args, value.keywords])
    if inspect.isroutine(value) or inspect.isclass(value):
        with suppress(TypeError, OSError):  # a built-in has no source file
            return [value.__qualname__, fingerprint_files([Path(inspect.getfile(value))])]
        return value.__qualname__
    if value is None or isinstance(value, str | int | float):
        return value
    return _by_content(getattr(value, "__dict__", type(value).__qualname__))


def _digest(value: Any) -> str:
    return xxhash.xxh3_64_hexdigest(repr(value).encode(errors="backslashreplace"))
