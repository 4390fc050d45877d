"""Implements task arithmetic, TIES, DARE, Model Breadcrumbs and DELLA.

Each prunes the task vectors (a model minus the base), then adds what is left to the base, with or without the sign
election of TIES.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from evomerge.errors import InputError
from evomerge.merge.method import (
    REDUCED,
    UNIT_INTERVAL,
    WEIGHT,
    Formula,
    Gene,
    Inputs,
    KernelPlan,
    Method,
    Operands,
    Parameter,
    Reduction,
    add_up,
    is_below,
    majority_sign_mask,
    ratio,
    weighted_sum,
)
from evomerge.merge.statistics import kth_largest, ranks_in_rows

MASK_BITS = 24
_THRESHOLD, _SECOND_THRESHOLD, _LAMBDA = 1, 2, 3  # rows of `Operands.numbers`
_TOP_RANK = 255

# Takes an input's index and task vector, and returns 1.0 for each entry that is kept.
MaskFunction = Callable[[Operands, int, Tensor], Tensor]


class _Pruning(NamedTuple):
    """Holds a mask function, and the per-input values and maps that it reads."""

    mask: MaskFunction | None
    thresholds: Sequence[float]
    second_thresholds: Sequence[float]
    maps: Callable[[], list[Tensor]] = list


def _no_pruning(x: Inputs) -> _Pruning:
    """Keeps every entry, for task arithmetic (Ilharco et al., 2022, "Editing Models with Task Arithmetic")."""
    return _Pruning(None, [0.0] * x.count, [0.0] * x.count)


def _magnitude_prune(x: Inputs) -> _Pruning:
    """Returns the thresholds that keep the fraction `density` of entries with the largest magnitude, for TIES.

    See Yadav et al., 2023, "TIES-Merging: Resolving Interference When Merging Models".
    """
    size = math.prod(x.shape)
    counts = (max(1, int(density * size)) if density else 0 for density in x.settings["density"])
    thresholds = [kth_largest(x, _magnitudes, count, size, only=i) for i, count in enumerate(counts)]
    return _Pruning(_magnitude_mask, thresholds, thresholds)


def _breadcrumbs_prune(x: Inputs) -> _Pruning:
    """Drops the largest fraction `gamma` of entries as outliers, and keeps the next `density`.

    See Davari and Belilovsky, 2023, "Model Breadcrumbs: Scaling Multi-Task Model Merging with Sparse Masks".
    """
    size, least, most = math.prod(x.shape), [], []
    for i, (density, gamma) in enumerate(zip(x.settings["density"], x.settings["gamma"], strict=True)):
        kept = int(density * size)
        outliers = min(int(gamma * size), size - kept)
        least.append(kth_largest(x, _magnitudes, kept and outliers + kept, size, only=i))
        most.append(kth_largest(x, _magnitudes, min(outliers + 1, size), size, only=i))
    return _Pruning(_breadcrumbs_mask, least, most)


def _random_prune(x: Inputs) -> _Pruning:
    """Keeps each entry with probability `density`, for DARE (Yu et al., 2023, "Language Models are Super Mario")."""
    if math.prod(x.shape) >= 2**31:
        raise InputError("a tensor of 2^31 entries or more cannot be masked at random")
    thresholds = [round(density * 2**MASK_BITS) for density in x.settings["density"]]
    return _Pruning(_random_mask, thresholds, thresholds)


def _della_prune(x: Inputs) -> _Pruning:
    """Keeps entries at random, and larger ones more often, for DELLA (Deep et al., 2024, "DELLA-Merging").

    The probability rises from density − epsilon for a row's smallest entry to density + epsilon for its largest.
    """
    pairs = zip(x.settings["density"], x.settings["epsilon"], strict=True)
    spreads = [min(epsilon, density, 1 - density) * 2**MASK_BITS for density, epsilon in pairs]
    return _Pruning(
        _della_mask,
        [threshold - spread for threshold, spread in zip(_random_prune(x).thresholds, spreads, strict=True)],
        [2 * spread / _TOP_RANK for spread in spreads],
        lambda: [x.measure(ranks_in_rows, _magnitudes, _TOP_RANK, only=i) for i in range(x.count)],
    )


def _magnitudes(base: Tensor, inputs: list[Tensor]) -> Tensor:
    return (inputs[0].float() - base).abs_()


def _magnitude_mask(x: Operands, i: int, vector: Tensor) -> Tensor:
    return 1 - is_below(vector.abs(), x.numbers[_THRESHOLD, i])


def _breadcrumbs_mask(x: Operands, i: int, vector: Tensor) -> Tensor:
    return _magnitude_mask(x, i, vector) * (1 - is_below(-vector.abs(), -x.numbers[_SECOND_THRESHOLD, i]))


def _random_mask(x: Operands, i: int, _: Tensor) -> Tensor:
    return is_below(_random_bits(x.position, x.mask_keys[i]), x.numbers[_THRESHOLD, i])


def _della_mask(x: Operands, i: int, _: Tensor) -> Tensor:
    return is_below(
        _random_bits(x.position, x.mask_keys[i]), x.numbers[_THRESHOLD, i] + x.numbers[_SECOND_THRESHOLD, i] * x.maps[i]
    )


def _random_bits(position: Tensor, key: Tensor) -> Tensor:
    """Returns a uniform integer below 2 ** MASK_BITS for each position, hashed with wrapping int32 arithmetic."""
    mixed = position ^ key
    for _ in range(2):
        mixed = (mixed ^ ((mixed >> 16) & 0xFFFF)) * 0x45D9F3B
    return ((mixed >> (32 - MASK_BITS)) & ((1 << MASK_BITS) - 1)).float()


def _plan(prune: Callable[[Inputs], _Pruning], elects: bool, x: Inputs) -> KernelPlan:
    pruning, settings, rescale = prune(x), x.settings, x.settings.get("rescale", "none")
    options = pruning.mask, rescale != "none", elects, settings["normalize"], settings["lambda"] != 1
    numbers = [settings["weight"], pruning.thresholds, pruning.second_thresholds, [settings["lambda"]] * x.count]
    if rescale == "density":  # the row REDUCED is then known beforehand; for "l1", the reduction fills it
        numbers.append([1 / (density or 1) for density in settings["density"]])
    reduction = Reduction(Formula(_l1_norms, (pruning.mask,)), _l1_rescale) if rescale == "l1" else None
    return KernelPlan(Formula(_combine, options), numbers, pruning.maps, reduction)


def _combine(
    x: Operands, mask: MaskFunction | None, rescales: bool, elects: bool, normalize: bool, has_lambda: bool
) -> Tensor:
    vectors = x.task_vectors()
    if mask is not None:
        vectors = [vector * mask(x, i, vector) for i, vector in enumerate(vectors)]
    if rescales:
        vectors = [vector * x.numbers[REDUCED, i] for i, vector in enumerate(vectors)]
    total = _elected_sum(vectors, x.weights, normalize) if elects else weighted_sum(vectors, x.weights, normalize)
    return x.base + (total * x.numbers[_LAMBDA, 0] if has_lambda else total)


def _elected_sum(vectors: list[Tensor], weights: Tensor, normalize: bool) -> Tensor:
    """Adds the weighted entries that agree with the majority sign: the sign election and disjoint merge of TIES."""
    weighted = [vector * weights[i] for i, vector in enumerate(vectors)]
    agree = majority_sign_mask(weighted)
    total = add_up([vector * agree[i] for i, vector in enumerate(weighted)])
    return ratio(total, weighted_sum(agree, weights)) if normalize else total


def _l1_norms(x: Operands, mask: MaskFunction) -> list[Tensor]:
    sizes = [vector.abs() for vector in x.task_vectors()]
    return sizes + [size * mask(x, i, size) for i, size in enumerate(sizes)]


def _l1_rescale(sums: Tensor) -> Tensor:
    """Returns the factors that restore each pruned task vector's L1 norm."""
    before, after = sums.chunk(2)
    return torch.where(after < 1e-7, 1, before / after)


def _shares(settings: Mapping[str, Any]) -> list[float]:
    total = sum(settings["weight"]) if settings["normalize"] else 1
    return [settings["lambda"] * weight / (total or 1) for weight in settings["weight"]]


def _method(prune: Callable[[Inputs], _Pruning], elects: bool, rescale: str = "", **further: Parameter) -> Method:
    parameters = {"weight": WEIGHT, "normalize": Parameter(False), "lambda": Parameter(1.0)} | further
    if rescale:
        parameters["density"] = Parameter(1.0, True, Gene(0.01, 0.5, 1.0, digits=3, whole=1.0), UNIT_INTERVAL)
        parameters["rescale"] = Parameter(rescale, choices=("density", "l1", "none"))
    return Method(partial(_plan, prune, elects), parameters, base="required", has_gradient=True)


_GAMMA = Parameter(0.01, True, Gene(0.0, 0.01, 0.2, unit=0.05, digits=3, whole=0.0), UNIT_INTERVAL)
_EPSILON = Parameter(0.15, True, Gene(0.0, 0.15, 0.5, unit=0.3, digits=3), UNIT_INTERVAL)
METHODS = {
    "task_arithmetic": _method(_no_pruning, elects=False)._replace(shares=_shares),
    "ties": _method(_magnitude_prune, elects=True, rescale="none"),
    "dare_linear": _method(_random_prune, elects=False, rescale="density"),
    "dare_ties": _method(_random_prune, elects=True, rescale="density"),
    "breadcrumbs": _method(_breadcrumbs_prune, elects=False, rescale="none", gamma=_GAMMA),
    "breadcrumbs_ties": _method(_breadcrumbs_prune, elects=True, rescale="none", gamma=_GAMMA),
    "della_linear": _method(_della_prune, elects=False, rescale="l1", epsilon=_EPSILON)._replace(statistic_bytes=1),
    "della": _method(_della_prune, elects=True, rescale="l1", epsilon=_EPSILON)._replace(statistic_bytes=1),
}
