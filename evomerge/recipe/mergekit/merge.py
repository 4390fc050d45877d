"""Translates a mergekit config into a merge graph: a `Blend` for each slice, and a `LayerPath` that stacks them."""

import logging
from collections.abc import Iterable, Sequence
from typing import Any

from evomerge.checkpoint.compatibility import check_configs_agree, config_conflicts
from evomerge.checkpoint.loading import open_sources
from evomerge.checkpoint.location import Location, short_names
from evomerge.checkpoint.output import UNION, Output, TokenRow
from evomerge.checkpoint.source import Source
from evomerge.checkpoint.tensors import StoredTensor, same_values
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


def translate(configs: Sequence[MergekitConfig]) -> MergeGraph:
    """Opens the models that a mergekit file names, and returns the equivalent merge graph.

    The last of the file's documents is the result. Each may use the earlier ones by their `name`.
    """
    earlier = _named_merges(configs)
    locations = list(
        dict.fromkeys(each for config in configs[::-1] for each in config.locations() if each not in earlier)
    )
    names = dict(
        zip(locations, short_names(locations, [UNION, *(str(each.name) for each in configs[:-1])]), strict=True)
    )
    sources = open_sources({name: location for location, name in names.items()})
    # Where a source is needed in place of a merge, as for its config, that merge's base or first model stands in.
    stand_ins = dict(names)
    for location, config in earlier.items():
        stand_ins[location] = stand_ins[next(config.locations())]
    base = stand_ins[configs[-1].base_model] if configs[-1].base_model else None
    output = _output(configs, stand_ins, sources)
    _check_conflicts(configs[-1], sources, str(output.like))
    aligned = Sources(sources, output, base)
    frames = {location: aligned.aligned[name] for location, name in stand_ins.items()}
    depths, stages = {location: frame.depth for location, frame in frames.items()}, list[SavedStage]()
    for location, config in earlier.items():
        stages += _steps(config, names, frames, depths, is_one_of_several=True)
        stacked = sum(each.sources[0].length for each in config.module.slices or ())
        names[location], depths[location] = stages[-1].name, stacked or depths[next(config.locations())]
    stages += _steps(configs[-1], names, frames, depths, is_one_of_several=bool(earlier))
    used = {name for stage in stages if isinstance(stage, Blend) for name in stage.inputs}
    repeated = {name: name.partition(REPEAT_SUFFIX)[0] for name in sorted(used - {*names.values()})}
    if not sources.keys() >= {*repeated.values()}:
        raise InputError("one slice uses the result of another document twice, which is not supported")
    if repeated:
        aligned = Sources(sources | {name: sources[original] for name, original in repeated.items()}, output, base)
    return MergeGraph.of(aligned, stages)


def _named_merges(configs: Sequence[MergekitConfig]) -> dict[Location, MergekitConfig]:
    """Returns the documents before the last, by the location through which others refer to them."""
    merges: dict[Location, MergekitConfig] = {}
    for place, config in enumerate(configs[:-1]):
        uses = {each for later in configs[place + 1 :] for each in later.locations() if each.hub == config.name}
        if config.name is None or len(uses) != 1 or not merges.keys().isdisjoint(uses):
            raise InputError(
                f"document {place + 1} needs a `name` of its own, which a later document uses as a model: "
                "only the last document is written"
            )
        merges[uses.pop()] = config
    return merges


def _check_conflicts(config: MergekitConfig, sources: dict[str, Source], like: str) -> None:
    """Refuses models whose configs compute differently, unless `base_model` says whose the result takes."""
    if config.base_model is None:
        return check_configs_agree(sources, "`base_model`")
    for name, source in sources.items():
        for key, (kept, other) in config_conflicts(sources[like], source).items():
            log.warning("The result takes %s = %s from '%s', but '%s' was made for %s.", key, kept, like, name, other)


def _towers_differ(sources: Iterable[Source]) -> bool:
    def are_equal(first: Any, second: Any) -> bool:
        are_stored = isinstance(first, StoredTensor) and isinstance(second, StoredTensor)
        return same_values(first, second) if are_stored else bool(first == second)

    towers = [source.vlm.non_text_tensors for source in sources if source.vlm]
    return not all(are_equal(towers[0].get(name), tensor) for each in towers[1:] for name, tensor in each.items())


def _output(configs: Sequence[MergekitConfig], names: dict[Location, str], sources: dict[str, Source]) -> Output:
    """Returns the output settings. A tokenizer or chat template that the last document lacks is an earlier one's."""
    first = names[next(configs[-1].locations())]
    like = default_like({first: sources[first]} | sources, prefers_chat=False)
    keys: dict[str, Any] = {"like": like, "dtype": configs[-1].out_dtype or configs[-1].dtype}
    keys["merge_towers"] = _towers_differ(sources.values())
    template = next((config.chat_template for config in configs[::-1] if config.chat_template), None)
    if vocabulary := next((config.vocabulary for config in configs[::-1] if config.vocabulary), None):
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
    return Output(**keys, chat_template=chat_template(template, sources.values()))


def _steps(
    config: MergekitConfig, names: dict[Location, str], frames: dict[Location, Source], depths: dict[Location, int],
    is_one_of_several: bool,
) -> list[SavedStage]:  # fmt: skip
    whole = [
        SliceInput.model_construct(**dict(each), layer_range=(0, depths[each.model]))
        for each in config.module.models or []
    ]
    prefix = f"{config.name}: " if config.name and is_one_of_several else ""
    slices = config.module.slices or [Slice.model_construct(sources=whole, parameters={})]
    _mention_unused(config, slices)
    blends, path = list[SavedStage](), list[Hop]()
    for number, piece in enumerate(slices):
        name = prefix + (f"slice {number + 1}" if len(slices) > 1 else "the merge")
        with error_context(name):
            position = Position(number, len(path), is_last=piece is slices[-1])
            blends.append(
                SliceTranslator(config, piece, position, frames, depths).blend(name, names, is_one_of_several)
            )
        path += [Hop(name, layer) for layer in range(piece.sources[0].length)]
    stack = LayerPath(name=f"{prefix}the stack", ends=blends[0].name, exit=blends[-1].name, path=tuple(path))
    return [*blends, stack] if len(blends) > 1 else blends


def _mention_unused(config: MergekitConfig, slices: Sequence[Slice]) -> None:
    """Warns of the parameters that the merge method does not read where they are given."""
    names, known = mergekit_names(config.merge_method), METHODS[config.merge_method].parameters
    per_model = {name for piece in slices for source in piece.sources for name in source.parameters}
    shared = {name for piece in slices for name in piece.parameters} | {*config.parameters, *config.module.parameters}
    unused = (per_model - {names[ours] for ours in names if known[ours].per_input}) | (shared - set(names.values()))
    if unused := unused - set(WITHOUT_EFFECT):
        log.warning("These parameters have no effect where they stand, as in mergekit: %s.", ", ".join(sorted(unused)))
