"""Each source at its best, so that the merge gets no unfair lead over it."""

from typing import Any

from evomerge.api.preparing import Prepared
from evomerge.checkpoint.alignment import end_tokens
from evomerge.checkpoint.compatibility import conflicts
from evomerge.checkpoint.layer_config import stock_config
from evomerge.evolve.workbench import Baseline
from evomerge.fitness.encoding import Encoder


def baseline(prepared: Prepared, name: str) -> Baseline:
    """In its own chat template, vocabulary and config, wherever the result's would change what it does."""
    library, tasks = prepared.library, prepared.agenda.every_task
    source, as_merged = library.originals[name], Baseline(library.models[name], None)
    computes_otherwise = bool(conflicts(source, library.template))
    is_alike = source.companions == library.template.companions and not computes_otherwise
    if is_alike or any(task.has_images for task in tasks):  # a text model sees only through the result's tower
        return as_merged
    own, result = source.tokenizer(), prepared.tokenizer
    chats = any(task.settings.uses_chat for task in tasks)
    chats_otherwise = chats and bool(own.chat_template) and own.chat_template != result.chat_template
    splits_otherwise = _ordinary(own, result) != _ordinary(result, own)
    if not (chats_otherwise or splits_otherwise or computes_otherwise):
        return as_merged
    own.chat_template = own.chat_template or result.chat_template
    encoder = Encoder(own, stock_config(source.config), prepared.now, end_tokens(source.generation_config, own))
    is_compatible = own.get_vocab() == result.get_vocab() and not computes_otherwise
    return Baseline(library.models[name] if is_compatible else library.original(name), encoder)


def _ordinary(tokenizer: Any, other: Any) -> set[str]:
    return set(tokenizer.get_vocab()) - set(tokenizer.get_added_vocab()) - set(other.get_added_vocab())
