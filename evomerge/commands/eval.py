"""Implements `evomerge eval`, which scores models on a recipe's tasks."""

import gc
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

from evomerge.checkpoint.architecture import hf_config
from evomerge.checkpoint.loading import open_sources
from evomerge.checkpoint.location import Location, files_matching
from evomerge.checkpoint.output import Output
from evomerge.commands.apply import open_merge
from evomerge.commands.local_evaluator import local_evaluator
from evomerge.commands.prepare import task_loader
from evomerge.errors import InputError
from evomerge.fitness.baselines import evaluate_baselines
from evomerge.fitness.evaluator import Baseline, Evaluator
from evomerge.fitness.results import DocumentBatch, Evaluation, TaskResult
from evomerge.fitness.task import Task
from evomerge.fitness.tokenization import RequestTokenizer
from evomerge.merge.graph import MergeGraph
from evomerge.merge.saved import Unchanged
from evomerge.merge.scaling import with_scaled_weights
from evomerge.merge.sources import Sources
from evomerge.optimize.plan import workload_of
from evomerge.recipe.recipe import Recipe
from evomerge.run.records import run_folder_of, searched_keys
from evomerge.runtime.options import Options

log = logging.getLogger(__name__)


def score_models(
    recipe: Recipe, models: Sequence[str], options: Options, holdout: bool, scale: Mapping[str, float]
) -> dict[str, Evaluation]:
    """Returns each model's evaluation. A model is a name in the recipe, a folder, a hub id or a saved merge.

    `scale` applies to the saved merges among them.
    """
    if holdout and not recipe.fitness.holdout:
        raise InputError("--holdout: the recipe holds nothing out")
    if scale and not any(map(_is_a_merge, map(Path, models))):
        raise InputError("--scale needs a saved merge or a run folder among the models")
    graphs = {model: _open(model, recipe, scale) for model in models}
    evaluations: dict[str, Evaluation] = {}
    for model, graph in graphs.items():
        log.info("scoring %s", model)
        evaluations[model] = _score(graph, recipe, options, holdout)
        _warn_if_searched(model, evaluations[model])
        gc.collect()  # the next model's memory plan needs this one's memory back
    return evaluations


def paired(evaluations: Mapping[str, Evaluation]) -> dict[str, Evaluation]:
    """Returns the evaluations with the first one's tasks. Each model loads its own, for its own tokenizer."""
    first, *_ = evaluations.values()

    def on_the_same_documents(model: str, theirs: TaskResult, ours: TaskResult) -> TaskResult:
        wanted, found = ([each.dedup_keys[0] for each in result.batch.documents] for result in (theirs, ours))
        if wanted != found:
            raise InputError(
                f"{model} gets other documents of {ours.batch.task.name} than the first model; score it alone"
            )
        return replace(ours, batch=theirs.batch)

    return {
        model: replace(
            own, tasks=tuple(on_the_same_documents(model, *pair) for pair in zip(first.tasks, own.tasks, strict=True))
        )
        for model, own in evaluations.items()
    }


def _warn_if_searched(model: str, evaluation: Evaluation) -> None:
    if (folder := run_folder_of(Path(model))) is None:
        return
    if (keys := searched_keys(folder)) is None:
        log.warning("%s does not record its documents. If it searched on these, its scores are no test.", model)
        return
    for task, documents, *_ in (result.batch for result in evaluation.tasks):
        if count := sum(not keys.isdisjoint(each.dedup_keys) for each in documents):
            share = f"{count} of these {len(documents)} documents of {task.name}"
            log.warning("%s searched on %s, so its score there is no test.", model, share)


def _is_a_merge(path: Path) -> bool:
    is_run_folder = (path / "merge.yaml").is_file() and not files_matching(path, ("*config.json",))
    return path.suffix in (".yaml", ".yml") or path.is_file() or is_run_folder


def _open(model: str, recipe: Recipe, scale: Mapping[str, float]) -> MergeGraph:
    if _is_a_merge(path := Path(model)):
        return with_scaled_weights(open_merge(path, {}), scale)
    location = (
        recipe.locations[model] if model in recipe.locations and not path.exists() else Location.parse(model, Path())
    )
    return _alone(location, recipe)


def _alone(location: Location, recipe: Recipe) -> MergeGraph:
    sources = Sources(open_sources({str(location): location}, recipe.base), Output())
    return MergeGraph.of(sources, [Unchanged(name="", model=str(location))])


def _score(graph: MergeGraph, recipe: Recipe, options: Options, holdout: bool) -> Evaluation:
    sources, tokenizer = graph.sources, graph.sources.template.tokenizer()
    tasks = task_loader(recipe, sources, tokenizer, options, datetime.now()).load(recipe.fitness)
    batches = [DocumentBatch(task, tuple(task.holdout if holdout else task.documents)) for task in tasks]
    for name in dict.fromkeys(task.settings.teacher for task in tasks if task.settings.is_prompts_only):
        _ask_teacher(
            str(name), recipe, tokenizer, options, [each for each in batches if each.task.settings.teacher == name]
        )
        gc.collect()
    evaluator = _evaluator(graph, tokenizer, tasks, options, {})
    return evaluate_baselines(evaluator, {"": Baseline(graph.result, None)}, batches)[""]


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
    workload = workload_of(tasks)._replace(model=graph.result)
    return local_evaluator(graph.sources, tokenizer, workload, options, teachers)
