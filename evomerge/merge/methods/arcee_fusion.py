"""Implements mergekit's Arcee Fusion: the first model, with the second's entries where importance is an outlier."""

import numpy as np
import torch
from torch import Tensor

from evomerge.merge.method import Formula, Inputs, KernelPlan, Method, Operands


def _plan(x: Inputs) -> KernelPlan:
    return KernelPlan(Formula(_combine), maps=lambda: [x.measure(_is_important)])


def _is_important(_: None, inputs: list[Tensor]) -> Tensor:
    """Returns a mask of the entries whose importance is at least 1.5 interquartile ranges above the median.

    An entry's importance is its absolute change times the KL divergence between the softmaxes of its two rows.
    """
    # So small a divergence is sensitive to rounding, so it is always computed on the CPU.
    first, second = (tensor.cpu().float() for tensor in inputs)
    old, new = first.softmax(-1).add_(1e-8), second.softmax(-1).add_(1e-8)
    importance = (second - first).abs_().mul_((new / old).log_().mul_(new).sum(-1, keepdim=True))
    low, median, high = np.quantile(importance.numpy(), [0.25, 0.5, 0.75], method="lower")
    return (importance >= float(median + 1.5 * (high - low))).to(torch.uint8)


def _combine(x: Operands) -> Tensor:
    return torch.where(x.maps[0] > 0, x.inputs[1], x.inputs[0])


METHODS = {"arcee_fusion": Method(_plan, {}, base="unused", inputs=(2, 2), statistic_bytes=0.5)}
