"""Keeping the workers alive: one that dies or hangs is replaced, and its call is made again."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from queue import Empty, LifoQueue
from typing import Any, TypeVar

import ray
from ray.exceptions import GetTimeoutError, RayError, RayTaskError

from evomerge.engine.memory import MemoryPlan
from evomerge.errors import InputError
from evomerge.workers.cluster import Seats
from evomerge.workers.worker import Briefing, Worker

log = logging.getLogger(__name__)

T = TypeVar("T")
HANG_SECONDS = 300.0  # at one place in its code, or without a reply
_ATTEMPTS = 3
_POLL_SECONDS = 0.5


class _Lost(Exception):
    pass


class Pool:
    def __init__(self, seats: Seats, briefing: Briefing) -> None:
        self.size, self._briefing = seats.workers, briefing
        self._recruit = ray.remote(
            num_cpus=seats.cpus, num_gpus=int(seats.device == "cuda"), scheduling_strategy="SPREAD",
            concurrency_groups={"pulse": 1},
        )(Worker).remote  # fmt: skip
        self._idle = LifoQueue[Any]()  # so that work done a step at a time stays with the worker that has compiled it
        self._heard: set[str] = set()
        self._closed = threading.Event()
        self._hiring = ThreadPoolExecutor(seats.workers)

    def start(self) -> tuple[MemoryPlan, bool]:
        """All get the plan of the smallest device, so that any of them gives the same answer. Also: is it fast?"""
        opened = list(self._hiring.map(lambda _: self._insist(self._opened), range(self.size)))
        waiting, plans, hosts = map(list, zip(*opened, strict=True))
        # Half precision is emulated where one CPU lacks it.
        smallest = min(plans, key=lambda plan: (-plan.dtype.itemsize, plan.total))
        shares = (plan.host // hosts.count(host) for plan, host in zip(plans, hosts, strict=True))
        self._plan = replace(smallest, host=min(shares))
        return self._plan, all(list(self._hiring.map(lambda _: self._hire(waiting), range(self.size))))

    def close(self) -> None:
        self._closed.set()
        self._hiring.shutdown(cancel_futures=True)

    def run(self, job: Callable[[Callable[..., Any]], T]) -> T:
        """Gives the job a function that calls a free worker. If that one is lost, the job is run again."""

        def attempt() -> T:
            with self._lent() as worker:
                return job(lambda *call: self._call(worker, *call))

        return self._insist(attempt)

    @contextmanager
    def _lent(self) -> Iterator[Any]:
        worker = None
        while worker is None:
            self._check_open()
            if not self.size:
                raise InputError("no worker is left; once the nodes are back, the same command goes on from here")
            with suppress(Empty):
                worker = self._idle.get(timeout=_POLL_SECONDS)
        try:
            yield worker
        except _Lost as lost:
            log.warning("A worker %s. It is replaced, and its work is done again.", lost)
            self._hiring.submit(self._replace)
            raise
        self._idle.put(worker)

    def _replace(self) -> None:
        try:
            self._hire([])
        except InputError as error:
            log.warning("Going on with one worker fewer: %s", error)
            self.size -= 1

    def _opened(self) -> tuple[Any, MemoryPlan, str]:
        worker = self._recruit()
        return worker, *self._call(worker, "open", self._briefing)

    def _hire(self, opened: list[Any]) -> bool:
        def attempt() -> bool:
            try:
                worker = opened.pop()
            except IndexError:
                worker, *_ = self._opened()
            is_fast = self._call(worker, "start", self._plan)
            self._idle.put(worker)
            return bool(is_fast)

        return self._insist(attempt)

    def _insist(self, attempt: Callable[[], T]) -> T:
        for _ in range(_ATTEMPTS - 1):
            with suppress(_Lost):
                return attempt()
        try:
            return attempt()
        except _Lost as lost:
            raise InputError(f"{_ATTEMPTS} workers in a row were lost on the same work. The last {lost}") from lost

    def _call(self, worker: Any, method: str, *arguments: Any) -> Any:
        try:
            reply = worker.do.remote(method, *arguments)
            self._watch(worker, reply, is_new=method == "open")
            result, warnings = ray.get(reply)
        except (RayError, TimeoutError) as error:
            ray.kill(worker)
            if isinstance(error, RayTaskError) and isinstance(error.cause, InputError):
                raise InputError(str(error.cause)) from error
            cause = repr(error.cause) if isinstance(error, RayTaskError) else str(error).strip().splitlines()[-1]
            raise _Lost(f"hung ({cause})" if isinstance(error, TimeoutError) else f"died ({cause:.300})") from error
        for warning in [each for each in warnings if each not in self._heard]:
            self._heard.add(warning)
            log.warning("%s", warning)
        return result

    def _watch(self, worker: Any, reply: Any, is_new: bool) -> None:
        """A new worker may wait for its node before it replies, and stands still while it downloads."""
        patience = HANG_SECONDS * (4 if is_new else 1)
        pulse, last, moved_at = None, None, time.monotonic()
        while not ray.wait([reply], timeout=_POLL_SECONDS)[0]:
            self._check_open()
            pulse = pulse or worker.pulse.remote()
            with suppress(GetTimeoutError):
                place, pulse = ray.get(pulse, timeout=0), None
                if place != last or is_new:
                    last, moved_at = place, time.monotonic()
            if time.monotonic() - moved_at > patience:
                raise TimeoutError(f"no progress for {patience:.0f} s")

    def _check_open(self) -> None:
        if self._closed.is_set():
            raise CancelledError
