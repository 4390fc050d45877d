"""Implements `evomerge eval`, which scores models on a recipe's tasks."""

import gc
import logging
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from evomerge.checkpoint.architecture import hf_config
from evomerge.checkpoint.loading import open_sources
from evomerge.checkpoint.location import Location, files_matching
from evomerge.checkpoint.output import Output
from evomerge.commands.apply import open_merge
from evomerge.commands.prepare import task_loader
from evomerge.engine.engine import start_engine
from evomerge.errors import InputError
from evomerge.fitness.baselines import evaluate_baselines
from evomerge.fitness.evaluator import Baseline, Evaluator
from evomerge.fitness.results import DocumentBatch
from evomerge.fitness.task import Task
from evomerge.fitness.tokenization import RequestTokenizer
from evomerge.merge.graph import MergeGraph
from evomerge.merge.saved import Unchanged
from evomerge.merge.sources import Sources
from evomerge.optimize.plan import workload_of
from evomerge.recipe.recipe import Recipe
from evomerge.runtime.clock import WorkClock
from evomerge.runtime.codec import ModelCodec
from evomerge.runtime.executor import LocalExecutor
from evomerge.runtime.launch import local_plan
from evomerge.runtime.options import Options
from evomerge.runtime.result_cache import ResultCache
from evomerge.runtime.sqlite_cache import SqliteCache

log = logging.getLogger(__name__)


def score_models(
    recipe: Recipe, models: Sequence[str], options: Options, holdout: bool = False
) -> dict[str, dict[str, float]]:
    """Returns {model: {task: score}}. Each model is a name in the recipe, a folder, a hub id or a saved merge."""
    if holdout and not recipe.fitness.holdout:
        raise InputError("--holdout: the recipe holds nothing out")
    graphs = {model: _open(model, recipe) for model in models}
    scores = {}
    for model, graph in graphs.items():
        log.info("scoring %s", model)
        scores[model] = _score(graph, recipe, options, holdout)
        gc.collect()  # the next model's memory plan needs this one's memory back
    return scores


def _open(model: str, recipe: Recipe) -> MergeGraph:
    path = Path(model)
    is_run_folder = (path / "merge.yaml").is_file() and not files_matching(path, ("*config.json",))
    if path.suffix in (".yaml", ".yml") or path.is_file() or is_run_folder:
        return open_merge(path, {})
    location = (
        recipe.locations[model] if model in recipe.locations and not path.exists() else Location.parse(model, Path())
    )
    return _alone(location, recipe)


def _alone(location: Location, recipe: Recipe) -> MergeGraph:
    sources = Sources(open_sources({str(location): location}, recipe.base), Output())
    return MergeGraph.of(sources, [Unchanged(name="", model=str(location))])


def _score(graph: MergeGraph, recipe: Recipe, options: Options, holdout: bool) -> dict[str, float]:
    sources, tokenizer = graph.sources, graph.sources.template.tokenizer()
    tasks = task_loader(recipe, sources, tokenizer, options, datetime.now()).load(recipe.fitness)
    batches = [DocumentBatch(task, tuple(task.holdout if holdout else task.documents)) for task in tasks]
    for name in dict.fromkeys(task.settings.teacher for task in tasks if task.settings.is_prompts_only):
        _ask_teacher(
            str(name), recipe, tokenizer, options, [each for each in batches if each.task.settings.teacher == name]
        )
        gc.collect()
    evaluator = _evaluator(graph, tokenizer, tasks, options, {})
    return evaluate_baselines(evaluator, {"": Baseline(graph.result, None)}, batches)[""].scores


def _ask_teacher(name: str, recipe: Recipe, tokenizer: Any, options: Options, batches: Sequence[DocumentBatch]) -> None:
    """Loads one of the recipe's sources by itself, and has it answer the documents of its tasks."""
    graph = _alone(recipe.locations[name], recipe)
    own = graph.sources.template.tokenizer()
    own.chat_template = own.chat_template or tokenizer.chat_template
    teacher = Baseline(graph.result, RequestTokenizer(own, hf_config(graph.sources.config), datetime.now()))
    evaluator = _evaluator(graph, own, [batch.task for batch in batches], options, {name: teacher})
    for batch in batches:
        evaluator.ask_teacher(batch)


def _evaluator(
    graph: MergeGraph, tokenizer: Any, tasks: Sequence[Task], options: Options, teachers: Mapping[str, Baseline]
) -> Evaluator:
    sources, cache = graph.sources, SqliteCache()
    plan = local_plan(sources, workload_of(tasks)._replace(model=graph.result), options)
    executor = LocalExecutor(start_engine(sources, tokenizer, plan, bool(options.max_memory), may_compile=False))
    executor.prefer([])  # each tensor is needed only once
    return Evaluator(ResultCache(executor, ModelCodec(sources), cache, WorkClock(), may_shard=False), cache, teachers)
