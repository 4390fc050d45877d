"""Implements mergekit's NearSwap: the first model, with each entry moved towards the second's by at most t."""

from torch import Tensor

from evomerge.merge.method import Formula, Gene, Inputs, KernelPlan, Method, Operands, Parameter, ratio


def _plan(x: Inputs) -> KernelPlan:
    return KernelPlan(Formula(_combine), [[x.settings["t"]] * 2])


def _combine(x: Operands) -> Tensor:
    first, second = x.inputs
    gap = second - first
    return first + gap * ratio(x.weights[0], gap.abs().clamp_min(1e-6)).clamp(0, 1)


_MAX_STEP = Parameter(0.001, gene=Gene(0.0, 0.001, 0.1, unit=0.005, digits=7))
METHODS = {"nearswap": Method(_plan, {"t": _MAX_STEP}, base="unused", inputs=(2, 2))}
