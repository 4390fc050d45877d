"""Arcee Fusion: the first model, with the second's entries wherever the change is an outlier in importance."""

import numpy as np
import torch
from torch import Tensor

from evomerge.merge.method import Formula, Inputs, KernelPlan, Method, Operands


def _plan(x: Inputs) -> KernelPlan:
    return KernelPlan(Formula(_combine), maps=lambda: [x.measure(_is_important)])


def _is_important(_: None, inputs: list[Tensor]) -> Tensor:
    """An entry's importance is its change, times the KL divergence between the softmaxes of its two rows."""
    # Rounding decides much of so small a divergence, so it is always taken on the CPU.
    first, second = (tensor.cpu().float() for tensor in inputs)
    old, new = first.softmax(-1).add_(1e-8), second.softmax(-1).add_(1e-8)
    importance = (second - first).abs_().mul_((new / old).log_().mul_(new).sum(-1, keepdim=True))
    low, median, high = np.quantile(importance.numpy(), [0.25, 0.5, 0.75], method="lower")
    return (importance >= float(median + 1.5 * (high - low))).to(torch.uint8)


def _combine(x: Operands) -> Tensor:
    return torch.where(x.maps[0] > 0, x.inputs[1], x.inputs[0])


METHODS = {"arcee_fusion": Method(_plan, {}, base="unused", inputs=(2, 2), statistic_bytes=0.5)}
