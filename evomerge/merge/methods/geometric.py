"""Implements SLERP, NuSLERP, Multi-SLERP, the Karcher mean and Model Stock.

Each is a weighted sum whose coefficients come from the inputs' inner products.
"""

import math
from itertools import combinations

import numpy as np
from torch import Tensor

from evomerge.merge.method import WEIGHT, Formula, Gene, Inputs, KernelPlan, Method, Operands, Parameter, add_up
from evomerge.merge.statistics import VectorAxis, inner_products

_TINY = 1e-8


def _slerp(x: Inputs) -> KernelPlan:
    """Plans SLERP, the spherical linear interpolation of two models (Shoemake, 1985)."""
    return _weighted_sum_plan(
        x, _slerp_coefficients(x.measure(inner_products, "whole"), x.settings["t"], lerp_threshold=0.9995)
    )


def _nuslerp(x: Inputs) -> KernelPlan:
    """Plans mergekit's NuSLERP: SLERP by relative weights, on task vectors if there is a base."""
    (first, second), settings = x.settings["weight"], x.settings
    t = 0.5 if abs(first + second) < 1e-6 else second / (first + second)
    lines: VectorAxis = (
        "whole" if settings["nuslerp_flatten"] else "columns" if settings["nuslerp_row_wise"] else "rows"
    )
    return _weighted_sum_plan(
        x, _slerp_coefficients(x.measure(inner_products, lines), t, lerp_threshold=1 - 1e-9), lines
    )


def _slerp_coefficients(products: np.ndarray, t: float, lerp_threshold: float) -> np.ndarray:
    """Returns the two SLERP coefficients of each line, or linear ones where |cosine| exceeds `lerp_threshold`."""
    lengths = np.maximum(_lengths(products), _TINY)
    cosine = products[:, 0, 1:] / lengths.prod(1, keepdims=True)
    use_lerp, steps = np.abs(cosine) > lerp_threshold, np.array([1 - t, t])
    angle = np.arccos(np.where(use_lerp, 0, cosine))
    return np.where(use_lerp, steps, np.sin(steps * angle) / np.sin(angle))


def _multislerp(x: Inputs) -> KernelPlan:
    """Plans Multi-SLERP: the weighted mean of the directions, scaled to the weighted mean of the lengths."""
    (products,), weights = x.measure(inner_products, "whole"), np.array(x.settings["weight"])
    if x.count == 1:
        return _weighted_sum_plan(x, np.ones((1, 1)))
    weights = weights / (weights.sum() or 1) if x.settings["normalize"] else weights
    direction = weights / (_lengths(products) + _TINY)
    size = _length(direction, products)
    return _weighted_sum_plan(x, (weights if size < _TINY else direction / size * (weights @ _lengths(products)))[None])


def _karcher(x: Inputs) -> KernelPlan:
    """Plans the Karcher mean (Karcher, 1977): the direction with the least squared angles to the inputs.

    It is found by gradient steps along the sphere.
    """
    (products,), weights, tolerance = (
        x.measure(inner_products, "whole"),
        np.array(x.settings["weight"]),
        x.settings["tol"],
    )
    weights = weights / weights.sum() if weights.sum() else np.full(x.count, 1 / x.count)
    lengths = _lengths(products)
    active_weights = weights * (lengths > tolerance)
    if not active_weights.sum():
        return _weighted_sum_plan(x, np.zeros((1, x.count)))
    units, active_weights = np.diag(1 / np.maximum(lengths, tolerance)), active_weights / active_weights.sum()
    mean = active_weights @ units
    mean = mean / size if (size := _length(mean, products)) >= tolerance else units[np.flatnonzero(active_weights)[0]]
    for _ in range(int(x.settings["max_iter"])):
        cosines = np.clip(units @ products @ mean, -1, 1)
        tangent = active_weights / np.sinc(np.arccos(cosines) / np.pi).clip(_TINY) @ (units - np.outer(cosines, mean))
        if (step := _length(tangent, products)) < tolerance:
            break
        mean = math.cos(step) * mean + math.sin(step) / step * tangent
        mean /= _length(mean, products)
    return _weighted_sum_plan(x, (mean * (weights @ lengths))[None])


def _model_stock(x: Inputs) -> KernelPlan:
    """Plans Model Stock (Jang et al., 2024, "Model Stock: All we need is just a few fine-tuned models").

    The more the task vectors agree, the nearer the result is to their mean, and otherwise to the base.
    """
    lines: VectorAxis = "rows" if x.settings["filter_wise"] else "whole"
    products = x.measure(inner_products, lines)
    lengths, pairs = _lengths(products), combinations(range(x.count), 2)
    cosine = np.mean([products[:, i, j] / np.maximum(lengths[:, i] * lengths[:, j], 1e-6) for i, j in pairs], 0)
    divisor = 1 + (x.count - 1) * cosine
    coefficient = np.divide(cosine, divisor, out=np.zeros_like(cosine), where=np.abs(divisor) >= 1e-6)
    return _weighted_sum_plan(x, coefficient[:, None].repeat(x.count, 1), lines)


def _lengths(products: np.ndarray) -> np.ndarray:
    return np.sqrt(np.diagonal(products, axis1=-2, axis2=-1))


def _length(coefficients: np.ndarray, products: np.ndarray) -> float:
    return math.sqrt(max(0, coefficients @ products @ coefficients))


def _weighted_sum_plan(x: Inputs, coefficients: np.ndarray, lines: VectorAxis = "whole") -> KernelPlan:
    """Plans a weighted sum of the inputs or their task vectors. `coefficients` has the shape [lines, inputs]."""
    if len(coefficients) == 1:
        return KernelPlan(Formula(_sum, (x.has_base,)), coefficients.tolist())
    shape = (*x.shape[:-1], 1) if lines == "rows" else (1, *x.shape[1:])
    maps = [each.astype(np.float32).reshape(shape) for each in coefficients.T]
    return KernelPlan(Formula(_sum, (x.has_base,)), maps=lambda: maps)


def _sum(x: Operands, has_base: bool) -> Tensor:
    coefficients, vectors = x.maps or x.weights.unbind(), x.task_vectors() if has_base else x.inputs
    total = add_up([vector * coefficients[i] for i, vector in enumerate(vectors)])
    return x.base + total if has_base else total


_NUSLERP = {"weight": WEIGHT, "nuslerp_flatten": Parameter(True), "nuslerp_row_wise": Parameter(False)}
_KARCHER = {"weight": WEIGHT, "max_iter": Parameter(10, limits=(0, 10_000)), "tol": Parameter(1e-5, limits=(1e-12, 1))}
METHODS = {
    "slerp": Method(_slerp, {"t": Parameter(0.5, gene=Gene(0.0, 0.5, 1.0))}, base="unused", inputs=(2, 2)),
    "nuslerp": Method(_nuslerp, _NUSLERP, base="optional", inputs=(2, 2)),
    "multislerp": Method(
        _multislerp,
        {"weight": WEIGHT, "normalize": Parameter(True)},
        base="optional",
        is_idempotent=lambda settings: settings["normalize"],
    ),
    "karcher": Method(_karcher, _KARCHER, base="unused"),
    "model_stock": Method(_model_stock, {"filter_wise": Parameter(False)}, base="required", inputs=(2, None)),
}
