"""Keeping the workers alive: one that dies or hangs is replaced, and its call is made again."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import replace
from queue import Empty, LifoQueue
from typing import Any, NamedTuple, Protocol

from evomerge.engine.memory_plan import MemoryPlan
from evomerge.errors import InputError
from evomerge.runtime.worker import Reply, WorkerConfig

log = logging.getLogger(__name__)

HANG_SECONDS = 300.0  # at one place in its code, or without a heartbeat
POLL_SECONDS = 0.5
_ATTEMPTS = 3


class WorkerHandle(Protocol):
    """Connects the pool to a `Worker` in another process."""

    def submit(self, method: str, *arguments: Any) -> Future[Reply]:
        """Starts a call, and returns at once. The future fails if the worker dies."""

    def heartbeat(self) -> int | None:
        """Returns the worker's latest heartbeat, or None if no new one has come."""

    def kill(self) -> None:
        """Ends the worker."""


class WorkerResources(NamedTuple):
    """Says how many workers there are, what each computes on, and how to start the one of a given rank."""

    workers: int
    device: str
    threads: int  # of each worker
    spawn: Callable[[int], WorkerHandle]


class _WorkerLost(Exception):
    pass


class WorkerPool:
    """Lends out workers, each known by its rank, and replaces those that are lost."""

    def __init__(self, resources: WorkerResources, config: WorkerConfig) -> None:
        self.size, self._spawn, self._config = resources.workers, resources.spawn, config
        self._workers: dict[int, WorkerHandle] = {}
        self._idle = LifoQueue[int]()  # so that work done a step at a time stays with the worker that has compiled it
        self._warnings_logged: set[str] = set()
        self._closed = threading.Event()
        self._starting = ThreadPoolExecutor(resources.workers)

    def start(self) -> tuple[MemoryPlan, bool]:
        """Starts the workers, and returns their memory plan and whether they support gradients.

        All get the plan of the smallest device, so that any of them gives the same output.
        """
        ranks = range(self.size)
        plans, hosts = zip(*self._starting.map(lambda rank: self._retry(lambda: self._open(rank)), ranks), strict=True)
        # Half precision is emulated where one CPU lacks it.
        smallest = min(plans, key=lambda plan: (-plan.dtype.itemsize, plan.total))
        shares = (plan.host // hosts.count(host) for plan, host in zip(plans, hosts, strict=True))
        self._plan = replace(smallest, host=min(shares))
        return self._plan, all(list(self._starting.map(self._start_engine, ranks)))

    def close(self) -> None:
        """Ends every worker, and any call that waits for one."""
        self._closed.set()
        self._starting.shutdown(cancel_futures=True)
        for worker in list(self._workers.values()):
            worker.kill()

    def run[T](self, job: Callable[[Callable[..., Any]], T]) -> T:
        """Gives the job a function that calls a free worker. If that worker is lost, the job is run again."""

        def attempt() -> T:
            with self._borrow() as rank:
                return job(lambda *call: self._call(rank, *call))

        return self._retry(attempt)

    @contextmanager
    def _borrow(self) -> Iterator[int]:
        rank = None
        while rank is None:
            self._check_open()
            if not self.size:
                raise InputError("no worker is left; once the nodes are back, the same command goes on from here")
            with suppress(Empty):
                rank = self._idle.get(timeout=POLL_SECONDS)
        try:
            yield rank
        except _WorkerLost as lost:
            self._check_open()
            log.warning("A worker %s. It is replaced, and its work is done again.", lost)
            self._starting.submit(self._replace, rank)
            raise
        self._idle.put(rank)

    def _replace(self, rank: int) -> None:
        try:
            self._start_engine(rank)
        except InputError as error:
            log.warning("Going on with one worker fewer: %s", error)
            self.size -= 1

    def _open(self, rank: int) -> tuple[MemoryPlan, str]:
        self._workers[rank] = self._spawn(rank)
        return self._call(rank, "open", self._config)

    def _start_engine(self, rank: int) -> bool:
        def attempt() -> bool:
            if rank not in self._workers:
                self._open(rank)
            return bool(self._call(rank, "start", self._plan))

        supports_gradients = self._retry(attempt)
        self._idle.put(rank)
        return supports_gradients

    def _retry[T](self, attempt: Callable[[], T]) -> T:
        for _ in range(_ATTEMPTS - 1):
            with suppress(_WorkerLost):
                return attempt()
        try:
            return attempt()
        except _WorkerLost as lost:
            raise InputError(f"{_ATTEMPTS} workers in a row were lost on the same work. The last {lost}") from lost

    def _call(self, rank: int, method: str, *arguments: Any) -> Any:
        worker = self._workers[rank]
        reply = worker.submit(method, *arguments)
        if error := self._wait(worker, reply, is_new=method == "open"):
            self._workers.pop(rank).kill()
            raise _WorkerLost(error)
        result, input_error, warnings = reply.result()
        for warning in [each for each in warnings if each not in self._warnings_logged]:
            self._warnings_logged.add(warning)
            log.warning("%s", warning)
        if input_error is not None:
            raise InputError(input_error)
        return result

    def _wait(self, worker: WorkerHandle, reply: Future[Reply], is_new: bool) -> str | None:
        """Returns how the worker was lost, if it was. A new one may wait for its node, and stands still to download."""
        patience = HANG_SECONDS * (4 if is_new else 1)
        last, moved_at = None, time.monotonic()
        while not wait([reply], POLL_SECONDS).done:
            self._check_open()
            if (beat := worker.heartbeat()) is not None and (beat != last or is_new):
                last, moved_at = beat, time.monotonic()
            if time.monotonic() - moved_at > patience:
                return f"hung (no progress for {patience:.0f} s)"
        if (error := reply.exception()) is None:
            return None
        return f"died ({(str(error).strip() or repr(error)).splitlines()[-1]:.300})"

    def _check_open(self) -> None:
        if self._closed.is_set():
            raise CancelledError
