"""How genes scale the hops of a path. Each gives, at every layer, the logarithm of the product of the scales so far."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class Scaling(NamedTuple):
    """Describes one way of turning genes into hop scales. Genes of zero give scales of 1."""

    size: int
    sigma: float
    learning_rate: float
    log_stream: Callable[[Tensor, Tensor], Tensor]  # of the genes and the path


def unscaled() -> Scaling:
    """Returns the scaling that has no genes, and leaves every scale at 1."""
    return Scaling(0, 0.0, 0.0, lambda genes, path: torch.zeros(len(path), dtype=genes.dtype))


def full_matrix(layers: int, depth: int) -> Scaling:
    """Returns the paper's scaling, in which the hop from layer i to layer j has scale 1 + W[i][j]."""

    def log_stream(genes: Tensor, path: Tensor) -> Tensor:
        return _running((1 + genes.view(layers, layers)[path[:-1], path[1:]]).clamp_min(0.01).log())

    # A step of every hop adds up along the path.
    return Scaling(layers * layers, 0.03, 0.1 / depth, log_stream)


def matrix_by_depth(depth_of: np.ndarray) -> Scaling:
    """Returns the scaling c[depth of j] / c[depth of i], in which a gene changes only what one layer adds."""
    depths = torch.from_numpy(depth_of)
    return Scaling(int(depth_of.max()) + 1, 0.05, 0.04, lambda genes, path: genes[depths[path]])


def network(layers: int, longest: int, hidden: int = 16) -> Scaling:
    """Returns a scaling that computes the product so far from a hop's layers and step, through one hidden layer."""
    rng = np.random.default_rng(0)
    slopes = rng.normal(0, 4, (3, hidden))
    # Each unit's edge starts somewhere among the hops, so that together they can tell neighbouring hops apart.
    initial = torch.from_numpy(np.vstack([slopes, -(slopes * rng.random((3, hidden))).sum(0)]))

    def log_stream(genes: Tensor, path: Tensor) -> Tensor:
        first, second = initial + 4 * genes[: 4 * hidden].view(4, hidden), genes[4 * hidden :]
        steps = torch.arange(1, len(path))
        features = torch.stack([path[:-1] / layers, path[1:] / layers, steps / longest, steps / steps], 1).double()
        # Were the output the hop's own scale, each gene would add up along the path, and a small step wreck its end.
        return torch.nn.functional.pad((features @ first).tanh() @ second * (4 / hidden), (1, 0))

    return Scaling(5 * hidden, 0.03, 0.02, log_stream)


def _running(log_scales: Tensor) -> Tensor:
    return torch.nn.functional.pad(log_scales.cumsum(0), (1, 0))
