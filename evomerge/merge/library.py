"""The models that a merge can name, and how a step of a merge becomes a model."""

import re
from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
import xxhash

from evomerge.checkpoint.compatibility import check_same_depth, check_shapes
from evomerge.checkpoint.layer_config import check_movable, layer_traits, restacked, with_layer_lists
from evomerge.checkpoint.location import Location
from evomerge.checkpoint.source import Source, open_sources
from evomerge.checkpoint.tensors import Key
from evomerge.errors import InputError, blaming
from evomerge.merge.description import FORMAT, Blend, Merge, Output, Route, Step
from evomerge.merge.folding import fold_scales
from evomerge.merge.methods import METHODS
from evomerge.merge.terms import Blended, Layer, Model, Term, Terms


class Library:
    """The sources, and the winner of each stage so far."""

    def __init__(self, sources: dict[str, Source], like: str, dtype: str | None = None) -> None:
        check_shapes(sources)
        self.sources = sources
        self.template = sources[like]
        self.dtype: torch.dtype = getattr(torch, dtype) if dtype else self.template.dtype
        self.output = Output(like=like, dtype=str(self.dtype).removeprefix("torch."))
        self.config = with_layer_lists(self.template.config)
        self.models = {name: self._model_of(source) for name, source in sources.items()}
        self.steps: list[Step] = []
        self._routed: set[str] = set()

    @classmethod
    def of_merge(cls, merge: Merge) -> "Library":
        library = cls(open_sources(merge.sources), merge.output.like, merge.output.dtype)
        for step in merge.stages:
            with blaming(f"stage '{step.name}'"):
                library.add(step)
        return library

    @classmethod
    def of_checkpoint(cls, location: Location, base: Location | None = None) -> "Library":
        return cls(open_sources({str(location): location}, base), str(location))

    @property
    def result(self) -> Model:
        """The last model, as it would be written."""
        return self.folded(next(reversed(self.models.values())))

    def add(self, step: Step) -> None:
        self.models[step.name] = self.resolve(step)
        self.steps.append(step)
        if isinstance(step, Route) or self._routed.intersection(step.inputs):
            self._routed.add(step.name)

    def describe(self, *further: Step) -> Merge:
        locations = {name: source.location for name, source in self.sources.items()}
        return Merge(format=FORMAT, sources=locations, stages=(*self.steps, *further), output=self.output)

    def resolve(self, step: Step) -> Model:
        if isinstance(step, Blend):
            return self._blend(step)
        return self._route(step) if isinstance(step, Route) else self.models[step.model]

    def folded(self, model: Model) -> Model:
        return fold_scales(model, self.config["model_type"])

    def config_of(self, model: Model) -> dict[str, Any]:
        if model.origins == list(range(self.template.depth)):
            return self.template.config
        return restacked(self.config, [layer.traits for layer in model.layers])

    def first_routed(self, names: Iterable[str]) -> str | None:
        """The first of these that has a searched path. A blend of them keeps that path and its scales."""
        return next((name for name in names if name in self._routed), None)

    def _model_of(self, source: Source) -> Model:
        config = self.config if source.depth == self.template.depth else with_layer_lists(source.config)
        terms: dict[int | None, list[tuple[str, Term]]] = {}
        for key in sorted(source.tensors, key=lambda key: key.role):
            terms.setdefault(key.layer, []).append((key.role, source.tensors[key]))
        layers = (Layer(tuple(terms[index]), index, layer_traits(config, index)) for index in range(source.depth))
        return Model(tuple(terms[None]), tuple(layers))

    def _route(self, route: Route) -> Model:
        check_movable(self.config)
        layers: list[Layer] = []
        for hop in route.path:
            if hop.layer >= len(self.models[hop.model].layers):
                raise InputError(f"'{hop.model}' has no layer {hop.layer}")
            layers.append(self.models[hop.model].layers[hop.layer]._replace(scale=hop.scale))
        return Model(self.models[route.ends].ends, tuple(layers))

    def _blend(self, blend: Blend) -> Model:
        routed = self.first_routed(blend.weights)
        if routed is None:
            check_same_depth({name: self.sources[name] for name in blend.inputs if name in self.sources})
        frame = self.models[routed or next(iter(blend.weights))]
        base = _along(frame, self.models[blend.base], frame) if blend.base else frame
        inputs = [_along(frame, self.models[name], base) for name in blend.weights]
        frozen = freezing(blend.freeze)

        def blended(layer: int | None, base_terms: Terms, input_terms: list[Terms]) -> Terms:
            terms = []
            for (role, base_term), *versions in zip(base_terms, *input_terms, strict=True):
                name = str(Key(layer, role))
                others = tuple(term for _, term in versions)
                terms.append((role, base_term if frozen.search(name) else _blend_term(blend, name, base_term, others)))
            return tuple(terms)

        layers = (
            layer._replace(terms=blended(slot, base.layers[slot].terms, [model.layers[slot].terms for model in inputs]))
            for slot, layer in enumerate(frame.layers)
        )
        return Model(blended(None, base.ends, [model.ends for model in inputs]), tuple(layers))


def freezing(patterns: Iterable[str]) -> re.Pattern[str]:
    """Finds the names that contain one of the patterns, in which * stands for anything."""
    return re.compile("|".join(".*".join(map(re.escape, pattern.split("*"))) for pattern in patterns) or "(?!)")


def _along(frame: Model, model: Model, stand_in: Model) -> Model:
    """`model`'s version of the layer at each slot of `frame`, or `stand_in`'s where it has none."""
    if model.origins == frame.origins:
        return model
    by_origin = {layer.origin: layer for layer in reversed(model.layers)}
    return Model(model.ends, tuple(by_origin.get(o, stand_in.layers[slot]) for slot, o in enumerate(frame.origins)))


def _blend_term(blend: Blend, tensor: str, base: Term, inputs: tuple[Term, ...]) -> Term:
    method = METHODS[blend.method]
    if not method.needs_base:
        base = inputs[0]
    if (method.needs_base or blend.normalize) and all(term == base for term in inputs):
        return base

    def at_tensor(coefficient: float | dict[str, float]) -> float:
        if isinstance(coefficient, dict) and tensor not in coefficient:
            raise InputError(f"no coefficient is given for {tensor}")
        return coefficient[tensor] if isinstance(coefficient, dict) else coefficient

    return Blended(
        blend.method,
        blend.normalize,
        base,
        inputs,
        tuple(map(at_tensor, blend.weights.values())),
        tuple(at_tensor(blend.densities.get(name, 1.0)) for name in blend.weights),
        tuple(mask_key(blend.seed, name, tensor) for name in blend.weights),
    )


@cache
def mask_key(seed: int, source: str, tensor: str) -> int:
    return int.from_bytes(xxhash.xxh32_digest(f"{seed}\0{source}\0{tensor}".encode()), "big", signed=True)
