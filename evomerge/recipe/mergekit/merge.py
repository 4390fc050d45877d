"""A mergekit config as one of our merges: a blend for each slice, and a path through those."""

import logging
from collections.abc import Sequence
from typing import Any

from pydantic import ValidationError

from evomerge.checkpoint.location import Location, short_names
from evomerge.checkpoint.opening import open_sources
from evomerge.checkpoint.output import UNION, Output, TokenRow
from evomerge.checkpoint.source import Source
from evomerge.checkpoint.tensors import Key, is_before_the_layers, same_values
from evomerge.errors import InputError, blaming
from evomerge.merge.description import FORMAT, Blend, Coefficient, Hop, Merge, Route, Step
from evomerge.merge.library import Library
from evomerge.merge.methods import METHODS
from evomerge.recipe.mergekit.chat_templates import chat_template
from evomerge.recipe.mergekit.config import Config, Input, Slice, SliceInput
from evomerge.recipe.mergekit.parameters import WITHOUT_EFFECT, their_names, value_of

log = logging.getLogger(__name__)

_BASE_IS_THE_FIRST_INPUT = ("slerp", "nearswap", "arcee_fusion")


def translate(config: Config) -> Library:
    locations = list(dict.fromkeys(config.locations()))
    names = dict(zip(locations, short_names(locations, [UNION]), strict=True))
    sources = open_sources({name: location for location, name in names.items()})
    base = names[config.base_model] if config.base_model else None
    output = _output(config, names, sources)
    translator = _Translator(config, names, Library(sources, output, base))
    steps = translator.steps()
    sources |= {alias: sources[name] for alias, name in translator.aliases.items()}
    pinned = {name: source.location for name, source in sources.items()}
    return Library.of_merge(Merge(format=FORMAT, sources=pinned, base=base, stages=steps, output=output), sources)


def _output(config: Config, names: dict[Location, str], sources: dict[str, Source]) -> Output:
    like = max(sources, key=lambda name: sources[name].host is not None)
    for name, source in sources.items():
        ours, theirs = (each.host.carried if each.host else {} for each in (sources[like], source))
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


class _Translator:
    def __init__(self, config: Config, names: dict[Location, str], library: Library) -> None:
        self._config, self._names, self._library = config, names, library
        self.aliases: dict[str, str] = {}  # for a model that one slice uses twice

    def steps(self) -> tuple[Step, ...]:
        slices = self._config.module.slices or [self._whole_models()]
        self._mention_unused(slices)
        blends, depth = [], 0
        for index, each in enumerate(slices):
            with blaming(f"slice {index + 1}" if len(slices) > 1 else self._config.merge_method):
                blends.append(self._blend(each, index, len(slices), depth))
            depth += _length(each)
        if len(blends) == 1:
            return tuple(blends)
        path = [Hop(blend.name, layer) for blend, s in zip(blends, slices, strict=True) for layer in range(_length(s))]
        return *blends, Route(name="the stack", ends=blends[0].name, exit=blends[-1].name, path=tuple(path))

    def _whole_models(self) -> Slice:
        return Slice.model_construct(sources=[*map(self._whole, self._config.module.models or [])], parameters={})

    def _whole(self, each: Input) -> SliceInput:
        depth = self._library.sources[self._names[each.model]].depth
        return SliceInput.model_construct(model=each.model, parameters=each.parameters, layer_range=(0, depth))

    def _roles(self, piece: Slice) -> tuple[str, SliceInput | None, list[SliceInput]]:
        """Our method, its base and its inputs."""
        method, location = self._config.merge_method, piece.base_model or self._config.base_model
        base = next((source for source in piece.sources if source.model == location), None)
        others = [source for source in piece.sources if source is not base]
        if base is None and location is not None and method != "passthrough":
            if len({source.layer_range for source in others}) > 1 and self._config.module.slices:
                raise InputError("the base model must be among its sources, so that its layers are known")
            base = SliceInput.model_construct(model=location, parameters={}, layer_range=others[0].layer_range)
        has_own_place = METHODS[method].base != "unused" or method in _BASE_IS_THE_FIRST_INPUT
        if base is None and has_own_place and METHODS[method].base != "optional":
            raise InputError(f"{method} needs a 'base_model'")
        if base is None or not others:
            return method if others else "passthrough", None, piece.sources
        if has_own_place:
            return (method, None, [base, *others]) if method in _BASE_IS_THE_FIRST_INPUT else (method, base, others)
        is_weighed = any("weight" in scope for scope in self._scopes(piece, base))
        return method, None, [base, *others] if is_weighed or method == "karcher" else others

    def _blend(self, piece: Slice, index: int, slices: int, depth: int) -> Blend:
        method, base, inputs = self._roles(piece)
        members = self._named([*inputs, *([base] if base else [])])
        if len({_span(source) for source in members.values()}) > 1 or _length(piece) < 1:
            raise InputError("its models must give the same number of layers, and at least one")
        for name, source in members.items():
            if source.layer_range[1] > (has := self._library.sources[self._names[source.model]].depth):
                raise InputError(f"layer_range {list(source.layer_range)} is asked of '{name}', which has {has} layers")
        frame = self._library.sources[self._names[inputs[0].model]]
        first, length = inputs[0].layer_range[0], _length(piece)
        keys = [key for key in frame.tensors if key.layer is None or 0 <= key.layer - first < length]
        keys = [key if key.layer is None else Key(key.layer - first, key.role) for key in keys]

        def coefficient(parameter: str, source: SliceInput | None) -> Coefficient:
            values, scopes = {}, self._scopes(piece, source)
            for key in keys:
                layer = key.layer if key.layer is None else key.layer + (source.layer_range[0] if source else depth)
                tensor = frame.naming.name(Key(layer, key.role))
                position = 0 if key.layer is None else key.layer / (length - 1) if length > 1 else 1
                value = value_of(method, parameter, scopes, tensor, position)
                is_used = key.layer is not None or index == (0 if is_before_the_layers(key.role) else slices - 1)
                if value is None and is_used:
                    whose = f" of {source.model}" if source else ""
                    raise InputError(f"the parameter '{parameter}' is missing for {tensor}{whose}")
                values[str(key)] = 1.0 if value is None else value
            return values if len(set(values.values())) > 1 else next(iter(values.values()))

        known, names = METHODS[method].parameters, list(members)
        is_whole = all(source.layer_range == (0, self._library.template.depth) for source in members.values())
        is_whole &= all(self._library.sources[self._names[s.model]].depth == length for s in members.values())
        try:
            return Blend(
                name=f"slice {index + 1}" if slices > 1 else "the merge",
                method=method,
                base=names[-1] if base else None,
                seed=index,
                layers=None if is_whole else {name: source.layer_range for name, source in members.items()},
                parameters={p: coefficient(p, None) for p in their_names(method) if not known[p].per_input},
                models={
                    name: {p: coefficient(p, source) for p in their_names(method) if known[p].per_input}
                    for name, source in zip(names, inputs, strict=False)
                },
            )
        except ValidationError as error:
            raise InputError(error.errors()[0]["msg"].removeprefix("Value error, ")) from error

    def _named(self, sources: Sequence[SliceInput]) -> dict[str, SliceInput]:
        named: dict[str, SliceInput] = {}
        for source in sources:
            name = alias = self._names[source.model]
            while alias in named:
                alias += " again"
                self.aliases[alias] = name
            named[alias] = source
        return named

    def _scopes(self, piece: Slice, source: SliceInput | None) -> list[dict[str, Any]]:
        return [
            source.parameters if source else {},
            piece.parameters,
            self._config.module.parameters,
            self._config.parameters,
        ]

    def _mention_unused(self, slices: Sequence[Slice]) -> None:
        method = self._config.merge_method
        own = {theirs for ours, theirs in their_names(method).items() if METHODS[method].parameters[ours].per_input}
        unused = {name for each in slices for source in each.sources for name in source.parameters} - own
        shared = {name for each in slices for scope in self._scopes(each, None) for name in scope}
        if unused := (unused | (shared - set(their_names(method).values()))) - set(WITHOUT_EFFECT):
            log.warning(
                "These parameters have no effect where they stand, as in mergekit: %s.", ", ".join(sorted(unused))
            )


def _span(source: SliceInput) -> int:
    return source.layer_range[1] - source.layer_range[0]


def _length(piece: Slice) -> int:
    return _span(piece.sources[0])
