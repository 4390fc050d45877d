"""How a blend becomes a model: which layers meet, and each tensor's term."""

import re
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

import xxhash

from evomerge.checkpoint.tensors import Key
from evomerge.errors import InputError
from evomerge.merge.description import Blend, Coefficient
from evomerge.merge.method import Value
from evomerge.merge.methods import METHODS
from evomerge.merge.terms import Blended, Model, Term, Terms


def blended(blend: Blend, models: Mapping[str, Model], routed: str | None) -> Model:
    """The result keeps the path of the input `routed`, if there is one."""
    models = {name: _cut(models[name], name, blend) for name in blend.inputs}
    frame = models[routed or next(iter(blend.models))]
    if blend.layers is None:
        stand_in = _along(frame, models[blend.base], frame) if blend.base else frame
        models = {name: _along(frame, model, stand_in) for name, model in models.items()}
    base, inputs = models[blend.base] if blend.base else frame, [models[name] for name in blend.models]
    frozen = freezing(blend.freeze)

    def part(layer: int | None, base_terms: Terms, input_terms: list[Terms]) -> Terms:
        if any([role for role, _ in terms] != [role for role, _ in base_terms] for terms in input_terms):
            raise InputError(f"the layers that meet at depth {layer} are of different designs")
        terms = []
        for (role, base_term), *versions in zip(base_terms, *input_terms, strict=True):
            name, others = str(Key(layer, role)), tuple(term for _, term in versions)
            terms.append((role, base_term if frozen.search(name) else _term(blend, name, base_term, others)))
        return tuple(terms)

    layers = (
        layer._replace(terms=part(slot, base.layers[slot].terms, [model.layers[slot].terms for model in inputs]))
        for slot, layer in enumerate(frame.layers)
    )
    return Model(part(None, base.ends, [model.ends for model in inputs]), tuple(layers))


def freezing(patterns: Iterable[str]) -> re.Pattern[str]:
    """Finds the names that contain one of the patterns, in which * stands for anything."""
    return re.compile("|".join(".*".join(map(re.escape, pattern.split("*"))) for pattern in patterns) or "(?!)")


@cache
def mask_key(seed: int, source: str, tensor: str) -> int:
    return int.from_bytes(xxhash.xxh32_digest(f"{seed}\0{source}\0{tensor}".encode()), "big", signed=True)


def _cut(model: Model, name: str, blend: Blend) -> Model:
    if blend.layers is None:
        return model
    start, stop = blend.layers[name]
    if stop > len(model.layers):
        raise InputError(f"layers {start} to {stop} are asked of '{name}', which has {len(model.layers)}")
    return Model(model.ends, model.layers[start:stop])


def _along(frame: Model, model: Model, stand_in: Model) -> Model:
    """`model`'s version of the layer at each slot of `frame`, or `stand_in`'s where it has none."""
    if model.origins == frame.origins:
        return model
    by_origin = {layer.origin: layer for layer in reversed(model.layers)}
    return Model(model.ends, tuple(by_origin.get(o, stand_in.layers[slot]) for slot, o in enumerate(frame.origins)))


def _term(blend: Blend, tensor: str, base: Term, inputs: tuple[Term, ...]) -> Term:
    method = METHODS[blend.method]
    used_base = base if blend.base and method.base != "unused" else None
    are_equal = all(term == (used_base or inputs[0]) for term in inputs)

    def value(given: Mapping[str, Coefficient], name: str) -> Value:
        coefficient = given.get(name, default := method.parameters[name].default)
        if not isinstance(coefficient, dict):
            return coefficient
        if tensor not in coefficient and not are_equal:
            raise InputError(f"no {name} is given for {tensor}")
        return coefficient.get(tensor, default)

    settings: dict[str, Any] = {
        name: tuple([value(own, name) for own in blend.models.values()])
        if each.per_input
        else value(blend.parameters, name)
        for name, each in method.parameters.items()
    }
    if are_equal and (used_base or method.keeps_equal(settings)):
        return inputs[0]
    keys = tuple([mask_key(blend.seed, name, tensor) for name in blend.models])
    return Blended(blend.method, used_base, inputs, tuple(settings.items()), keys)
