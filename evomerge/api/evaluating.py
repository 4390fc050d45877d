"""Scoring models on a recipe's tasks."""

import gc
import logging
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from evomerge.api.applying import open_merge
from evomerge.api.options import Options
from evomerge.api.preparing import answer_lengths, task_loader
from evomerge.checkpoint.location import Location, matching
from evomerge.engine.engine import start_engine
from evomerge.engine.journal import Journal
from evomerge.engine.memory import Workload, plan_memory
from evomerge.errors import InputError
from evomerge.fitness.evaluator import Evaluator
from evomerge.fitness.marks import Sample
from evomerge.memo import Memo
from evomerge.merge.devices import choose_device
from evomerge.merge.library import Library
from evomerge.recipe.recipe import Recipe

log = logging.getLogger(__name__)


def evaluate(
    recipe: Recipe, models: Sequence[str], options: Options, holdout: bool = False
) -> dict[str, dict[str, float]]:
    """Each model is a name in the recipe, a folder, a hub id or a saved merge."""
    if holdout and not recipe.fitness.holdout:
        raise InputError("--holdout: the recipe holds nothing out")
    libraries = {model: _open(model, recipe) for model in models}
    scores = {}
    for model, library in libraries.items():
        log.info("scoring %s", model)
        scores[model] = _score(library, recipe, options, holdout)
        gc.collect()  # the next model's memory plan needs this one's memory back
    return scores


def _open(model: str, recipe: Recipe) -> Library:
    path = Path(model)
    is_run_folder = (path / "merge.yaml").is_file() and not matching(path, ("*config.json",))
    if path.suffix in (".yaml", ".yml") or path.is_file() or is_run_folder:
        return open_merge(path, {})
    if model in recipe.locations and not path.exists():
        return Library.of_checkpoint(recipe.locations[model], recipe.base)
    return Library.of_checkpoint(Location.parse(model, Path()), recipe.base)


def _score(library: Library, recipe: Recipe, options: Options, holdout: bool) -> dict[str, float]:
    tokenizer = library.template.tokenizer()
    tasks = task_loader(recipe, library, tokenizer, options, datetime.now()).load(recipe.fitness)
    plan = plan_memory(library, choose_device(options.device), options.max_memory, Workload(answer_lengths(tasks)))
    engine = start_engine(library, tokenizer, plan, is_limited=bool(options.max_memory), may_compile=False)
    engine.prefer([])  # each tensor is needed only once
    samples = [Sample(task, tuple(task.holdout if holdout else task.documents)) for task in tasks]
    return Evaluator(Journal(engine, Memo(), shares_work=False)).recall([library.result], samples)[0].scores
