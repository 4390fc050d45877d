"""Evaluates each source model as it was published, so that the merge gets no unfair lead over it."""

import logging
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from evomerge.checkpoint.alignment import eos_token_ids
from evomerge.checkpoint.architecture import hf_config
from evomerge.checkpoint.compatibility import config_conflicts
from evomerge.checkpoint.source import Source
from evomerge.engine.native.sampler import WITHOUT_EFFECT
from evomerge.errors import InputError
from evomerge.fitness.evaluator import Baseline, Evaluator
from evomerge.fitness.results import DocumentBatch, Evaluation
from evomerge.fitness.task import Task
from evomerge.fitness.tokenization import RequestTokenizer
from evomerge.merge.lazy import LazyModel
from evomerge.merge.sources import Sources

log = logging.getLogger(__name__)

_CUT_OFF_WARNING_SHARE = 0.2
_ADVICE = "raise it with `generation: {max_gen_toks: N}`"


def evaluate_baselines(
    evaluator: Evaluator, baselines: Mapping[str, Baseline], batches: Sequence[DocumentBatch]
) -> dict[str, Evaluation]:
    """Returns each baseline's scores. Those that share a tokenizer are evaluated together."""
    found: dict[str, Evaluation] = {}
    for tokenizer, models in _by_tokenizer(baselines).items():
        found |= zip(models, evaluator.evaluate([*models.values()], batches, tokenizer), strict=True)
    for result in (result for evaluation in found.values() for result in evaluation.tasks):
        if not result.has_values:
            raise InputError(f"{result.batch.task.name} reports no {result.batch.task.metric} for any document")
    return {name: found[name] for name in baselines}


def anticipate_baselines(
    evaluator: Evaluator, baselines: Mapping[str, Baseline], batches: Sequence[DocumentBatch]
) -> None:
    """Lets idle workers do the work of a later `evaluate_baselines`. Nobody sees its results before that."""
    evaluator.anticipate({own: [*models.values()] for own, models in _by_tokenizer(baselines).items()}, batches)


def _by_tokenizer(baselines: Mapping[str, Baseline]) -> dict[RequestTokenizer | None, dict[str, LazyModel]]:
    groups: dict[RequestTokenizer | None, dict[str, LazyModel]] = {}
    for name, (model, tokenizer) in baselines.items():
        groups.setdefault(tokenizer, {})[name] = model
    return groups


def make_baseline(
    sources: Sources,
    name: str,
    result: RequestTokenizer,
    tasks: Sequence[Task],
    now: datetime,
    keeps_chat: bool = False,
) -> Baseline:
    """Returns a source with its own tokenizer, chat template and configs, where they differ from the merged model's.

    `result` is the merged model's request tokenizer. `keeps_chat` says that a task of chats will be added.
    """
    source, template = sources.originals[name], sources.template
    if any(task.has_images for task in tasks):  # a text model needs the merged model's vision tower to see images
        return Baseline(sources.models[name], None)
    own = result.tokenizer if source.aux_files == template.aux_files else source.tokenizer()
    own.chat_template = own.chat_template or result.tokenizer.chat_template
    source_settings, merged_settings = (
        _generation_settings(source, own),
        _generation_settings(template, result.tokenizer),
    )
    generates = keeps_chat or any(task.documents[0].lm_task.output_type == "generate_until" for task in tasks)
    defaults = {
        key: source_settings.get(key)
        for key in source_settings | merged_settings
        if generates and source_settings.get(key) != merged_settings.get(key)
    }
    request_tokenizer = RequestTokenizer(own, hf_config(source.config), now, defaults)

    has_same_vocab_size = source.config.get("vocab_size") == template.config.get("vocab_size")
    if config_conflicts(source, template) or not has_same_vocab_size or own.get_vocab() != result.tokenizer.get_vocab():
        return Baseline(sources.original(name), request_tokenizer)
    chats = keeps_chat or any(task.settings.uses_chat for task in tasks)
    is_alike = not defaults and _tokenization_key(request_tokenizer, chats) == _tokenization_key(result, chats)
    return Baseline(sources.models[name], None if is_alike else request_tokenizer)


def _generation_settings(source: Source, tokenizer: Any) -> dict[str, Any]:
    settings = {key: value for key, value in source.generation_config.items() if key not in WITHOUT_EFFECT}
    return settings | {"eos_token_id": sorted(eos_token_ids(source.generation_config, tokenizer))}


def _tokenization_key(request_tokenizer: RequestTokenizer, chats: bool) -> tuple[Any, ...]:
    """Returns all that decides how a text is tokenised. A tokenizer that cannot be serialised equals only itself."""
    tokenizer = request_tokenizer.tokenizer
    rules = tokenizer.backend_tokenizer.to_str() if hasattr(tokenizer, "backend_tokenizer") else id(tokenizer)
    chat = (tokenizer.chat_template, tokenizer.special_tokens_map) if chats else None
    return rules, tokenizer.bos_token_id, tokenizer.eos_token_id, request_tokenizer.max_length, chat


def check_cut_off(task: Task, baselines: Sequence[Evaluation]) -> None:
    """Warns if every source often reaches the token limit on a task; truncated completions are still graded.

    It raises instead if the task guides the search and no completion gets past its reasoning, because then there is no
    answer to grade.
    """
    shares = [result.cut_off[task.name] for result in baselines if task.name in result.cut_off]
    settings = task.settings
    # For a one-line answer from a user's file, the token limit already exceeds the correct answer's length.
    is_ample = settings.data is not None and settings.is_one_line and not (settings.think_end or settings.generation)
    if is_ample or not shares or min(shares) < _CUT_OFF_WARNING_SHARE:
        return
    written = [each for result in baselines for each in result.of(task).written if each]
    end = settings.think_end
    if end and task.guides_search and all(each.cut_off and end not in each.text for each in written):
        raise InputError(
            f"on {task.name}, every answer of every source reached the token limit before '{end}'; {_ADVICE}"
        )
    log.warning(
        "On %s, %.0f%% or more of each source's answers reach the token limit; %s.",
        task.name,
        100 * min(shares),
        _ADVICE,
    )
