"""Translates a mergekit config into a merge graph: a `Blend` for each slice, and a `LayerPath` that stacks them."""

import logging
from collections.abc import Sequence
from typing import Any

from evomerge.checkpoint.loading import open_sources
from evomerge.checkpoint.location import Location, short_names
from evomerge.checkpoint.output import UNION, Output, TokenRow
from evomerge.checkpoint.source import Source
from evomerge.checkpoint.tensors import same_values
from evomerge.errors import InputError, error_context
from evomerge.merge.graph import MergeGraph
from evomerge.merge.methods import METHODS
from evomerge.merge.saved import Blend, Hop, LayerPath, SavedStage
from evomerge.merge.sources import Sources, default_like
from evomerge.recipe.mergekit.chat_templates import chat_template
from evomerge.recipe.mergekit.config import MergekitConfig, Slice, SliceInput
from evomerge.recipe.mergekit.parameters import WITHOUT_EFFECT, mergekit_names
from evomerge.recipe.mergekit.slices import REPEAT_SUFFIX, Position, SliceTranslator

log = logging.getLogger(__name__)


def translate(config: MergekitConfig) -> MergeGraph:
    """Opens the models that a mergekit config names, and returns the equivalent merge graph."""
    locations = list(dict.fromkeys(config.locations()))
    names = dict(zip(locations, short_names(locations, [UNION]), strict=True))
    sources = open_sources({name: location for location, name in names.items()})
    base = names[config.base_model] if config.base_model else None
    output = _output(config, names, sources)
    aligned = Sources(sources, output, base)
    stages = _steps(config, names, {location: aligned.aligned[name] for location, name in names.items()})
    if repeated := {name for stage in stages if isinstance(stage, Blend) for name in stage.inputs} - sources.keys():
        aligned = Sources(
            sources | {name: sources[name.partition(REPEAT_SUFFIX)[0]] for name in sorted(repeated)}, output, base
        )
    return MergeGraph.of(aligned, stages)


def _output(config: MergekitConfig, names: dict[Location, str], sources: dict[str, Source]) -> Output:
    like = default_like(sources, prefers_chat=False)
    for name, source in sources.items():
        ours, theirs = (each.vlm.non_text_tensors if each.vlm else {} for each in (sources[like], source))
        if not all(key in ours and same_values(ours[key], tensor) for key, tensor in theirs.items()):
            raise InputError(f"'{like}' and '{name}' have different vision towers, and only language models are merged")
    keys: dict[str, Any] = {"like": like, "dtype": config.out_dtype or config.dtype}
    if vocabulary := config.vocabulary:
        chosen = vocabulary.source
        keys["tokenizer"] = names[chosen] if isinstance(chosen, Location) else UNION if chosen == UNION else like
        keys["pad_to_multiple_of"] = vocabulary.pad_to_multiple_of or 1
        keys["tokens"] = {
            token: TokenRow(
                source=each.source.model and names[each.source.model], token=each.source.token,
                token_id=each.source.token_id, force=each.force,
            )
            for token, each in (vocabulary.tokens or {}).items()
        }  # fmt: skip
    return Output(**keys, chat_template=chat_template(config.chat_template, sources.values()))


def _steps(config: MergekitConfig, names: dict[Location, str], sources: dict[Location, Source]) -> list[SavedStage]:
    whole = [
        SliceInput.model_construct(**dict(each), layer_range=(0, sources[each.model].depth))
        for each in config.module.models or []
    ]
    slices = config.module.slices or [Slice.model_construct(sources=whole, parameters={})]
    _mention_unused(config, slices)
    blends, path = list[SavedStage](), list[Hop]()
    for number, piece in enumerate(slices):
        name = f"slice {number + 1}" if len(slices) > 1 else "the merge"
        with error_context(name):
            position = Position(number, len(path), is_last=piece is slices[-1])
            blends.append(SliceTranslator(config, piece, position, sources).blend(name, names))
        path += [Hop(name, layer) for layer in range(piece.sources[0].length)]
    stack = LayerPath(name="the stack", ends=blends[0].name, exit=blends[-1].name, path=tuple(path))
    return [*blends, stack] if len(blends) > 1 else blends


def _mention_unused(config: MergekitConfig, slices: Sequence[Slice]) -> None:
    """Warns of the parameters that the merge method does not read where they are given."""
    names, known = mergekit_names(config.merge_method), METHODS[config.merge_method].parameters
    per_model = {name for piece in slices for source in piece.sources for name in source.parameters}
    shared = {name for piece in slices for name in piece.parameters} | {*config.parameters, *config.module.parameters}
    unused = (per_model - {names[ours] for ours in names if known[ours].per_input}) | (shared - set(names.values()))
    if unused := unused - set(WITHOUT_EFFECT):
        log.warning("These parameters have no effect where they stand, as in mergekit: %s.", ", ".join(sorted(unused)))
