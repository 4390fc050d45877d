"""Implements the KV cache, which has one row per token and shares rows between sequences with a common prefix."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from torch import Tensor

from evomerge.merge.devices import upload


class KVCache:
    """Holds every layer's keys and values in reference-counted rows. Row 0 is reserved for padding."""

    def __init__(self, pool: Tensor, layers: int, key_shape: tuple[int, int]) -> None:
        row = 2 * layers * key_shape[0] * key_shape[1]
        rows = len(pool) // row
        self.memory = pool[: rows * row].view(layers, 2, rows, *key_shape)
        self.memory[:, :, :1] = 0
        self._ref_counts = np.zeros(rows, np.int32)
        self._ref_counts[:1] = 1

    @property
    def num_free_rows(self) -> int:
        """Returns the number of rows that no sequence uses."""
        return len(self._ref_counts) - int(np.count_nonzero(self._ref_counts))

    def free_rows(self, count: int) -> np.ndarray:
        """Returns up to `count` free rows, without reserving them."""
        return np.flatnonzero(self._ref_counts == 0)[:count]

    def hold(self, rows: np.ndarray) -> None:
        """Adds a reference to each of the rows."""
        self._ref_counts[rows] += 1

    def release(self, rows: np.ndarray) -> None:
        """Removes a reference from each of the rows. A row with no references is free."""
        self._ref_counts[rows] -= 1

    def prefill_hook(self, known: np.ndarray, new: np.ndarray) -> "_PrefillHook":
        """Returns the `around_layer` hook that connects `prefill` to this KV cache.

        The hook loads the `known` rows as the tree's first nodes, and stores the other nodes in the `new` rows.
        """
        return _PrefillHook(self.memory, upload(known, self.memory.device), upload(new, self.memory.device))


class _PrefillHook:
    def __init__(self, memory: Tensor, known: Tensor, new: Tensor) -> None:
        self._memory, self._known, self._new = memory, known, new

    @contextmanager
    def __call__(self, depth: int, nodes: Tensor) -> Iterator[None]:
        known = len(self._known)
        nodes[:, :known] = self._memory[depth][:, self._known]
        yield
        self._memory[depth].index_copy_(1, self._new, nodes[:, known : known + len(self._new)])
