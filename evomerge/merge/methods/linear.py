"""Implements `linear`, the weighted sum of models (Wortsman et al., 2022, "Model soups"), and `passthrough`."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from evomerge.merge.method import WEIGHT, Formula, Gene, Inputs, KernelPlan, Method, Operands, Parameter, weighted_sum


def _plan(x: Inputs) -> KernelPlan:
    return KernelPlan(Formula(_sum, (x.settings.get("normalize", False),)), [x.settings["weight"]])


def _sum(x: Operands, normalize: bool) -> Tensor:
    return weighted_sum(x.inputs, x.weights, normalize)


def _shares(settings: Mapping[str, Any]) -> list[float]:
    total = sum(settings["weight"]) if settings.get("normalize") else 1
    return [weight / (total or 1) for weight in settings["weight"]]


def _keeps_equal(settings: Mapping[str, Any]) -> bool:
    return bool(settings.get("normalize")) or settings["weight"] == (1,)


_LINEAR = Method(
    _plan,
    {"weight": WEIGHT, "normalize": Parameter(True)},
    base="unused",
    has_gradient=True,
    is_idempotent=_keeps_equal,
    shares=_shares,
)
_SCALE = WEIGHT._replace(gene=Gene(0.0, 1.0, 2.0, unit=0.2))
METHODS = {"linear": _LINEAR, "passthrough": _LINEAR._replace(parameters={"weight": _SCALE}, inputs=(1, 1))}
