"""Samples, orders and splits documents so that duplicates and related ones are never on both sides of a split."""

import heapq
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import Protocol

import xxhash


class HasDedupKeys(Protocol):
    """Describes what splitting needs of a document: its dedup keys, and its family (its cluster of duplicates)."""

    dedup_keys: tuple[int, ...]
    family: int


def hash_text(text: str) -> int:
    """Returns a hash that is the same in every process."""
    return xxhash.xxh64_intdigest(text.encode(errors="surrogatepass"))


def text_keys(text: str, further: str = "") -> list[int]:
    """Returns dedup keys for a text that ignore case, whitespace and word order. `further` is hashed into each."""
    words = unicodedata.normalize("NFKC", text).casefold().split()
    further = "".join(further.casefold().split())
    return [hash_text(f"{form}\0{further}") for form in ("".join(words), " ".join(sorted(words)))]


def random_sample[T](rows: Iterable[T], limit: int | None, seed: int, identity: Callable[[T], int]) -> list[T]:
    """Returns up to `limit` random rows in their original order, keeping no more than that in memory.

    The choice depends only on the seed and on each row's `identity`, a hash of its content.
    """
    if limit is None:
        return list(rows)
    chosen = heapq.nsmallest(limit, enumerate(rows), key=lambda pair: _rank(identity(pair[1]), seed))
    return [row for _, row in sorted(chosen, key=lambda pair: pair[0])]


def assign_families(documents: Sequence[HasDedupKeys]) -> None:
    """Gives one `family` to all documents that shared dedup keys connect: the smallest of their first keys."""
    parents: dict[int, int] = {}

    def root(key: int) -> int:
        while (parent := parents.get(key, key)) != key:
            parents[key], key = parents.get(parent, parent), parent
        return key

    for document in documents:
        lowest, *others = sorted(map(root, document.dedup_keys))
        parents |= dict.fromkeys(others, lowest)
    names: dict[int, int] = {}
    for document in documents:
        own = document.dedup_keys[0]
        names[root(own)] = min(own, names.get(root(own), own))
    for document in documents:
        document.family = names[root(document.dedup_keys[0])]


def shuffle[T](documents: list[T], seed: int) -> None:
    """Shuffles whole families in place, by their content and the seed alone, so that every task orders them alike."""
    documents.sort(key=lambda document: _rank(document.family, seed))  # type: ignore[attr-defined]


def whole_families(documents: Sequence[HasDedupKeys], count: int) -> int:
    """Returns the smallest number of leading documents, from `count` up, that splits no family."""
    taken = 0
    for _, family in groupby(documents, lambda document: document.family):
        if taken >= count:
            break
        taken += len(list(family))
    return taken


def _rank(identity: int, seed: int) -> int:
    return xxhash.xxh64_intdigest(f"{seed} {identity}".encode())
