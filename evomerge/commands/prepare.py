"""Does the setup and the checks of a search that need no loaded weights."""

import statistics
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any, NamedTuple

from evomerge.checkpoint.architecture import hf_config
from evomerge.checkpoint.compatibility import check_configs_agree
from evomerge.checkpoint.lineage import check_ancestry
from evomerge.checkpoint.loading import open_sources
from evomerge.checkpoint.output import Output
from evomerge.errors import ErrorCollector, InputError, error_context
from evomerge.fitness.baselines import make_baseline
from evomerge.fitness.chat_task import ChatTask, find_chat_model
from evomerge.fitness.evaluator import Baseline
from evomerge.fitness.loading import TaskLoader, check_lengths
from evomerge.fitness.settings import TaskSettings
from evomerge.fitness.task import Task
from evomerge.fitness.tokenization import RequestTokenizer
from evomerge.merge.export import bytes_needed
from evomerge.merge.sources import Sources, default_like
from evomerge.optimize.plan import SearchPlan, check_stages
from evomerge.optimize.sampling import split_documents
from evomerge.recipe.recipe import Recipe
from evomerge.runtime.options import Options

_CHAT_HOLDOUT = 0.2


class PreparedSearch(NamedTuple):
    """Holds a search that is checked and ready to run."""

    plan: SearchPlan
    tokenizer: Any  # the merged model's tokenizer
    notes: list[str]  # warnings that do not stop the search


def prepare(recipe: Recipe, options: Options, now: datetime | None = None) -> PreparedSearch:
    """Opens the source models, loads the tasks and plans the search.

    After an input error it goes on with what is left, so as to report all errors at once.
    """
    faults, stages, now = ErrorCollector(), recipe.resolved_stages(), now or datetime.now()
    sources, tokenizer, notes = _open_sources(recipe, faults), None, []
    with faults.at("models", sources.like), error_context(f"model '{sources.like}'"):
        tokenizer = sources.template.tokenizer()
    if tokenizer is None:
        faults.raise_any()
    check_stages(stages, sources, faults)
    if sources.base and any(stage.space == "parameters" for stage in stages):
        with faults.at("base"):
            notes += check_ancestry(sources.originals[sources.base], sources.originals)
    loader, tasks, stage_tasks = task_loader(recipe, sources, tokenizer, options, now), [], {}
    with faults.at("fitness"):
        tasks = loader.load(recipe.fitness)
    for index, stage in enumerate(stages):
        with faults.at("stages", index):
            own = stage.fitness and loader.load_for_stage(stage.fitness, recipe.fitness.task_path, index)
            stage_tasks[stage.name] = own or tasks
            split_documents(stage, stage_tasks[stage.name])
    faults.raise_any()

    is_output_free = recipe.output == Output(dtype=recipe.output.dtype)
    plan = SearchPlan(
        sources, list(recipe.models), {}, stages, tasks, stage_tasks, recipe.minutes, recipe.seed,
        recipe.is_default_search, is_output_free,
    )  # fmt: skip
    chat_task = _chat_task(recipe, sources, tasks, loader)
    baselines = _baselines(recipe, sources, loader.request_tokenizer, plan.every_task(), now, chat_task is not None)
    for task in plan.every_task():
        if task.left_out:
            notes.append(f"{task.left_out} documents of {task.name} are not searched on, because copies are held out.")
    return PreparedSearch(replace(plan, baselines=baselines, chat_task=chat_task), tokenizer, notes)


def task_loader(recipe: Recipe, sources: Sources, tokenizer: Any, options: Options, now: datetime) -> TaskLoader:
    """Returns a loader of the recipe's tasks for the model that these sources make."""
    takes_images = sources.template.vlm is not None
    request_tokenizer = RequestTokenizer(tokenizer, hf_config(sources.config), now, takes_images=takes_images)
    return TaskLoader(request_tokenizer, recipe.seed, options.allow_code_execution, recipe.minutes)


def disk_needed(plan: SearchPlan) -> int:
    """Returns the size in bytes of the deepest merged model that the stages can produce."""
    return bytes_needed(plan.sources, plan.depths()[plan.stages[-1].name])


def _chat_task(recipe: Recipe, sources: Sources, tasks: Sequence[Task], loader: TaskLoader) -> ChatTask | None:
    """Returns the task that keeps chat, if the result can chat and none of the recipe's tasks measures that.

    Short answers in a chat template do not, and so only conversations, rewards and a teacher's answers count.
    """

    def measures_chat(task: TaskSettings) -> bool:
        return task.uses_chat and bool(task.is_prompts_only or task.reward or (task.messages and not task.answer))

    if not recipe.keep_chat or any(measures_chat(task.settings) for task in tasks if task.guides_search):
        return None
    if (teacher := find_chat_model(sources)) is None:
        return None
    names, holdout = [task.name for task in tasks], recipe.fitness.holdout
    name = next(each for each in ("chat", *(f"chat {n}" for n in range(2, len(names) + 2))) if each not in names)
    weight = statistics.fmean(task.settings.weight for task in tasks if task.settings.weight)
    return ChatTask(name, teacher, weight, _CHAT_HOLDOUT if isinstance(holdout, list) else holdout, loader)


def _open_sources(recipe: Recipe, faults: ErrorCollector) -> Sources:
    opened = open_sources(recipe.locations, recipe.base, faults)
    if recipe.base and not recipe.models.get("base"):
        faults.found[:] = [f._replace(place=("base",)) if f.place == ("models", "base") else f for f in faults.found]
    if not opened:
        faults.raise_any()
    models = {name: opened[name] for name in recipe.models if name in opened} or opened
    for name, model in models.items():
        if not model.writes_text:
            with faults.at("models", name):
                raise InputError(
                    f"'{name}' is an encoder, a classifier or an embedding model, and only text generators can be "
                    "searched. `evomerge apply` merges it with weights that you choose"
                )
    if not all(model.writes_text for model in models.values()):
        faults.raise_any()
    like = default_like(models, prefers_chat=True)
    if len(opened) == len(recipe.locations):
        with faults.at("models"):
            if recipe.output.like is None:
                check_configs_agree(models)
        with faults.at("output" if recipe.output != Output() else "models"):
            output = recipe.output.model_copy(update={"like": recipe.output.like or like})
            return Sources(opened, output, recipe.base_name)
    return Sources({like: opened[like]}, Output())  # enough to check the tasks with


def _baselines(
    recipe: Recipe, sources: Sources, tokenizer: RequestTokenizer, tasks: list[Task], now: datetime, keeps_chat: bool
) -> dict[str, Baseline]:
    faults, baselines = ErrorCollector(), {}
    for name in dict.fromkeys([*recipe.models, *recipe.locations]):
        place = ("models", name) if name in recipe.models else ("base",)
        with faults.at(*place), error_context(f"model '{name}'"):
            baselines[name] = make_baseline(sources, name, tokenizer, tasks, now, keeps_chat)
            if own := baselines[name].tokenizer:
                for task in tasks:
                    check_lengths(task, own)
    faults.raise_any()
    return baselines
