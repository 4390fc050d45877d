"""Each source as it was published, so that the merge gets no unfair lead over it."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

from evomerge.checkpoint.alignment import end_tokens
from evomerge.checkpoint.compatibility import conflicts
from evomerge.checkpoint.layer_config import stock_config
from evomerge.checkpoint.source import Source
from evomerge.engine.choosing import WITHOUT_EFFECT
from evomerge.evolve.workbench import Baseline
from evomerge.fitness.encoding import Encoder
from evomerge.fitness.task import Task
from evomerge.merge.library import Library


def baseline(library: Library, name: str, result: Encoder, tasks: Sequence[Task], now: datetime) -> Baseline:
    """Returns a source with its own tokenizer, chat template and configs, wherever they differ from the result's."""
    source, template = library.originals[name], library.template
    if any(task.has_images for task in tasks):  # a text model sees only through the result's tower
        return Baseline(library.models[name], None)
    own = result.tokenizer if source.companions == template.companions else source.tokenizer()
    own.chat_template = own.chat_template or result.tokenizer.chat_template
    ours, theirs = _generation_settings(source, own), _generation_settings(template, result.tokenizer)
    generates = any(task.documents[0].subject.output_type == "generate_until" for task in tasks)
    defaults = {key: ours.get(key) for key in ours | theirs if generates and ours.get(key) != theirs.get(key)}
    encoder = Encoder(own, stock_config(source.config), now, defaults)

    has_same_rows = source.config.get("vocab_size") == template.config.get("vocab_size")
    if conflicts(source, template) or not has_same_rows or own.get_vocab() != result.tokenizer.get_vocab():
        return Baseline(library.original(name), encoder)
    chats = any(task.settings.uses_chat for task in tasks)
    is_alike = not defaults and _behaviour(encoder, chats) == _behaviour(result, chats)
    return Baseline(library.models[name], None if is_alike else encoder)


def _generation_settings(source: Source, tokenizer: Any) -> dict[str, Any]:
    settings = {key: value for key, value in source.generation_config.items() if key not in WITHOUT_EFFECT}
    return settings | {"eos_token_id": sorted(end_tokens(source.generation_config, tokenizer))}


def _behaviour(encoder: Encoder, chats: bool) -> tuple[Any, ...]:
    """All that decides which tokens a text becomes. A tokenizer that cannot describe itself equals only itself."""
    tokenizer = encoder.tokenizer
    rules = tokenizer.backend_tokenizer.to_str() if hasattr(tokenizer, "backend_tokenizer") else id(tokenizer)
    chat = (tokenizer.chat_template, tokenizer.special_tokens_map) if chats else None
    return rules, tokenizer.bos_token_id, tokenizer.eos_token_id, encoder.max_length, chat
