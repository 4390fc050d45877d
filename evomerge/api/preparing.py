"""Everything that can be done and checked before weights load."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from evomerge.api.options import Options
from evomerge.checkpoint.compatibility import check_settings, check_vocabularies, load_tokenizer
from evomerge.checkpoint.layer_config import stock_config
from evomerge.checkpoint.source import open_sources
from evomerge.engine.engine import Engine
from evomerge.engine.memory import MemoryPlan, plan_memory
from evomerge.engine.requests import Generate
from evomerge.fitness.encoding import Encoder
from evomerge.fitness.evaluator import Evaluator
from evomerge.fitness.loading import TaskLoader
from evomerge.fitness.task import Task
from evomerge.merge.devices import choose_device, enforce_limit
from evomerge.merge.library import Library
from evomerge.recipe.recipe import Recipe
from evomerge.search.pipeline import Agenda, check_agenda

_DOCUMENTS_MEASURED = 512


@dataclass(frozen=True)
class Prepared:
    library: Library
    tokenizer: Any
    agenda: Agenda
    plan: MemoryPlan


def prepare(recipe: Recipe, options: Options) -> Prepared:
    choose_device(options.device)
    library = Library(open_sources(recipe.locations, recipe.base), recipe.like, recipe.output.dtype)
    if recipe.output.like is None:
        check_settings({name: library.sources[name] for name in recipe.models})
    check_vocabularies(library.sources)
    tokenizer = load_tokenizer(library.template)
    loader = task_loader(recipe, library, tokenizer, options)
    tasks, stages = loader.load(recipe.fitness), recipe.filled_stages()
    stage_tasks = {
        stage.name: loader.load_for_stage(stage.fitness, recipe.fitness.task_path) if stage.fitness else tasks
        for stage in stages
    }
    agenda = Agenda(stages, tasks, stage_tasks, recipe.minutes, is_default=recipe.stages is None)
    check_agenda(agenda, library, recipe.base_name)
    every_task = dict.fromkeys(task for each in (tasks, *stage_tasks.values()) for task in each)
    return Prepared(library, tokenizer, agenda, plan_for(library, every_task, options))


def task_loader(recipe: Recipe, library: Library, tokenizer: Any, options: Options) -> TaskLoader:
    return TaskLoader(Encoder(tokenizer, stock_config(library.config)), recipe.seed, options.allow_code_execution)


def plan_for(library: Library, tasks: Iterable[Task], options: Options) -> MemoryPlan:
    lengths = [
        len(request.prompt) + request.max_tokens
        for task in tasks
        for document in max(task.documents, task.holdout, key=len)[:_DOCUMENTS_MEASURED]
        if document.instances[0].request_type == "generate_until"
        for requests in document.requests
        for request in requests
        if isinstance(request, Generate)
    ]
    return plan_memory(library, choose_device(options.device), options.max_memory, lengths)


def start_evaluator(library: Library, tokenizer: Any, plan: MemoryPlan, options: Options, compiled: bool) -> Evaluator:
    if options.max_memory:
        enforce_limit(plan.device, plan.total)
    return Evaluator(Engine(library, tokenizer, plan, compiled))
