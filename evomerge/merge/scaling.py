"""Turns a source up or down, by multiplying all its merge weights."""

import math
from collections.abc import Mapping

from evomerge.errors import InputError, suggestion
from evomerge.merge.graph import MergeGraph
from evomerge.merge.methods import METHODS
from evomerge.merge.saved import Blend, Coefficient, SavedStage


def with_scaled_weights(graph: MergeGraph, factors: Mapping[str, float]) -> MergeGraph:
    """Returns the graph in which each named model's weights, in every blend, are multiplied by its factor."""
    blends = [stage for stage in graph.stages if isinstance(stage, Blend) and _has_weights(stage)]
    weighted = [*dict.fromkeys(name for blend in blends for name in blend.models)]
    for name, factor in factors.items():
        if not math.isfinite(factor):
            raise InputError(f"--scale: the factor of '{name}' must be a finite number")
        if name in graph.models and name not in weighted:
            others = f"; only {', '.join(weighted)} can be scaled" if weighted else ""
            raise InputError(f"--scale: no blend of this merge gives '{name}' a weight{others}")
        if name not in weighted:
            raise InputError(f"--scale: the merge has no source '{name}'.{suggestion(name, weighted)}")
    return MergeGraph.of(graph.sources, [_scaled(stage, factors) for stage in graph.stages]) if factors else graph


def _has_weights(blend: Blend) -> bool:
    return "weight" in METHODS[blend.method].parameters


def _scaled(stage: SavedStage, factors: Mapping[str, float]) -> SavedStage:
    if not isinstance(stage, Blend) or not _has_weights(stage):
        return stage

    def times(weight: Coefficient, factor: float) -> Coefficient:
        if isinstance(weight, dict):
            return {tensor: float(each) * factor for tensor, each in weight.items()}
        return float(weight) * factor

    default = METHODS[stage.method].parameters["weight"].default
    models = {
        name: own | {"weight": times(own.get("weight", default), factors[name])} if name in factors else own
        for name, own in stage.models.items()
    }
    return stage.model_copy(update={"models": models})
