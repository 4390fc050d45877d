"""Everything that can be done and checked before weights load."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from evomerge.api.baselines import baseline
from evomerge.api.options import Options
from evomerge.checkpoint.ancestry import check_ancestry
from evomerge.checkpoint.compatibility import check_settings
from evomerge.checkpoint.layer_config import stock_config
from evomerge.checkpoint.opening import open_sources
from evomerge.checkpoint.output import Output
from evomerge.checkpoint.source import Source
from evomerge.engine.memory import Workload
from evomerge.engine.requests import Generate
from evomerge.errors import Faults, blaming
from evomerge.evolve.documents import divide
from evomerge.evolve.pipeline import Agenda, check_stages, deepest_models
from evomerge.evolve.workbench import Baseline
from evomerge.fitness.encoding import Encoder
from evomerge.fitness.loading import TaskLoader, check_lengths
from evomerge.fitness.task import Task
from evomerge.merge.library import Library
from evomerge.merge.methods import METHODS
from evomerge.recipe.recipe import Recipe

_DOCUMENTS_MEASURED = 512


@dataclass(frozen=True)
class Prepared:
    library: Library
    tokenizer: Any
    agenda: Agenda
    baselines: dict[str, Baseline]  # the models, and the base
    notes: list[str]  # what the user should know, though the search can run

    def workload(self) -> Workload:
        """Returns what the most demanding stage asks of the memory."""
        stages, depths = self.agenda.stages, deepest_models(self.library, self.agenda)
        # An aligned path takes each depth from one input, and so is no larger than one model.
        stacked = [stage for stage in stages if stage.order == "stacked"]
        layers = [min(depths[stage.name], sum(depths[name] for name in stage.models or [])) for stage in stacked]
        statistics = max(METHODS[stage.method].statistic_bytes * len(stage.models or []) for stage in stages)
        return Workload(answer_lengths(self.agenda.every_task), max(layers, default=0), statistics)


def prepare(recipe: Recipe, options: Options, now: datetime | None = None) -> Prepared:
    """After a fault, it goes on with what is left, so that all are reported at once."""
    faults, stages, now = Faults(), recipe.filled_stages(), now or datetime.now()
    library = _library(recipe, faults)
    tokenizer = None
    with faults.at("models", library.like), blaming(f"model '{library.like}'"):
        tokenizer = library.template.tokenizer()
    if tokenizer is None:
        faults.raise_any()
    check_stages(stages, library, faults)
    notes = []
    if library.base and any(stage.space == "parameters" for stage in stages):
        with faults.at("base"):
            notes += check_ancestry(library.originals[library.base], library.originals)
    loader, tasks, stage_tasks = task_loader(recipe, library, tokenizer, options, now), [], {}
    with faults.at("fitness"):
        tasks = loader.load(recipe.fitness)
    for index, stage in enumerate(stages):
        with faults.at("stages", index):
            own = stage.fitness and loader.load_for_stage(stage.fitness, recipe.fitness.task_path, index)
            stage_tasks[stage.name] = own or tasks
            divide(stage, stage_tasks[stage.name])
    faults.raise_any()
    is_output_free = recipe.output == Output(dtype=recipe.output.dtype)
    agenda, baselines = Agenda(stages, tasks, stage_tasks, recipe.minutes, recipe.is_default_search, is_output_free), {}
    for name in dict.fromkeys([*recipe.models, *recipe.locations]):
        with faults.at(*(("models", name) if name in recipe.models else ("base",))), blaming(f"model '{name}'"):
            baselines[name] = baseline(library, name, loader.encoder, agenda.every_task, now)
            if encoder := baselines[name].encoder:
                for task in agenda.every_task:
                    check_lengths(task, encoder)
    faults.raise_any()
    for task in agenda.every_task:
        if task.left_out:
            notes.append(f"{task.left_out} documents of {task.name} are not searched on, because copies are held out.")
    return Prepared(library, tokenizer, agenda, baselines, notes)


def _library(recipe: Recipe, faults: Faults) -> Library:
    sources = open_sources(recipe.locations, recipe.base, faults)
    if recipe.base and not recipe.models.get("base"):
        faults.found[:] = [f._replace(place=("base",)) if f.place == ("models", "base") else f for f in faults.found]
    if not sources:
        faults.raise_any()
    models = {name: sources[name] for name in recipe.models if name in sources} or sources
    like = max(models, key=lambda name: _claim(models[name]))
    if len(sources) == len(recipe.locations):
        with faults.at("models"):
            if recipe.output.like is None:
                check_settings(models)
        with faults.at("output" if recipe.output != Output() else "models"):
            return Library(
                sources, recipe.output.model_copy(update={"like": recipe.output.like or like}), recipe.base_name
            )
    return Library({like: sources[like]}, Output())  # enough to check the tasks with


def _claim(source: Source) -> tuple[bool, bool]:
    """To be the one that the result is like."""
    return source.host is not None, source.companions.chat_template is not None


def task_loader(recipe: Recipe, library: Library, tokenizer: Any, options: Options, now: datetime) -> TaskLoader:
    encoder = Encoder(tokenizer, stock_config(library.config), now, sees=library.template.host is not None)
    return TaskLoader(encoder, recipe.seed, options.allow_code_execution, recipe.minutes)


def answer_lengths(tasks: Iterable[Task]) -> list[int]:
    """The most tokens, prompt included, of the generation requests of one candidate."""
    return [
        len(request.prompt) + request.max_tokens
        for task in tasks
        for document in max(task.documents, task.holdout, key=len)[: 1 if task.has_images else _DOCUMENTS_MEASURED]
        if document.instances[0].request_type == "generate_until"
        for requests in document.requests()
        for request in requests
        if isinstance(request, Generate)
    ]
