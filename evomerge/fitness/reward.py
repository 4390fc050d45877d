"""Runs a user's reward function as a task's metric."""

import ast
import logging
import math
import os
import runpy
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

import xxhash

from evomerge.errors import InputError, error_context, suggestion
from evomerge.runtime.sqlite_cache import SqliteCache

log = logging.getLogger(__name__)

BATCH = 64
RETRY_DELAYS = (1.0, 4.0, 16.0)  # seconds to wait before each retry
FIRST_WARNING_SECONDS = (
    15.0  # seconds before the first "still waiting" warning; the total wait doubles for each next one
)
CALL_THREAD = "evomerge-reward"  # the name of a thread that is inside the user's function


def in_background[T](work: Callable[[], T], name: str | None = None) -> Future[T]:
    """Runs `work` in a daemon thread and returns its future, so that a run can exit while a reward call hangs."""
    future = Future[T]()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name=name, daemon=True).start()
    return future


class _RewardTimeout(InputError):
    """Signals that a call of the reward function exceeded its time limit. Such a call is not retried."""


class Reward:
    """Calls a user's function that scores generated answers, one thread at a time, with caching and retries."""

    def __init__(self, file: Path, name: str, timeout: float = math.inf) -> None:
        """Loads the function `name` from `file`. A call that takes longer than `timeout` stops the run."""
        self._label, self._lock = f"the reward {file.name}:{name}", threading.Lock()
        self._timeout = timeout
        with error_context(f"{self._label} cannot be loaded", Exception):
            defined = runpy.run_path(str(file))
        functions = {key: value for key, value in defined.items() if callable(value)}
        if name not in functions:
            raise InputError(f"{file} has no function '{name}'.{suggestion(name, functions)}")
        self._function, code = functions[name], file.read_bytes()
        # Besides the file's code, the cache key covers its CACHE_KEY or else the environment variables that it names.
        named = {node.value for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Constant)}
        outside = {variable: value for variable, value in os.environ.items() if variable in named}
        outside = {"CACHE_KEY": repr(defined["CACHE_KEY"])} if "CACHE_KEY" in defined else outside
        self.depends_on = {key: xxhash.xxh3_64_hexdigest(os.fsencode(outside[key])) for key in sorted(outside)}
        self._version = code + name.encode() + "".join(self.depends_on.values()).encode()

    def __call__(self, rows: Sequence[dict[str, Any]], responses: Sequence[str], cache: SqliteCache) -> list[float]:
        """Returns each response's reward, calling the function only for those not yet in the run folder's cache."""
        with self._lock:
            return self._cached_rewards(rows, responses, cache)

    def _cached_rewards(
        self, rows: Sequence[dict[str, Any]], responses: Sequence[str], cache: SqliteCache
    ) -> list[float]:
        pairs = list(zip(rows, responses, strict=True))
        keys = ["reward " + xxhash.xxh3_128_hexdigest(self._version + repr(pair).encode()) for pair in pairs]
        known = {key: cache.get(key) for key in keys}
        new = list({key: pair for key, pair in zip(keys, pairs, strict=True) if known[key] is None}.items())
        for start in range(0, len(new), BATCH):
            batch = dict(new[start : start + BATCH])
            for key, value in zip(batch, self._call_with_retries(list(batch.values())), strict=True):
                cache.put(key, value)
                known[key] = value
        return [known[key] for key in keys]

    def _call_with_retries(self, pairs: list[tuple[dict[str, Any], str]]) -> list[float]:
        for pause in RETRY_DELAYS:
            try:
                return self._call_once(pairs)
            except _RewardTimeout:
                raise
            except Exception as error:  # the user's code may fail in any way
                log.warning("Trying %s again after %s: %s", self._label, type(error).__name__, error)
                time.sleep(pause)
        with error_context(
            f"{self._label} keeps failing; once it works, the same command goes on from here", Exception
        ):
            return self._call_once(pairs)

    def _call_once(self, pairs: list[tuple[dict[str, Any], str]]) -> list[float]:
        rows, responses = [dict(row) for row, _ in pairs], [text for _, text in pairs]
        call, waited = (
            in_background(lambda: [float(value) for value in self._function(rows, responses)], CALL_THREAD),
            0.0,
        )
        while not wait([call], step := min(max(FIRST_WARNING_SECONDS, waited), self._timeout - waited)).done:
            if (waited := waited + step) >= self._timeout:
                raise _RewardTimeout(
                    f"{self._label} has not answered for {waited:.0f} s, which is more than the recipe's `minutes`; "
                    "once it works, the same command goes on from here"
                )
            log.warning("Still waiting for %s, after %.0f s. Ctrl-C stops the search.", self._label, waited)
        values = call.result()
        if len(values) != len(pairs) or not all(map(math.isfinite, values)):
            raise ValueError(f"it must return {len(pairs)} finite numbers, one for each response, not {values!r:.80}")
        return values
