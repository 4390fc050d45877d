"""Packs token sequences into a prefix tree, so that each distinct prefix is computed once.

Each node is a token, and nodes are numbered depth first. A node therefore attends to node k exactly when k <= node <
ends[k], and a block of consecutive nodes attends only to itself and the ancestors of its first node.
"""

from bisect import bisect_left
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from evomerge.engine.requests import Tokens
from evomerge.merge.devices import upload

_MAX_REPEATED = 0.05  # of the tokens: each part of a cut computes its own copy of a shared prefix
BLOCK = 64
KEY_STEP = 16  # key lists are padded to a multiple of this, because a CPU prepares a kernel for each length


@dataclass
class AttentionMetadata:
    """Lists the keys that each block of queries may attend to: the first `counts` entries of its line of `rows`.

    In prefill, `ends` and `positions` hold each tree node's subtree end and position, which define the mask. In decode,
    `ends` is None: a block is a single token, and it attends to all of its listed keys.
    """

    rows: Tensor
    counts: Tensor
    first: int = 0  # the node of the first query
    ends: Tensor | None = None
    positions: Tensor | None = None
    gathered: dict[Hashable, Any] = field(default_factory=dict)  # what plain torch attention derives from all this


@dataclass
class Chunk:
    """Holds consecutive nodes of a prefix tree that go through a layer in one forward call."""

    nodes: slice
    tokens: Tensor
    positions: Tensor
    metadata: AttentionMetadata


class PrefixTree:
    """Holds sorted token sequences as a tree with one node per token, in which common prefixes are shared."""

    def __init__(self, sequences: Sequence[Tokens], known: int = 0) -> None:
        """Takes sorted sequences. The first `known` tokens of the first one are already in the KV cache."""
        shared = common_prefix_lengths(sequences)
        self.known = known
        self.size = sum(map(len, sequences)) - sum(shared)
        self.padded_size = self.size + (known - self.size) % BLOCK
        self._tokens = np.zeros(self.padded_size, np.int64)
        self._positions = np.zeros(self.padded_size, np.int64)
        self._ends = np.arange(1, self.padded_size + 1, dtype=np.int32)
        self.paths: list[np.ndarray] = []  # each sequence's nodes
        path, used = np.zeros(0, np.int64), 0
        for sequence, common in zip(sequences, shared, strict=True):
            self._ends[path[common:]] = used
            new = np.arange(used, used + len(sequence) - common)
            self._tokens[new], self._positions[new] = sequence[common:], np.arange(common, len(sequence))
            path, used = np.concatenate([path[:common], new]), used + len(new)
            self.paths.append(path)
        self._ends[path] = used

    def chunks(self, most_tokens: int, device: torch.device) -> list[Chunk]:
        """Returns the nodes that are not yet computed, in chunks of at most `most_tokens` but at least one block."""
        starts = np.arange(self.known, self.padded_size, BLOCK)
        if not len(starts):
            return []
        tokens, positions, ends = (upload(array, device) for array in (self._tokens, self._positions, self._ends))
        chunks = []
        for blocks in np.array_split(starts, -(-len(starts) // max(1, most_tokens // BLOCK))):
            seen = [np.append(np.flatnonzero(self._ends[:start] > start), start + np.arange(BLOCK)) for start in blocks]
            counts = np.array([len(rows) for rows in seen], np.int32)
            rows = np.zeros((len(blocks), counts.max() + -counts.max() % KEY_STEP), np.int32)
            rows[np.arange(rows.shape[1]) < counts[:, None]] = np.concatenate(seen)
            nodes = slice(int(blocks[0]), int(blocks[-1]) + BLOCK)
            metadata = AttentionMetadata(upload(rows, device), upload(counts, device), nodes.start, ends, positions)
            chunks.append(Chunk(nodes, tokens[nodes].clone(), positions[nodes].clone(), metadata))
        return chunks


def common_prefix_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Returns the length of the longest common prefix of two sequences."""
    return bisect_left(range(min(len(first), len(second))), True, key=lambda n: first[: n + 1] != second[: n + 1])


def common_prefix_lengths(sequences: Sequence[Tokens]) -> list[int]:
    """Returns the length of the prefix that each sequence shares with the one before it."""
    return [
        common_prefix_length(before, sequence) for before, sequence in zip([(), *sequences], sequences, strict=False)
    ]


def balanced_cuts(sequences: Sequence[Tokens], most_parts: int, least_tokens: int) -> list[int]:
    """Returns where to cut sorted sequences into parts of about equal work, where neighbours share least."""
    shared = np.array(common_prefix_lengths(sequences), int)
    new = np.array([*map(len, sequences)], int) - shared
    before, total = new.cumsum() - new, int(new.sum())
    for count in range(min(most_parts, total // least_tokens), 1, -1):
        costs = (np.abs(before - total * part / count) + 4 * shared for part in range(1, count))
        cuts = sorted({int(cost.argmin()) for cost in costs} - {0})
        if shared[cuts].sum() <= _MAX_REPEATED * total:
            return cuts
    return []


def in_passes(sequences: Sequence[Tokens], most_tokens: int) -> Iterator[slice]:
    """Yields slices of sorted sequences whose trees have at most `most_tokens` nodes, or hold just one sequence."""
    start = size = 0
    for index, common in enumerate(common_prefix_lengths(sequences)):
        size += len(sequences[index]) - common
        if size > most_tokens and index > start:
            yield slice(start, index)
            start, size = index, len(sequences[index])
    if sequences:
        yield slice(start, len(sequences))
