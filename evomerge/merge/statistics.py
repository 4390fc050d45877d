"""Computes the statistics that merge methods need of their inputs, such as pruning thresholds and inner products.

`Inputs.measure` caches what no searched parameter changes. A threshold is looked up from that for each density.
"""

from collections.abc import Callable, Iterator
from functools import cache
from itertools import combinations_with_replacement
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from evomerge.merge.method import Inputs

Quantity = Callable[[Tensor, list[Tensor]], Tensor]  # an elementwise function of the base and the inputs
VectorAxis = Literal["whole", "rows", "columns"]  # what counts as one vector: the tensor, each row or each column

_GRID_STEPS = 1000
_CHUNK = {"cpu": 1 << 20, "cuda": 1 << 25}
_LARGEST_FLOAT = float(np.finfo(np.float32).max)


def kth_largest(x: Inputs, quantity: Quantity, k: int, among: int, only: int | None = None) -> float:
    """Returns the exact k-th largest entry of `quantity`, or the largest float32 if k is 0.

    One cached sort serves every k that is a whole number of thousandths of `among`, as searched values are.
    """
    if not k:
        return _LARGEST_FLOAT
    ranks, places = _grid(among)
    if k in places:
        return float(x.measure(_order_statistics, quantity, ranks, only=only)[places[k]])
    return float(x.measure(_order_statistics, quantity, np.array([k]).tobytes(), only=only)[0])


@cache
def _grid(among: int) -> tuple[bytes, dict[int, int]]:
    """Returns the ranks at each thousandth of `among`, and the index of each rank.

    Their neighbours are included, because fractions are rounded down one by one before they are added.
    """
    ranks = np.unique((np.arange(_GRID_STEPS + 1)[:, None] * among // _GRID_STEPS + np.arange(-2, 2)).clip(1, among))
    return ranks.tobytes(), {rank: place for place, rank in enumerate(ranks.tolist())}


def _order_statistics(base: Tensor, inputs: list[Tensor], quantity: Quantity, ranks: bytes) -> np.ndarray:
    from_below = base.numel() - np.frombuffer(ranks, np.int64)
    if not base.is_cuda:
        values = quantity(base, inputs).view(-1).numpy()
        values.sort()  # NumPy's is vectorised, and many times quicker than torch's
        return values[from_below]
    # A full sort would need many times the tensor's memory; counting distinct values does not.
    parts = [quantity(first, rest).unique(return_counts=True) for first, *rest in _in_chunks([base, *inputs], 1)]
    distinct, order = torch.cat([distinct for distinct, _ in parts]).sort()
    below = torch.cat([counts for _, counts in parts])[order].cumsum(0)
    return distinct[torch.searchsorted(below, torch.from_numpy(from_below).to(below.device), right=True)].cpu().numpy()


def count_nonzero(base: Tensor, inputs: list[Tensor], quantity: Quantity) -> int:
    """Returns the number of entries at which `quantity` is not zero."""
    return sum(int(quantity(first, rest).count_nonzero()) for first, *rest in _in_chunks([base, *inputs], 1))


def ranks_in_rows(base: Tensor, inputs: list[Tensor], quantity: Quantity, top: int) -> Tensor:
    """Returns each entry's rank by `quantity` within its row, as a uint8 from 0 for the smallest to `top`."""
    width = base.shape[-1]
    places = (torch.arange(width) * top / max(1, width - 1)).round().to(base.device, torch.uint8)
    orders = (quantity(first, rest).argsort(stable=True) for first, *rest in _in_chunks([base, *inputs], width))
    ranks = [torch.empty_like(order, dtype=torch.uint8).scatter_(1, order, places.expand_as(order)) for order in orders]
    return torch.cat(ranks).view_as(base)


def inner_products(base: Tensor | None, inputs: list[Tensor], lines: VectorAxis) -> np.ndarray:
    """Returns the Gram matrices of the inputs, or of their task vectors if there is a base.

    The shape is [lines, inputs, inputs]. They are computed in float64, so that all devices agree.
    """
    tensors = inputs if base is None else [base, *inputs]
    if lines == "columns":
        tensors = [tensor.reshape(len(tensor), -1).T for tensor in tensors]
    pairs, parts = list(combinations_with_replacement(range(len(inputs)), 2)), []
    for chunks in _in_chunks(tensors, 1 if lines == "whole" else tensors[0].shape[-1], len(tensors) * 4):
        vectors = [chunk.to(torch.float64, copy=True) for chunk in chunks]
        vectors = vectors if base is None else [vector.sub_(vectors[0]) for vector in vectors[1:]]
        if lines == "whole":  # pair by pair, because a matrix product of so few rows is many times slower
            parts.append(torch.stack([vectors[i].view(-1).dot(vectors[j].view(-1)) for i, j in pairs])[None])
        else:
            parts.append(torch.stack([(vectors[i] * vectors[j]).sum(1) for i, j in pairs], 1))
    sums = torch.cat(parts).cpu().numpy()
    sums = sums.sum(0, keepdims=True) if lines == "whole" else sums
    products, (rows, columns) = np.empty((len(sums), len(inputs), len(inputs))), np.transpose(pairs)
    products[:, rows, columns] = products[:, columns, rows] = sums
    return products


def _in_chunks(tensors: list[Tensor], width: int, smaller_by: int = 1) -> Iterator[tuple[Tensor, ...]]:
    rows = max(1, _CHUNK[tensors[0].device.type] // smaller_by // width)
    return zip(*(tensor.reshape(-1, width).split(rows) for tensor in tensors), strict=True)
