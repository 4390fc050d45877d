"""The executor that deals work out to a pool of workers."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial, reduce
from importlib.metadata import version
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np
import torch

from evomerge.engine.fit.distillation import distill
from evomerge.engine.memory_plan import Workload
from evomerge.engine.requests import (
    DistillationRequest,
    FitRequest,
    FitResult,
    Gradient,
    GradientRequest,
    ModelOutput,
    Shards,
)
from evomerge.merge.factors import Factors
from evomerge.merge.lazy import LazyModel
from evomerge.merge.materializer import Materializer
from evomerge.merge.sources import Sources
from evomerge.runtime.codec import ModelCodec
from evomerge.runtime.executor import Executor, WorkItem
from evomerge.runtime.pool import WorkerPool, WorkerResources
from evomerge.runtime.worker import WorkerConfig


class _Call(NamedTuple):
    places: list[int]  # of its models among those of all the items
    first_shard: int
    shards: Shards


class PoolExecutor(Executor):
    """Runs whole models, or runs of their shards, on whichever workers are free."""

    def __init__(
        self, sources: Sources, resources: WorkerResources, max_memory: int | None, workload: Workload
    ) -> None:
        config = WorkerConfig(
            version("evomerge"), sources.locations, sources.output, sources.base, resources.device, resources.threads,
            max_memory, workload,
        )  # fmt: skip
        self._pool, self._threads = WorkerPool(resources, config), ThreadPoolExecutor(resources.workers)
        self._codec, self._dtype = ModelCodec(sources), sources.dtype
        self.prefer(sources.models.values())

    def start(self) -> None:
        """Starts the workers, and waits until they are ready."""
        self.plan, self.supports_gradients = self._pool.start()
        device = self.plan.device if torch.cuda.is_available() else torch.device("cpu")
        self.materializer = Materializer(device, self._dtype)

    def close(self) -> None:
        """Ends the workers."""
        self._pool.close()
        self._threads.shutdown(cancel_futures=True)

    def prefer(self, inputs: Iterable[LazyModel]) -> None:
        self._inputs = list(inputs)  # which keeps their factors alive
        self._preferred = [self._codec.encode(model) for model in self._inputs]

    def gradient(self, model: LazyModel, request: GradientRequest) -> Gradient:
        code = self._codec.encode(model)
        return self._run(lambda call: call("gradient", self._preferred, code, request))

    def fit(
        self, model: LazyModel, teachers: Sequence[LazyModel], request: FitRequest, meanwhile: Callable[[int], bool]
    ) -> FitResult:
        if isinstance(request, DistillationRequest) and self.plan.device.type == "cpu":
            return distill(self._call_each, model, teachers, request, "cpu")
        codes = [*map(self._codec.encode, [model, *teachers])]
        fitting = self._threads.submit(self._run, lambda call: call("fit", self._preferred, codes, request))
        while self._pool.size > 1 and not fitting.done() and meanwhile(self._pool.size - 1):
            pass
        content, divergences = fitting.result()
        return FitResult(Factors.from_bytes(content), divergences)

    def _call_each(self, method: str, calls: Sequence[tuple[Any, ...]]) -> list[Any]:
        def job(code: Any, *arguments: Any) -> Any:
            return self._run(lambda call: call("call_distiller", self._preferred, method, code, *arguments))

        futures = [self._threads.submit(job, self._codec.encode(model), *arguments) for model, *arguments in calls]
        return [future.result() for future in futures]

    def _run(self, job: Callable[[Callable[..., Any]], Any]) -> Any:
        """Runs the job on a free worker, which first gets the fitted factors that it lacks."""

        def with_factors(call: Callable[..., Any]) -> Any:
            if factors := dict(self._codec.factors):
                for fingerprint in call("keep_factors", list(factors)):
                    call("add_factors", factors[fingerprint].to_bytes())
            return job(call)

        return self._pool.run(with_factors)

    def execute(self, items: Sequence[WorkItem]) -> Iterator[tuple[int, ModelOutput]]:
        codes = [self._codec.encode(model) for item in items for model in item.models]
        jobs, arrivals = list(self._jobs(items)), SimpleQueue[Any]()
        awaited = np.bincount([place for job in jobs for call in job for place in call.places])

        def work(calls: list[_Call], call_worker: Callable[..., Any]) -> None:
            while calls:  # what a lost worker had finished is not done again
                outputs = call_worker("run", self._preferred, [codes[n] for n in calls[0].places], calls[0].shards)
                arrivals.put((calls.pop(0), outputs))

        def on_done(future: Future[None]) -> None:
            if not future.cancelled() and future.exception():
                arrivals.put(future.exception())

        futures = [self._threads.submit(self._run, partial(work, job)) for job in jobs]
        for future in futures:
            future.add_done_callback(on_done)
        parts: list[dict[int, ModelOutput]] = [{} for _ in codes]
        try:
            while awaited.any():
                if isinstance(arrival := arrivals.get(), BaseException):
                    raise arrival
                call, outputs = arrival
                for place, output in zip(call.places, outputs, strict=True):
                    parts[place][call.first_shard] = output
                    awaited[place] -= 1
                    if not awaited[place]:
                        yield place, reduce(ModelOutput.followed_by, (parts[place][n] for n in sorted(parts[place])))
        finally:
            for future in futures:
                future.cancel()

    def _jobs(self, items: Sequence[WorkItem]) -> Iterator[list[_Call]]:
        """Yields the work for one worker: a whole model, or a run of shards in which few models must be merged."""
        first, workers = 0, max(1, self._pool.size)
        for models, shards in items:
            places, first = np.arange(first, first + len(models)), first + len(models)
            if len(shards) == 1:
                # Where layers are streamed, a worker takes its models together, and so moves each layer once.
                groups = np.array_split(places, max(1, len(places) if self.plan.live else workers))
                yield from ([_Call(group.tolist(), 0, shards)] for group in groups if len(group))
                continue
            for run in filter(len, np.array_split(np.arange(len(places) * len(shards)), workers)):
                owners, numbers = np.divmod(run, len(shards))
                spans = {int(places[owner]): numbers[owners == owner].tolist() for owner in owners}
                yield [_Call([place], own[0], shards[own[0] : own[-1] + 1]) for place, own in spans.items()]
