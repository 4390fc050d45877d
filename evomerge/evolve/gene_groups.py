"""Which tensors share a gene."""

from collections.abc import Sequence

import numpy as np

from evomerge.checkpoint.tensors import Key
from evomerge.evolve.settings import Stage


class GeneGroups:
    """Each tensor takes its group's value or, under `smooth`, one between those of two neighbouring groups."""

    def __init__(self, keys: Sequence[Key], stage: Stage, depth: int) -> None:
        span = {"model": depth, "layer": 1, "tensor": 1}.get(str(stage.genes)) or int(stage.genes)
        labels: dict[object, int] = {}
        lower, upper, self._shares = [], [], np.zeros(len(keys))
        for place, key in enumerate(keys):
            kind = key.role if stage.genes == "tensor" else next((f for f in stage.filters if f in str(key)), None)
            band = 0 if stage.genes == "model" else None if key.layer is None else key.layer // span
            if stage.smooth and key.layer is not None:
                position = key.layer / max(1, depth - 1) * ((depth - 1) // span)
                band, self._shares[place] = int(position), position % 1
            lower.append(labels.setdefault((band, kind), len(labels)))
            upper.append(labels.setdefault(((band or 0) + 1, kind), len(labels)) if self._shares[place] else lower[-1])
        self.count, self._lower, self._upper = len(labels), np.array(lower, int), np.array(upper, int)

    def spread(self, values: np.ndarray) -> np.ndarray:
        """From a value for each group to one for each tensor."""
        return values[self._lower] + self._shares * (values[self._upper] - values[self._lower])

    def gather(self, values: np.ndarray) -> np.ndarray:
        """The transpose of `spread`."""
        lower = np.bincount(self._lower, values * (1 - self._shares), self.count)
        return lower + np.bincount(self._upper, values * self._shares, self.count)

    def mean(self, values: np.ndarray) -> np.ndarray:
        return self.gather(values) / self.gather(np.ones(len(values)))
