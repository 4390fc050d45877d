"""Ordering and dividing documents so that related ones are never on both sides of a split."""

from collections.abc import Sequence
from itertools import groupby

import xxhash

from evomerge.fitness.document import Document


def shuffled(documents: Sequence[Document], seed: int) -> list[Document]:
    """Sets each document's `family`, and orders the families by their content and the seed alone.

    Documents are of one family if a chain of shared ties (equal content, or a `group_by` value) joins them.
    """
    parents: dict[int, int] = {}

    def root(tie: int) -> int:
        while (parent := parents.get(tie, tie)) != tie:
            parents[tie], tie = parents.get(parent, parent), parent
        return tie

    for document in documents:
        lowest, *others = sorted(map(root, document.ties))
        parents |= dict.fromkeys(others, lowest)
    for document in documents:
        document.family = root(document.ties[0])
    return sorted(documents, key=lambda document: xxhash.xxh64_intdigest(f"{seed} {document.family}".encode()))


def whole_families(documents: Sequence[Document], count: int) -> int:
    """The least number of leading documents, from `count` up, that splits no family."""
    taken = 0
    for _, family in groupby(documents, lambda document: document.family):
        if taken >= count:
            break
        taken += len(list(family))
    return taken
