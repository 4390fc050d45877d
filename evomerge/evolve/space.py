"""What the optimisers need of a search space."""

from typing import NamedTuple, Protocol

import numpy as np

from evomerge.engine.gradient import Gradient
from evomerge.merge.description import Step


class Chart(NamedTuple):
    """The genes around `origin` that evolution explores, in coordinates where one unit is one σ."""

    origin: np.ndarray
    axes: np.ndarray  # a σ for each gene, or a row of gene changes for each direction

    @property
    def dimensions(self) -> int:
        return len(self.axes)

    def genes(self, point: np.ndarray) -> np.ndarray:
        return self.origin + (point * self.axes if self.axes.ndim == 1 else point @ self.axes)

    def nearest(self, genes: np.ndarray) -> np.ndarray:
        offset = genes - self.origin
        return offset / self.axes if self.axes.ndim == 1 else np.linalg.lstsq(self.axes.T, offset)[0]


class Space(Protocol):
    start: np.ndarray
    rates: np.ndarray  # each gene's learning rate in a warm start; 0 if it has no gradient
    has_discrete_genes: bool
    changes_anything: bool  # if not, its inputs are equal in all that it may touch

    def decode(self, genes: np.ndarray) -> Step: ...

    def encode(self, saved: Step) -> np.ndarray: ...

    def alone(self, model: str) -> np.ndarray:
        """Returns the genes that give this model unchanged."""

    def corners(self) -> dict[str, np.ndarray]:
        """The genes that give each input alone, where the space leads smoothly from one to another."""

    def clip(self, genes: np.ndarray) -> np.ndarray: ...

    def pull_back(self, genes: np.ndarray, gradient: Gradient) -> np.ndarray:
        """The gradient with respect to the genes."""

    def chart(self, origin: np.ndarray, learnt: np.ndarray | None) -> Chart:
        """`learnt` is the change that a warm start made; after one, only a few directions are left to explore."""
