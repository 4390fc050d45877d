"""The key-value cache: a row for each token in flight, shared by the sequences that begin alike."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from torch import Tensor

from evomerge.merge.devices import upload


class KVCache:
    """Row 0 belongs to no sequence: it is where padding reads and writes."""

    def __init__(self, pool: Tensor, layers: int, key_shape: tuple[int, int]) -> None:
        row = 2 * layers * key_shape[0] * key_shape[1]
        rows = len(pool) // row
        self.memory = pool[: rows * row].view(layers, 2, rows, *key_shape)
        self.memory[:, :, :1] = 0
        self._users = np.zeros(rows, np.int32)
        self._users[:1] = 1

    @property
    def free(self) -> int:
        return len(self._users) - int(np.count_nonzero(self._users))

    def unused_rows(self, count: int) -> np.ndarray:
        return np.flatnonzero(self._users == 0)[:count]

    def hold(self, rows: np.ndarray) -> None:
        self._users[rows] += 1

    def release(self, rows: np.ndarray) -> None:
        self._users[rows] -= 1

    def filling(self, known: np.ndarray, new: np.ndarray) -> "_Filling":
        """For `run_tree`: lends a tree the `known` rows as its first nodes, and keeps its others in `new`."""
        return _Filling(self.memory, upload(known, self.memory.device), upload(new, self.memory.device))


class _Filling:
    def __init__(self, memory: Tensor, known: Tensor, new: Tensor) -> None:
        self._memory, self._known, self._new = memory, known, new

    @contextmanager
    def __call__(self, depth: int, nodes: Tensor) -> Iterator[None]:
        known = len(self._known)
        nodes[:, :known] = self._memory[depth][:, self._known]
        yield
        self._memory[depth].index_copy_(1, self._new, nodes[:, known : known + len(self._new)])
