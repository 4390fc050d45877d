"""Implements `evomerge ask`, which has a merge, its sources and their base answer the same prompts."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from lm_eval.models.utils import postprocess_generated_text

from evomerge.checkpoint.architecture import hf_config
from evomerge.commands.apply import open_merge
from evomerge.commands.local_evaluator import local_evaluator
from evomerge.engine.memory_plan import Workload
from evomerge.engine.requests import Completion, GenerateRequest
from evomerge.errors import InputError, error_context, suggestion
from evomerge.fitness.baselines import make_baseline
from evomerge.fitness.evaluator import Baseline
from evomerge.fitness.files.rows import read_rows, suffix_of
from evomerge.fitness.files.templates import ColumnTemplate
from evomerge.fitness.settings import TaskSettings
from evomerge.fitness.tokenization import RequestTokenizer
from evomerge.merge.scaling import with_scaled_weights
from evomerge.run.folder import read_state
from evomerge.runtime.options import Options

_MAX_TOKENS = 128
_PROMPT_COLUMNS = ("prompt", "text")


class Question(NamedTuple):
    """Holds the prompts, and how they are to be answered."""

    prompts: Sequence[str]
    chat: bool | None  # None for a chat template's use wherever the merge has one
    max_tokens: int | None
    until: Sequence[str]
    task: TaskSettings | None = None  # whose system prompt and template variables apply


def worded_as_task(question: Question, folder: Path, name: str) -> Question:
    """Returns the question with each prompt put into the `prompt` of this task of a run, and with its chat settings."""
    with error_context("--task"):
        tasks = {each["name"]: each for each in read_state(folder)["recipe"]["fitness"]["tasks"]}
        if name not in tasks:
            raise InputError(f"the run has no task '{name}'.{suggestion(name, tasks)}")
        task = TaskSettings.model_validate(tasks[name])
        if task.prompt is None or task.num_fewshot or (task.system and not task.chat):
            raise InputError(f"'{name}' needs more than a `prompt` template, so type its whole prompt instead")
        template = ColumnTemplate("prompt", task.prompt, None)
        if len(columns := set(template.columns)) != 1:
            raise InputError(f"'{name}' reads the columns {sorted(columns)}, so type its whole prompt instead")
    prompts = [template.text(dict.fromkeys(columns, each)) for each in question.prompts]
    if task.chat:
        return question._replace(prompts=prompts, chat=True, task=task)
    if task.target_delimiter is None:  # as in the search, a last space belongs to the answer's first token
        prompts = [each.removesuffix(" ") for each in prompts]
    until = task.generation.get("until", ["\n"] if task.is_one_line else [])
    return Question(
        prompts, False, question.max_tokens, [*question.until, *map(str, until if isinstance(until, list) else [until])]
    )


def ask(
    merge: Path, question: Question, moved: Mapping[str, Path], scale: Mapping[str, float], options: Options
) -> list[dict[str, str]]:
    """Returns, for each prompt, the greedy answer of the merge and then of each source as published, the base last."""
    graph, now = with_scaled_weights(open_merge(merge, moved), scale), datetime.now()
    sources = graph.sources
    if not sources.template.writes_text:
        raise InputError(f"{merge} is no text generator, so it cannot answer")
    shared = RequestTokenizer(sources.template.tokenizer(), hf_config(sources.config), now)
    chats = bool(shared.tokenizer.chat_template) if question.chat is None else question.chat
    if chats and not shared.tokenizer.chat_template:
        raise InputError("--chat: the merge has no chat template")
    models = {"the merge" if "merge" in sources.models else "merge": Baseline(graph.result, None)}
    for name in sorted(sources.models, key=lambda name: name == sources.base):
        models[name] = make_baseline(sources, name, shared, [], now, keeps_chat=True)

    task = question.task or TaskSettings(name="")
    system, variables = [{"role": "system", "content": task.system}] if task.system else [], task.template_kwargs

    def request(own: RequestTokenizer, number: int, prompt: str) -> GenerateRequest:
        limit = question.max_tokens or min(_MAX_TOKENS, own.max_length // 2)
        settings = {"until": list(question.until), "max_gen_toks": limit, "do_sample": False}
        with error_context(f"prompt {number}"):
            text = own.chat([*system, {"role": "user", "content": prompt}], variables) if chats else prompt
            return own.generate(text, settings, {}, None)

    requests = {
        name: [request(each.tokenizer or shared, *numbered) for numbered in enumerate(question.prompts, 1)]
        for name, each in models.items()
    }
    first, *_ = requests.values()
    largest = max((each.model for each in models.values()), key=lambda model: model.size)
    workload = Workload([each.length for each in first], model=largest, longest_answer=first[0].max_tokens)
    evaluator = local_evaluator(sources, shared.tokenizer, workload, options, {})
    answers = [evaluator.generate(each.model, requests[name]) for name, each in models.items()]
    return [
        {name: _as_text(each, question.until) for name, each in zip(models, row, strict=True)}
        for row in zip(*answers, strict=True)
    ]


def read_prompts(path: Path) -> list[str]:
    """Returns the lines of a text file, or the column `prompt` or `text` of a table, or else its only column."""
    if suffix_of(path) in ("", ".txt"):
        with error_context(str(path), OSError, UnicodeDecodeError):
            return [line for line in path.read_text(encoding="utf-8-sig").split("\n") if line.strip()]
    prompts = []
    for place, cells in read_rows(path):
        named = (name for wanted in _PROMPT_COLUMNS for name in cells if name.casefold() == wanted)
        column = next(named, next(iter(cells)) if len(cells) == 1 else None)
        if column is None or not isinstance(cells[column], str):
            raise InputError(f"{path}: {place} needs a text under 'prompt'; it has {', '.join(cells)}")
        prompts.append(cells[column])
    return prompts


def _as_text(completion: Completion | None, until: Sequence[str]) -> str:
    if completion is None:
        return "[NaN]"
    return postprocess_generated_text(completion.text, list(until), None).strip() + " […]" * completion.cut_off
