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
from evomerge.errors import InputError, error_context
from evomerge.fitness.baselines import make_baseline
from evomerge.fitness.evaluator import Baseline
from evomerge.fitness.files.rows import read_rows, suffix_of
from evomerge.fitness.tokenization import RequestTokenizer
from evomerge.merge.scaling import with_scaled_weights
from evomerge.runtime.options import Options

_MAX_TOKENS = 128
_PROMPT_COLUMNS = ("prompt", "text")


class Question(NamedTuple):
    """Holds the prompts, and how they are to be answered."""

    prompts: Sequence[str]
    chat: bool | None  # None for a chat template's use wherever the merge has one
    max_tokens: int | None
    until: Sequence[str]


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

    def request(own: RequestTokenizer, number: int, prompt: str) -> GenerateRequest:
        limit = question.max_tokens or min(_MAX_TOKENS, own.max_length // 2)
        settings = {"until": list(question.until), "max_gen_toks": limit, "do_sample": False}
        with error_context(f"prompt {number}"):
            return own.generate(
                own.chat([{"role": "user", "content": prompt}], {}) if chats else prompt, settings, {}, None
            )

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
