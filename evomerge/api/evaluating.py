"""Scoring models on a recipe's tasks."""

import gc
import logging
from collections.abc import Sequence
from pathlib import Path

from evomerge.api.applying import read_merge
from evomerge.api.options import Options
from evomerge.api.preparing import plan_for, start_engine, task_loader
from evomerge.checkpoint.compatibility import load_tokenizer
from evomerge.checkpoint.location import Location
from evomerge.engine.journal import Journal
from evomerge.errors import InputError
from evomerge.fitness.evaluator import Evaluator
from evomerge.fitness.marks import Sample
from evomerge.memo import Memo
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
    if path.suffix in (".yaml", ".yml") or path.is_file() or (path / "merge.yaml").is_file():
        return Library.of_merge(read_merge(path))
    if model in recipe.locations and not path.exists():
        return Library.of_checkpoint(recipe.locations[model], recipe.base)
    return Library.of_checkpoint(Location.parse(model, Path()), recipe.base)


def _score(library: Library, recipe: Recipe, options: Options, holdout: bool) -> dict[str, float]:
    tokenizer = load_tokenizer(library.template)
    tasks = task_loader(recipe, library, tokenizer, options).load(recipe.fitness)
    engine = start_engine(library, tokenizer, plan_for(library, tasks, options), options, compiled=False)
    engine.store.prefer([])  # each tensor is needed only once
    samples = [Sample(task, tuple(task.holdout if holdout else task.documents)) for task in tasks]
    return Evaluator(Journal(engine, Memo())).recall([library.result], samples)[0].scores
