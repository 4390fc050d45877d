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
from evomerge.evolve.pipeline import Agenda, check_agenda
from evomerge.fitness.encoding import Encoder
from evomerge.fitness.loading import TaskLoader
from evomerge.fitness.task import Task
from evomerge.merge.devices import choose_device, enforce_limit
from evomerge.merge.library import Library
from evomerge.recipe.recipe import Recipe

_DOCUMENTS_MEASURED = 512


@dataclass(frozen=True)
class Prepared:
    library: Library
    tokenizer: Any
    agenda: Agenda
    plan: MemoryPlan


def prepare(recipe: Recipe, options: Options) -> Prepared:
    choose_device(options.device)
    sources = open_sources(recipe.locations, recipe.base)
    like = recipe.output.like or max(recipe.models, key=lambda name: sources[name].has_chat_template)
    library = Library(sources, like, recipe.output.dtype)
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
    return Prepared(library, tokenizer, agenda, plan_for(library, agenda.every_task, options))


def task_loader(recipe: Recipe, library: Library, tokenizer: Any, options: Options) -> TaskLoader:
    return TaskLoader(Encoder(tokenizer, stock_config(library.config)), recipe.seed, options.allow_code_execution)


def plan_for(library: Library, tasks: Iterable[Task], options: Options) -> MemoryPlan:
    lengths = [
        len(request.prompt) + request.max_tokens
        for task in tasks
        for document in max(task.documents, task.holdout, key=len)[:_DOCUMENTS_MEASURED]
        if document.instances[0].request_type == "generate_until"
        for requests in document.requests()
        for request in requests
        if isinstance(request, Generate)
    ]
    return plan_memory(library, choose_device(options.device), options.max_memory, lengths)


def own_encoders(prepared: Prepared, names: Iterable[str]) -> dict[str, Encoder | None]:
    """For each source that chats in a template other than the result's, an encoder with that template."""
    library, encoders = prepared.library, dict[str, Encoder | None].fromkeys(names)
    if any(task.settings.uses_chat for task in prepared.agenda.every_task):
        for name in encoders:
            source = library.sources[name]
            if (
                source.has_chat_template
                and (own := load_tokenizer(source)).chat_template != prepared.tokenizer.chat_template
            ):
                configured = source.generation_config().get("eos_token_id") or []
                ends = [own.eos_token_id, *(configured if isinstance(configured, list) else [configured])]
                encoders[name] = Encoder(own, stock_config(library.config), ends)
    return encoders


def start_engine(library: Library, tokenizer: Any, plan: MemoryPlan, options: Options, compiled: bool) -> Engine:
    if options.max_memory:
        enforce_limit(plan.device, plan.total)
    return Engine(library, tokenizer, plan, compiled)
