"""One worker: it opens the sources once, and then takes coefficients and tokens, and returns outputs."""

import logging
import socket
import sys
import threading
import traceback
from collections.abc import Sequence
from importlib.metadata import version
from logging.handlers import BufferingHandler
from typing import Any, NamedTuple

import torch

from evomerge.checkpoint.loading import open_sources
from evomerge.checkpoint.location import Location
from evomerge.checkpoint.output import Output
from evomerge.engine.engine import start_engine
from evomerge.engine.memory_plan import MemoryPlan, Workload, plan_memory
from evomerge.engine.requests import FitRequest, Gradient, GradientRequest, ModelOutput, Shards
from evomerge.errors import InputError, error_context
from evomerge.merge.devices import choose_device
from evomerge.merge.factors import Factors
from evomerge.merge.sources import Sources
from evomerge.runtime.codec import ModelCodec


class WorkerConfig(NamedTuple):
    """Holds all that a worker needs to open the sources and plan its memory."""

    version: str
    locations: dict[str, Location]
    output: Output
    base: str | None
    device: str
    threads: int
    max_memory: int | None
    workload: Workload


class Reply(NamedTuple):
    """Holds what a worker's call gave: a result or the message of an InputError, and the warnings that it logged."""

    result: Any
    input_error: str | None
    warnings: list[str]


class Worker:
    """Holds one engine in a process of its own. Models reach it as the numbers of a `ModelCodec`."""

    def __init__(self) -> None:
        self._preferred: Any = None
        self._factors: list[Factors] = []  # the codec refers to them weakly
        self._thread: int | None = None
        self._log = BufferingHandler(sys.maxsize)
        logging.getLogger("evomerge").addHandler(self._log)

    def call(self, method: str, *arguments: Any) -> Reply:
        """Calls one of the methods below."""
        self._thread, self._log.buffer = threading.get_ident(), []
        try:
            result, message = getattr(self, method)(*arguments), None
        except InputError as error:
            result, message = None, str(error)
        return Reply(result, message, [record.getMessage() for record in self._log.buffer])

    def heartbeat(self) -> int:
        """Returns a hash of where the current call stands in its code. Another thread asks, to notice a hang."""
        frame = sys._current_frames().get(self._thread or 0)
        return hash(tuple((id(each), each.f_lasti) for each, _ in traceback.walk_stack(frame))) if frame else 0

    def open(self, config: WorkerConfig) -> tuple[MemoryPlan, str]:
        """Opens the sources. Returns the plan that would suit this worker alone, and the name of its host."""
        torch.set_num_threads(config.threads)
        with error_context(f"on the node {socket.gethostname()}"):
            if version("evomerge") != config.version:
                raise InputError(f"evomerge is {version('evomerge')}, but {config.version} where the search runs")
            self._is_limited, device = bool(config.max_memory), choose_device(config.device)
            self._sources = Sources(open_sources(config.locations), config.output, config.base)
            return plan_memory(self._sources, device, config.max_memory, config.workload), socket.gethostname()

    def start(self, plan: MemoryPlan) -> bool:
        """Starts the engine, and returns whether it supports gradients."""
        self._engine = start_engine(self._sources, self._sources.template.tokenizer(), plan, self._is_limited)
        self._codec = ModelCodec(self._sources)
        return self._engine.supports_gradients

    def run(self, preferred: Any, codes: Sequence[Any], shards: Shards) -> list[ModelOutput]:
        """Returns the output of each encoded model."""
        self._prefer(preferred)
        return list(self._engine.run([*map(self._codec.decode, codes)], shards))

    def gradient(self, preferred: Any, code: Any, request: GradientRequest) -> Gradient:
        """Returns the gradient for an encoded model."""
        self._prefer(preferred)
        return self._engine.gradient(self._codec.decode(code), request)

    def fit(self, preferred: Any, codes: Sequence[Any], request: FitRequest) -> tuple[bytes, Sequence[float]]:
        """Returns the factors, as a file's contents, and the divergences, for an encoded model and its teachers."""
        self._prefer(preferred)
        model, *teachers = map(self._codec.decode, codes)
        factors, divergences = self._engine.fit(model, teachers, request)
        return factors.to_bytes(), divergences

    def call_distiller(self, preferred: Any, method: str, code: Any, *arguments: Any) -> Any:
        """Returns one part of a distillation, for an encoded model."""
        self._prefer(preferred)
        return self._engine.call_distiller(method, self._codec.decode(code), *arguments)

    def keep_factors(self, fingerprints: Sequence[str]) -> list[str]:
        """Forgets all fitted factors but these, and returns those of them that it lacks."""
        self._factors = [each for each in self._factors if each.fingerprint in fingerprints]
        return sorted(set(fingerprints) - {each.fingerprint for each in self._factors})

    def add_factors(self, content: bytes) -> None:
        """Takes fitted factors, to which encoded models may then refer."""
        factors = Factors.from_bytes(content)
        self._factors.append(self._codec.factors.setdefault(factors.fingerprint, factors))

    def _prefer(self, codes: Any) -> None:
        if codes != self._preferred:
            self._engine.prefer(map(self._codec.decode, codes))
            self._preferred = codes
