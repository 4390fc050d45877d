"""Implements SCE (Wan et al., 2024, "FuseChat: Knowledge Fusion of Chat Models").

It selects the entries that vary most among the inputs, weights each input by its task vector's sum of squares there,
and erases the entries that disagree with the majority sign.
"""

import math
from itertools import combinations

import torch
from torch import Tensor

from evomerge.merge import method
from evomerge.merge.method import (
    REDUCED,
    UNIT_INTERVAL,
    Formula,
    Gene,
    Inputs,
    KernelPlan,
    Method,
    Operands,
    Parameter,
    Reduction,
)
from evomerge.merge.statistics import count_nonzero, kth_largest

_THRESHOLD = 1  # the row of `Operands.numbers` that holds the variance threshold


def _plan(x: Inputs) -> KernelPlan:
    share, threshold = x.settings["select_topk"], 0.0
    if share < 1:
        varying = x.measure(count_nonzero, _scaled_variance)
        threshold = kth_largest(x, _scaled_variance, int(varying * share), varying)
    least = 1e-6 * math.prod(x.shape)

    def weights(energies: Tensor) -> Tensor:
        return torch.where(energies.sum() < least, 1 / len(energies), energies / energies.sum())

    return KernelPlan(
        Formula(_combine), [[0.0] * x.count, [threshold] * x.count], reduction=Reduction(Formula(_energies), weights)
    )


def _scaled_variance(base: Tensor, inputs: list[Tensor]) -> Tensor:
    """Returns the inputs' variance times a constant, in a form that is exactly 0 where they are equal."""
    gaps = [first.float() - second for first, second in combinations(inputs, 2)]
    return method.add_up([gap * gap for gap in gaps]) if gaps else torch.zeros_like(base, dtype=torch.float32)


def _selected(x: Operands) -> list[Tensor]:
    mask = 1 - method.is_below(_scaled_variance(x.base, x.inputs), x.numbers[_THRESHOLD, 0])
    return [vector * mask for vector in x.task_vectors()]


def _energies(x: Operands) -> list[Tensor]:
    return [vector * vector for vector in _selected(x)]


def _combine(x: Operands) -> Tensor:
    vectors = _selected(x)
    weights = [agrees * x.numbers[REDUCED, i] for i, agrees in enumerate(method.majority_sign_mask(vectors))]
    total = method.add_up([vector * weights[i] for i, vector in enumerate(vectors)])
    return x.base + method.ratio(total, method.add_up(weights).clamp_min(1e-6))


_SELECT_TOPK = Parameter(1.0, gene=Gene(0.01, 0.5, 1.0, digits=3), limits=UNIT_INTERVAL)
METHODS = {"sce": Method(_plan, {"select_topk": _SELECT_TOPK}, base="required")}
