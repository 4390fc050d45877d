"""A user's function as the metric."""

import logging
import math
import runpy
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import xxhash

from evomerge.errors import InputError, blaming, suggestion
from evomerge.memo import Memo

log = logging.getLogger(__name__)

BATCH = 64
PAUSES = (1.0, 4.0, 16.0)  # in seconds, before each further try


class Reward:
    def __init__(self, file: Path, name: str) -> None:
        self._label = f"the reward {file.name}:{name}"
        with blaming(f"{self._label} cannot be loaded", Exception):
            found = {key: value for key, value in runpy.run_path(str(file)).items() if callable(value)}
        if name not in found:
            raise InputError(f"{file} has no function '{name}'.{suggestion(name, found)}")
        self._function = found[name]
        self._version = file.read_bytes() + name.encode()

    def __call__(self, rows: Sequence[dict[str, Any]], responses: Sequence[str], memo: Memo) -> list[float]:
        """The function is asked only about answers that it has not judged in this run folder."""
        pairs = list(zip(rows, responses, strict=True))
        keys = ["reward " + xxhash.xxh3_128_hexdigest(self._version + repr(pair).encode()) for pair in pairs]
        known = {key: memo.get(key) for key in keys}
        new = list({key: pair for key, pair in zip(keys, pairs, strict=True) if known[key] is None}.items())
        for start in range(0, len(new), BATCH):
            batch = dict(new[start : start + BATCH])
            for key, value in zip(batch, self._insist(list(batch.values())), strict=True):
                memo.put(key, value)
                known[key] = value
        return [known[key] for key in keys]

    def _insist(self, pairs: list[tuple[dict[str, Any], str]]) -> list[float]:
        for pause in PAUSES:
            try:
                return self._ask(pairs)
            except Exception as error:  # the user's code may fail in any way
                log.warning("Trying %s again after %s: %s", self._label, type(error).__name__, error)
                time.sleep(pause)
        with blaming(f"{self._label} keeps failing; once it works, the same command goes on from here", Exception):
            return self._ask(pairs)

    def _ask(self, pairs: list[tuple[dict[str, Any], str]]) -> list[float]:
        values = [
            float(value) for value in self._function([dict(row) for row, _ in pairs], [text for _, text in pairs])
        ]
        if len(values) != len(pairs) or not all(map(math.isfinite, values)):
            raise ValueError(f"it must return {len(pairs)} finite numbers, one for each response, not {values!r:.80}")
        return values
