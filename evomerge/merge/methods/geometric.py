"""Methods that follow from lengths and angles. Each is a weighted sum whose shares come from the inner products."""

import math
from itertools import combinations

import numpy as np
from torch import Tensor

from evomerge.merge.method import WEIGHT, Formula, Gene, Inputs, KernelPlan, Method, Operands, Parameter, add_up
from evomerge.merge.statistics import Lines, inner_products

_TINY = 1e-8


def _slerp(x: Inputs) -> KernelPlan:
    return _mix(x, _on_the_arc(x.measure(inner_products, "whole"), x.settings["t"], straight_beyond=0.9995))


def _nuslerp(x: Inputs) -> KernelPlan:
    (first, second), settings = x.settings["weight"], x.settings
    t = 0.5 if abs(first + second) < 1e-6 else second / (first + second)
    lines: Lines = "whole" if settings["nuslerp_flatten"] else "columns" if settings["nuslerp_row_wise"] else "rows"
    return _mix(x, _on_the_arc(x.measure(inner_products, lines), t, straight_beyond=1 - 1e-9), lines)


def _on_the_arc(products: np.ndarray, t: float, straight_beyond: float) -> np.ndarray:
    lengths = np.maximum(_lengths(products), _TINY)
    cosine = products[:, 0, 1:] / lengths.prod(1, keepdims=True)
    is_straight, steps = np.abs(cosine) > straight_beyond, np.array([1 - t, t])
    angle = np.arccos(np.where(is_straight, 0, cosine))
    return np.where(is_straight, steps, np.sin(steps * angle) / np.sin(angle))


def _multislerp(x: Inputs) -> KernelPlan:
    """The weighted mean of the directions, at the weighted mean of the lengths."""
    (products,), weights = x.measure(inner_products, "whole"), np.array(x.settings["weight"])
    if x.count == 1:
        return _mix(x, np.ones((1, 1)))
    weights = weights / (weights.sum() or 1) if x.settings["normalize"] else weights
    direction = weights / (_lengths(products) + _TINY)
    size = _length(direction, products)
    return _mix(x, (weights if size < _TINY else direction / size * (weights @ _lengths(products)))[None])


def _karcher(x: Inputs) -> KernelPlan:
    """The direction with the least squared angles to the inputs', found by steps along the sphere."""
    (products,), weights, tolerance = (
        x.measure(inner_products, "whole"),
        np.array(x.settings["weight"]),
        x.settings["tol"],
    )
    weights = weights / weights.sum() if weights.sum() else np.full(x.count, 1 / x.count)
    lengths = _lengths(products)
    pulls = weights * (lengths > tolerance)
    if not pulls.sum():
        return _mix(x, np.zeros((1, x.count)))
    units, pulls = np.diag(1 / np.maximum(lengths, tolerance)), pulls / pulls.sum()
    mean = pulls @ units
    mean = mean / size if (size := _length(mean, products)) >= tolerance else units[np.flatnonzero(pulls)[0]]
    for _ in range(int(x.settings["max_iter"])):
        cosines = np.clip(units @ products @ mean, -1, 1)
        tangent = pulls / np.sinc(np.arccos(cosines) / np.pi).clip(_TINY) @ (units - np.outer(cosines, mean))
        if (step := _length(tangent, products)) < tolerance:
            break
        mean = math.cos(step) * mean + math.sin(step) / step * tangent
        mean /= _length(mean, products)
    return _mix(x, (mean * (weights @ lengths))[None])


def _model_stock(x: Inputs) -> KernelPlan:
    """The further the task vectors agree, the nearer to their mean; else the nearer to the base."""
    lines: Lines = "rows" if x.settings["filter_wise"] else "whole"
    products = x.measure(inner_products, lines)
    lengths, pairs = _lengths(products), combinations(range(x.count), 2)
    cosine = np.mean([products[:, i, j] / np.maximum(lengths[:, i] * lengths[:, j], 1e-6) for i, j in pairs], 0)
    divisor = 1 + (x.count - 1) * cosine
    share = np.divide(cosine, divisor, out=np.zeros_like(cosine), where=np.abs(divisor) >= 1e-6)
    return _mix(x, share[:, None].repeat(x.count, 1), lines)


def _lengths(products: np.ndarray) -> np.ndarray:
    return np.sqrt(np.diagonal(products, axis1=-2, axis2=-1))


def _length(shares: np.ndarray, products: np.ndarray) -> float:
    return math.sqrt(max(0, shares @ products @ shares))


def _mix(x: Inputs, shares: np.ndarray, lines: Lines = "whole") -> KernelPlan:
    """`shares` is [lines, inputs]."""
    if len(shares) == 1:
        return KernelPlan(Formula(_sum, (x.has_base,)), shares.tolist())
    shape = (*x.shape[:-1], 1) if lines == "rows" else (1, *x.shape[1:])
    maps = [each.astype(np.float32).reshape(shape) for each in shares.T]
    return KernelPlan(Formula(_sum, (x.has_base,)), maps=lambda: maps)


def _sum(x: Operands, has_base: bool) -> Tensor:
    shares, vectors = x.maps or x.weights.unbind(), x.task_vectors() if has_base else x.inputs
    total = add_up([vector * shares[i] for i, vector in enumerate(vectors)])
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
        keeps_equal=lambda settings: settings["normalize"],
    ),
    "karcher": Method(_karcher, _KARCHER, base="unused"),
    "model_stock": Method(_model_stock, {"filter_wise": Parameter(False)}, base="required", inputs=(2, None)),
}
