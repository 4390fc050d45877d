"""Sampling, ordering and dividing documents so that related ones are never on both sides of a split."""

import heapq
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import Protocol, TypeVar

import xxhash

T = TypeVar("T")


class Related(Protocol):
    """A document, as far as splitting is concerned."""

    dedup_keys: tuple[int, ...]
    family: int


def hash_text(text: str) -> int:
    """Returns a hash that is the same in every process."""
    return xxhash.xxh64_intdigest(text.encode(errors="surrogatepass"))


def text_keys(text: str, further: str = "") -> list[int]:
    """Returns hashes that a text shares with its copies in other capitals, spacing or order of words."""
    words = unicodedata.normalize("NFKC", text).casefold().split()
    further = "".join(further.casefold().split())
    return [hash_text(f"{form}\0{further}") for form in ("".join(words), " ".join(sorted(words)))]


def random_sample(rows: Iterable[T], limit: int | None, seed: int, identity: Callable[[T], int]) -> list[T]:
    """Returns a random sample in the given order, and holds no more. It follows from the seed and the content alone."""
    if limit is None:
        return list(rows)
    chosen = heapq.nsmallest(limit, enumerate(rows), key=lambda pair: _rank(identity(pair[1]), seed))
    return [row for _, row in sorted(chosen, key=lambda pair: pair[0])]


def assign_families(documents: Sequence[Related]) -> None:
    """Gives the same `family` to all documents that a chain of shared keys joins: the least of their first keys."""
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


def shuffle(documents: list[T], seed: int) -> None:
    """Orders the documents' families by their content and the seed alone, and so alike in every task."""
    documents.sort(key=lambda document: _rank(document.family, seed))  # type: ignore[attr-defined]


def whole_families(documents: Sequence[Related], count: int) -> int:
    """Returns the least number of leading documents, from `count` up, that splits no family."""
    taken = 0
    for _, family in groupby(documents, lambda document: document.family):
        if taken >= count:
            break
        taken += len(list(family))
    return taken


def _rank(identity: int, seed: int) -> int:
    return xxhash.xxh64_intdigest(f"{seed} {identity}".encode())
