"""One worker: it opens the sources once, and then takes coefficients and tokens, and gives scores."""

import logging
import socket
import sys
import threading
import traceback
from collections.abc import Sequence
from functools import cache
from importlib.metadata import version
from logging.handlers import BufferingHandler
from typing import Any, NamedTuple

import ray
import torch

from evomerge.checkpoint.location import Location
from evomerge.checkpoint.opening import open_sources
from evomerge.checkpoint.output import Output
from evomerge.engine.engine import start_engine
from evomerge.engine.memory import MemoryPlan, Workload, plan_memory
from evomerge.engine.requests import Batch
from evomerge.errors import InputError, blaming
from evomerge.merge.codec import Codec
from evomerge.merge.devices import choose_device
from evomerge.merge.library import Library


class Briefing(NamedTuple):
    version: str
    locations: dict[str, Location]
    output: Output
    base: str | None
    device: str
    threads: int
    max_memory: int | None
    workload: Workload


class Worker:
    def __init__(self) -> None:
        self._preferred: Any = None
        self._thread: int | None = None
        self._log = BufferingHandler(sys.maxsize)
        logging.getLogger("evomerge").addHandler(self._log)

    def do(self, method: str, *arguments: Any) -> tuple[Any, list[str]]:
        """The method's result, and the warnings that it logged."""
        self._thread, self._log.buffer = threading.get_ident(), []
        return getattr(self, method)(*arguments), [record.getMessage() for record in self._log.buffer]

    @ray.method(concurrency_group="pulse")
    def pulse(self) -> int:
        """Changes for as long as the work moves on."""
        frame = sys._current_frames().get(self._thread or 0)
        return hash(tuple((id(each), each.f_lasti) for each, _ in traceback.walk_stack(frame))) if frame else 0

    def open(self, briefing: Briefing) -> tuple[MemoryPlan, str]:
        """Returns the plan that would suit this worker alone, and the name of its host."""
        torch.set_num_threads(briefing.threads)
        with blaming(f"on the node {ray.util.get_node_ip_address()}"):
            if version("evomerge") != briefing.version:
                raise InputError(f"evomerge is {version('evomerge')}, but {briefing.version} where the search runs")
            self._briefing, device = briefing, choose_device(briefing.device)
            self._library = Library(open_sources(briefing.locations), briefing.output, briefing.base)
            return plan_memory(self._library, device, briefing.max_memory, briefing.workload), socket.gethostname()

    def start(self, plan: MemoryPlan) -> bool:
        template = self._library.template
        tokenizer = template.tokenizer()
        self._engine = start_engine(self._library, tokenizer, plan, is_limited=bool(self._briefing.max_memory))
        self._codec, self._differentiator = Codec(self._library), cache(self._engine.differentiator)
        return self._engine.is_fast

    def answer(self, preferred: Any, codes: Sequence[Any], batch: Batch) -> Any:
        self._prefer(preferred)
        return list(self._engine.answer([*map(self._codec.decode, codes)], batch))

    def gradient(self, preferred: Any, steps: int, code: Any, *arguments: Any) -> Any:
        self._prefer(preferred)
        return self._differentiator(steps)(self._codec.decode(code), *arguments)

    def _prefer(self, codes: Any) -> None:
        if codes != self._preferred:
            self._engine.prefer(map(self._codec.decode, codes))
            self._preferred = codes
