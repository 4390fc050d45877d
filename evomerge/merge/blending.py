"""Turns a parameter-space merge into a lazy model: pairs the inputs' layers, and describes each merged tensor."""

import re
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

import xxhash

from evomerge.checkpoint.tensors import TensorKey
from evomerge.errors import InputError
from evomerge.merge.lazy import LazyModel, LazyTensor, LazyTensors, MergedTensor
from evomerge.merge.method import Value
from evomerge.merge.methods import METHODS
from evomerge.merge.saved import Blend, Coefficient


def resolve_blend(blend: Blend, models: Mapping[str, LazyModel], path_from: str | None) -> LazyModel:
    """Returns the lazy model of a blend, which keeps the layer path of the input named `path_from`, if any."""
    models = {name: _slice_layers(models[name], name, blend) for name in blend.inputs}
    reference = models[path_from or next(iter(blend.models))]
    if blend.layers is None:
        fallback = _align_layers(reference, models[blend.base], reference) if blend.base else reference
        models = {name: _align_layers(reference, model, fallback) for name, model in models.items()}
    base, inputs = models[blend.base] if blend.base else reference, [models[name] for name in blend.models]
    frozen = freeze_pattern(blend.freeze)

    def merge_group(layer: int | None, base_tensors: LazyTensors, input_tensors: list[LazyTensors]) -> LazyTensors:
        if any(
            [role for role, _ in lazy_tensors] != [role for role, _ in base_tensors] for lazy_tensors in input_tensors
        ):
            raise InputError(f"the layers that meet at depth {layer} are of different designs")
        lazy_tensors = []
        for (role, base_lazy), *versions in zip(base_tensors, *input_tensors, strict=True):
            name, others = str(TensorKey(layer, role)), tuple(lazy for _, lazy in versions)
            lazy_tensors.append(
                (role, base_lazy if frozen.search(name) else _merge_tensor(blend, name, base_lazy, others))
            )
        return tuple(lazy_tensors)

    layers = (
        layer._replace(
            lazy_tensors=merge_group(
                slot, base.layers[slot].lazy_tensors, [model.layers[slot].lazy_tensors for model in inputs]
            )
        )
        for slot, layer in enumerate(reference.layers)
    )
    return LazyModel(merge_group(None, base.ends, [model.ends for model in inputs]), tuple(layers))


def freeze_pattern(patterns: Iterable[str]) -> re.Pattern[str]:
    """Returns a regex that finds tensor names containing any of the patterns, in which * matches anything."""
    return re.compile("|".join(".*".join(map(re.escape, pattern.split("*"))) for pattern in patterns) or "(?!)")


@cache
def mask_key(seed: int, source: str, tensor: str) -> int:
    """Returns the int32 seed of the random DARE or DELLA mask for one tensor of one input."""
    return int.from_bytes(xxhash.xxh32_digest(f"{seed}\0{source}\0{tensor}".encode()), "big", signed=True)


def _slice_layers(model: LazyModel, name: str, blend: Blend) -> LazyModel:
    if blend.layers is None:
        return model
    start, stop = blend.layers[name]
    if stop > len(model.layers):
        raise InputError(f"layers {start} to {stop} are asked of '{name}', which has {len(model.layers)}")
    return LazyModel(model.ends, model.layers[start:stop])


def _align_layers(reference: LazyModel, model: LazyModel, fallback: LazyModel) -> LazyModel:
    """Returns `model` with its layers in the order of `reference`, and `fallback`'s layer where it lacks one."""
    if model.origins == reference.origins:
        return model
    by_origin = {layer.origin: layer for layer in reversed(model.layers)}
    return LazyModel(
        model.ends, tuple(by_origin.get(o, fallback.layers[slot]) for slot, o in enumerate(reference.origins))
    )


def _merge_tensor(blend: Blend, tensor: str, base: LazyTensor, inputs: tuple[LazyTensor, ...]) -> LazyTensor:
    """Returns the lazy merge of one tensor, or the first input itself where merging would change nothing."""
    method = METHODS[blend.method]
    used_base = base if blend.base and method.base != "unused" else None
    are_equal = all(lazy == (used_base or inputs[0]) for lazy in inputs)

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
    if are_equal and (used_base or method.is_idempotent(settings)):
        return inputs[0]
    keys = tuple([mask_key(blend.seed, name, tensor) for name in blend.models])
    correction = blend.fit.correction(tensor, inputs[0].shape) if blend.fit else None
    return MergedTensor(blend.method, used_base, inputs, tuple(settings.items()), keys, correction)
