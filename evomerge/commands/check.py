"""Implements `evomerge check`, which validates and describes a recipe without running it."""

import json
import math
import textwrap
from collections.abc import Iterator, Sequence

import psutil

from evomerge.commands.prepare import disk_needed, prepare
from evomerge.config.validation import Validation
from evomerge.config.yaml_file import to_yaml
from evomerge.engine.memory_plan import MemoryPlan, plan_fit
from evomerge.engine.requests import GenerateRequest, LoglikelihoodRequest
from evomerge.fitness.document import Document
from evomerge.fitness.examples import expected_answer, shortened
from evomerge.fitness.significance import MIN_FAMILIES, detectable_gain, has_enough_holdout
from evomerge.fitness.task import Task
from evomerge.fitness.verdict import EQUIVALENCE
from evomerge.merge.devices import FREED_BYTES_KEPT
from evomerge.optimize.phases.teach import MAX_TOKENS
from evomerge.optimize.plan import SearchPlan
from evomerge.recipe.recipe import Recipe
from evomerge.run.terminal import printable
from evomerge.runtime.launch import check_options, count_local_workers, local_plan
from evomerge.runtime.options import Options

_BINARY_METRICS = ("acc", "acc_norm", "acc_bytes", "exact_match")
_USUAL_DISAGREEMENT = 0.2  # the share of documents that just one of two similar models gets right
_CHOICES_SHOWN, _DOCUMENTS_MEASURED = 8, 200


def check_recipe(validation: Validation[Recipe], options: Options) -> str:
    """Returns the recipe as YAML with its defaults filled in, and comments on what the search will do and need."""
    check_options(options)
    with validation.collect_errors() as recipe:
        prepared = prepare(recipe, options)
    plan, sources = prepared.plan, prepared.plan.sources
    memory = local_plan(sources, plan.workload(), options)
    notes = [line for task in plan.every_task() for line in ("", *_describe_task(task))]
    notes += [
        "",
        *prepared.notes,
        *_about_the_sources(plan),
        *_sensitivity(plan.tasks),
        memory.describe(),
        *_further_memory(plan, memory),
    ]
    if (workers := count_local_workers(memory, options)) > 1:
        notes.append(f"That is for each of {workers} workers.")
    notes.append(f"Disk for the result: up to {disk_needed(plan) / 1e9:.2f} GB.")
    tokenizer_source = sources.output.tokenizer or sources.like
    notes.append(f"The result takes its config from '{sources.like}', and its tokenizer from '{tokenizer_source}'.")
    filled = to_yaml(recipe.with_defaults())
    return filled + "".join(f"# {printable(line)}".rstrip() + "\n" for note in notes for line in note.split("\n"))


def _describe_task(task: Task) -> Iterator[str]:
    """Yields the lines that describe a task: its metric, its size, its first prompt, and any truncation."""
    document, origin = task.documents[0], task.documents[0].lm_task.origin
    yield (
        f"{task.name}: {task.metric} ({'higher' if task.sign > 0 else 'lower'} is better) on {origin}, "
        f"{len(task.documents)} documents to search on and {len(task.holdout)} held out. "
        "The model sees:"
    )
    prompt, continuations = _as_the_model_sees(document)
    yield textwrap.indent(shortened(prompt), "  | ", lambda _: True)
    if expected := expected_answer(document):
        yield textwrap.indent(expected, "  expected: ", lambda _: True)
    if task.settings.is_prompts_only:
        yield f"  Its score is the share of the tokens in {task.settings.teacher}'s answers that a model predicts too."
    if continuations:
        shown = ", ".join(json.dumps(shortened(text), ensure_ascii=False) for text in continuations[:_CHOICES_SHOWN])
        yield f"  scored after it: {shown}" + (", ..." if len(continuations) > _CHOICES_SHOWN else "")
    elif prompt[-1:].isspace():
        yield f"  It ends in {json.dumps(prompt[len(prompt.rstrip()) :])}."
    measured = [] if task.has_images else task.documents[:_DOCUMENTS_MEASURED]
    if count := sum(each.is_truncated for each in measured):
        part = "middle" if task.settings.truncate == "middle" else "start"
        yield f"Of {len(measured)} of its prompts, {count} are too long for the model, and lose their {part}."


def _about_the_sources(plan: SearchPlan) -> Iterator[str]:
    """Yields the lines that say how chat is kept, and which sources no task measures."""
    teachers = {task.settings.teacher for task in plan.every_task()}
    if chat := plan.chat_task:
        yield (
            f"No task measures chat, so '{chat.teacher}' will write prompts and be their teacher, in a task called "
            f"'{chat.name}' of weight {chat.weight:g}. `keep_chat: false` turns this off."
        )
    unnamed = [name for name in plan.models if name not in {*teachers, chat and chat.teacher, plan.sources.base}]
    open_tasks = sum(task.settings.teacher is None for task in plan.every_task() if task.guides_search)
    names = ", ".join(f"'{name}'" for name in unnamed)
    if unnamed and not open_tasks:
        yield f"No task measures {names}, whose skills may be lost. To keep them, add prompts with `teacher: NAME`."
    elif len(unnamed) > open_tasks:
        yield (
            f"At least {len(unnamed) - open_tasks} of {names} will be the best on no task. The search names them once "
            "it has scored them. To keep their skills, add prompts with `teacher: NAME`."
        )


def _further_memory(plan: SearchPlan, memory: MemoryPlan) -> Iterator[str]:
    """Yields the lines that say what a fit needs and, on a CPU, what the whole process does."""
    tasks, peak = sum(task.guides_search for task in plan.tasks) + bool(plan.chat_task), memory.used
    model = plan.sources.models[plan.sources.like]
    peak += (len(plan.stages) - 1) * model.size * plan.sources.dtype.itemsize  # the earlier stages' winners
    if tasks > 1 and any(stage.fit for stage in plan.stages):
        fit = plan_fit(memory, model, tasks, tasks * MAX_TOKENS[memory.device.type])
        peak += fit.borrowed
        yield f"The fit takes up to {fit.size / 1e9:.1f} GB of that" + (
            ", and keeps its statistics on the host." if fit.offloads else "."
        )
    if memory.device.type == "cpu":  # this process holds the same libraries and documents as a search does
        peak += psutil.Process().memory_info().rss + FREED_BYTES_KEPT * 3 // 4
        yield f"With its libraries, the search will peak at about {peak / 1e9:.1f} GB."


def _as_the_model_sees(document: Document) -> tuple[str, list[str]]:
    """Returns the document's first prompt and the continuations scored after it, decoded from their tokens."""
    decode, requests = (
        document.lm_task.request_tokenizer.tokenizer.decode,
        [each[0] for each in document.requests() if each],
    )
    if not requests or document.lm_task.has_images:
        return document.prompt, []
    if isinstance(first := requests[0], GenerateRequest):
        return decode(first.prompt), []
    if document.lm_task.output_type == "loglikelihood_rolling":
        return decode(first.tokens), []
    # Decoded whole, because a token's leading space is lost at the start of a text.
    pairs = [(r.tokens[: len(r.tokens) - r.scored], r.tokens) for r in requests if isinstance(r, LoglikelihoodRequest)]
    return decode(pairs[0][0]), [decode(whole).removeprefix(decode(context)) for context, whole in pairs]


def _sensitivity(all_tasks: Sequence[Task]) -> Iterator[str]:
    """Yields the lines that say how small a gain the holdout can detect."""
    if not all(task.holdout for task in all_tasks):
        yield "Nothing is held out, so there will be no verdict."
        return
    tasks = [task for task in all_tasks if task.settings.weight]
    if not has_enough_holdout(tasks):
        yield (
            f"The verdict will be inconclusive: the holdout needs {MIN_FAMILIES} independent documents or groups, "
            "and two in each task."
        )
        return
    is_accuracy = all(task.metric in _BINARY_METRICS for task in tasks)
    spread = math.sqrt(_USUAL_DISAGREEMENT) if is_accuracy else 1.0
    gain = spread * detectable_gain(tasks)
    alone = [
        f"{spread * detectable_gain([task]):.2f} on {task.name} alone" for task in tasks if has_enough_holdout([task])
    ]
    yield f"The holdout can detect a gain of about {gain:.2f}" + (f" ({', '.join(alone)})." if alone[1:] else ".")
    if is_accuracy and gain > EQUIVALENCE:
        yield "With a smaller gain, the verdict will probably be inconclusive."
    unit = (
        f"That assumes that two models differ on {_USUAL_DISAGREEMENT:.0%} of the documents."
        if is_accuracy
        else "That is in standard deviations of the difference between two models on one document."
    )
    yield f"{unit} Four times the documents would halve it."
