"""What the phases need of a search space."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, NamedTuple, Self

import numpy as np

from evomerge.engine.requests import Gradient
from evomerge.fitness.objective import Objective
from evomerge.fitness.results import Evaluation
from evomerge.merge.graph import MergeGraph
from evomerge.merge.saved import SavedStage
from evomerge.merge.sources import Sources
from evomerge.optimize.stage import Stage


class Subspace(NamedTuple):
    """Describes the genes around `origin` that evolution explores, in coordinates where one unit is one σ."""

    origin: np.ndarray
    axes: np.ndarray  # a σ for each gene, or a row of gene changes for each direction

    @property
    def dimensions(self) -> int:
        """Returns the number of coordinates."""
        return len(self.axes)

    def genes(self, point: np.ndarray) -> np.ndarray:
        """Returns the genes at a point."""
        return self.origin + (point * self.axes if self.axes.ndim == 1 else point @ self.axes)

    def nearest(self, genes: np.ndarray) -> np.ndarray:
        """Returns the point that comes closest to these genes."""
        offset = genes - self.origin
        return offset / self.axes if self.axes.ndim == 1 else np.linalg.lstsq(self.axes.T, offset)[0]


class Space(ABC):
    """Maps a vector of genes to a stage of a merge. A space does not change once it is built."""

    has_discrete_genes: ClassVar[bool]  # which no gradient can set
    start_name: ClassVar[str] = "the start"
    starts_refined: ClassVar[bool] = False  # its start is already near the best that likelihood can find
    default_pace: ClassVar[float] = 1.0
    share_of_gradient_steps: ClassVar[float] = 1.0  # of the number that the documents would warrant

    models: Sequence[str]  # that its candidates are made from
    start: np.ndarray
    learning_rates: np.ndarray  # of each gene in a warm start; 0 if it has no gradient
    max_layers: int | None = None  # a depth budget, which the winner may not exceed
    changes_anything: bool = True  # if not, its inputs are equal in all that it may touch

    @property
    def has_genes(self) -> bool:
        """Returns whether there is anything to search."""
        return self.changes_anything and bool(len(self.start))

    @abstractmethod
    def decode(self, genes: np.ndarray) -> SavedStage:
        """Returns the merge that these genes describe."""

    def gene_gradient(self, genes: np.ndarray, gradient: Gradient) -> np.ndarray:
        """Returns the gradient with respect to the genes, from that with respect to weights and hop scales."""
        return np.zeros(len(genes))

    @abstractmethod
    def subspace(self, start: np.ndarray, warm: np.ndarray | None, has_gradients: bool) -> Subspace:
        """Returns what evolution explores. After a warm start, only a few directions are left."""

    def single_model_genes(self) -> dict[str, np.ndarray]:
        """Returns the genes that give each input alone, where the space leads smoothly from one to another."""
        return {}

    def clip(self, genes: np.ndarray) -> np.ndarray:
        """Returns the nearest genes within the bounds."""
        return genes

    def objectives(self, objective: Objective, evaluation: Evaluation, layers: int) -> list[float]:
        """Returns what a Pareto front weighs against each other, with higher values better."""
        return objective.normalized_scores(evaluation)


class StageSpace(Space):
    """Is a space that a stage of a recipe can name, and begins in."""

    @classmethod
    @abstractmethod
    def of(cls, stage: Stage, graph: MergeGraph, inputs: Sequence[str], best_input: str, seed: int) -> Self:
        """Returns the space of a stage over these inputs."""

    @staticmethod
    @abstractmethod
    def check(stage: Stage, sources: Sources, follows_a_path: bool) -> None:
        """Raises if headers alone show that the stage cannot run. `follows_a_path` says that an input has one."""

    @staticmethod
    def most_layers(stage: Stage, depths: Sequence[int]) -> int:
        """Returns the most layers that the stage's winner can have, given the depths of its inputs."""
        return max(depths)

    @abstractmethod
    def starting_from(self, saved: SavedStage) -> tuple[Self, np.ndarray]:
        """Returns a space that can express a saved merge, and the genes that do."""
