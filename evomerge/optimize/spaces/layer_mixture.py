"""A differentiable stand-in for choosing each depth's layer: a mixture that hardens, as in DARTS (Liu et al., 2019)."""

from collections.abc import Callable, Sequence

import numpy as np

from evomerge.engine.requests import Gradient
from evomerge.merge.graph import MergeGraph
from evomerge.merge.saved import Blend
from evomerge.optimize.spaces.base import Space, Subspace

_LEARNING_RATE = 0.1
_HARDENING = 3.0  # over all steps, the differences among a depth's weights grow by e to this power


class LayerMixtureSpace(Space):
    """Maps genes to a blend that has a weight for each depth and input. At each depth they add up to 1."""

    has_discrete_genes = False

    def __init__(
        self, name: str, graph: MergeGraph, inputs: Sequence[str], ends: str, steps: int,
        choose: Callable[[np.ndarray], np.ndarray],
    ) -> None:  # fmt: skip
        """Takes the embeddings and head from `ends`. In `steps` steps, it hardens to the inputs that `choose` gives."""
        self._choose = choose
        self._name, self.models, self._ends, self._growth = name, inputs, ends, np.exp(_HARDENING / steps)
        self._keys = [key for key, _ in graph.models[ends].items()]
        self.start = np.full(len(graph.models[ends].layers) * len(inputs), 1 / len(inputs))
        self.learning_rates = np.full(len(self.start), _LEARNING_RATE)

    def decode(self, genes: np.ndarray) -> Blend:
        def weights(name: str, own: list[float]) -> dict[str, float]:
            return {str(key): float(name == self._ends) if key.layer is None else own[key.layer] for key in self._keys}

        columns = zip(self.models, self._by_depth(genes).round(4).T.tolist(), strict=True)
        models = {name: {"weight": weights(name, own)} for name, own in columns}
        return Blend(name=self._name, method="linear", parameters={"normalize": True}, models=models)

    def gene_gradient(self, genes: np.ndarray, gradient: Gradient) -> np.ndarray:
        grads = np.zeros_like(self._by_depth(genes))
        for key, by_input in gradient.weights.items():
            if key.layer is not None:
                grads[key.layer] += by_input
        return (grads - grads.mean(1, keepdims=True)).ravel()

    def clip(self, genes: np.ndarray) -> np.ndarray:
        """Widens each depth's differences, which wins as the learning rate falls, and projects onto the simplex."""
        weights, one_hot = self._by_depth(genes), np.eye(len(self.models))
        # Where an order cannot take the largest weight's input, the one that it can take gains instead.
        pull = 2 * (one_hot[self._choose(weights)] - one_hot[weights.argmax(1)])
        widened = weights + (self._growth - 1) * (weights + pull)
        shifts = (-np.sort(-widened).cumsum(1) - 1) / np.arange(1, len(self.models) + 1)
        return np.maximum(widened - shifts.max(1, keepdims=True), 0).ravel()

    def subspace(self, start: np.ndarray, warm: np.ndarray | None, has_gradients: bool) -> Subspace:
        return Subspace(start, self.learning_rates)

    def _by_depth(self, genes: np.ndarray) -> np.ndarray:
        return genes.reshape(-1, len(self.models))
