"""Dealing orders out to the workers."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial, reduce
from importlib.metadata import version
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np

from evomerge.engine.crew import Differentiate, Order
from evomerge.engine.memory import Workload
from evomerge.engine.requests import Answers, Batch
from evomerge.merge.codec import Codec
from evomerge.merge.library import Library
from evomerge.merge.terms import Model
from evomerge.workers.cluster import Seats
from evomerge.workers.pool import Pool
from evomerge.workers.worker import Briefing


class _Call(NamedTuple):
    places: list[int]  # of its models among those of all the orders
    first_piece: int
    batch: Batch


@contextmanager
def hired(library: Library, seats: Seats, max_memory: int | None, workload: Workload) -> Iterator["RayCrew"]:
    briefing = Briefing(
        version("evomerge"), library.locations, library.output, library.base, seats.device, seats.threads, max_memory,
        workload,
    )  # fmt: skip
    with ThreadPoolExecutor(seats.workers) as dealing, closing(Pool(seats, briefing)) as pool:
        yield RayCrew(library, pool, dealing)


class RayCrew:
    def __init__(self, library: Library, pool: Pool, dealing: ThreadPoolExecutor) -> None:
        self.library, self._pool, self._dealing, self._codec = library, pool, dealing, Codec(library)
        self.plan, self.is_fast = pool.start()
        self.prefer(library.models.values())

    def prefer(self, inputs: Iterable[Model]) -> None:
        self._preferred = [self._codec.encode(model) for model in inputs]

    def differentiator(self, steps: int) -> Differentiate:
        def gradient(model: Model, *arguments: Any) -> Any:
            code = self._codec.encode(model)
            return self._pool.run(lambda call: call("gradient", self._preferred, steps, code, *arguments))

        return gradient

    def fulfil(self, orders: Sequence[Order]) -> Iterator[tuple[int, Answers]]:
        codes = [self._codec.encode(model) for models, _ in orders for model in models]
        jobs, arrivals = list(self._jobs(orders)), SimpleQueue[Any]()
        awaited = np.bincount([place for job in jobs for call in job for place in call.places])

        def work(calls: list[_Call], ask: Callable[..., Any]) -> None:
            while calls:  # what a lost worker had finished is not done again
                answers = ask("answer", self._preferred, [codes[place] for place in calls[0].places], calls[0].batch)
                arrivals.put((calls.pop(0), answers))

        def on_done(future: Future[None]) -> None:
            if not future.cancelled() and future.exception():
                arrivals.put(future.exception())

        futures = [self._dealing.submit(self._pool.run, partial(work, job)) for job in jobs]
        for future in futures:
            future.add_done_callback(on_done)
        parts: list[dict[int, Answers]] = [{} for _ in codes]
        try:
            while awaited.any():
                if isinstance(arrival := arrivals.get(), BaseException):
                    raise arrival
                for place, answers in zip(arrival[0].places, arrival[1], strict=True):
                    parts[place][arrival[0].first_piece] = answers
                    awaited[place] -= 1
                    if not awaited[place]:
                        yield place, reduce(Answers.followed_by, (parts[place][n] for n in sorted(parts[place])))
        finally:
            for future in futures:
                future.cancel()

    def _jobs(self, orders: Sequence[Order]) -> Iterator[list[_Call]]:
        """Each is for one worker: a whole model, or a run of pieces in which few models must be merged."""
        first, workers = 0, max(1, self._pool.size)
        for models, batch in orders:
            places, first = np.arange(first, first + len(models)), first + len(models)
            if not batch.cuts:
                # Where layers are streamed, a worker takes its models together, and so moves each layer once.
                groups = np.array_split(places, max(1, len(places) if self.plan.live else workers))
                yield from ([_Call(group.tolist(), 0, batch)] for group in groups if len(group))
                continue
            pieces = len(batch.cuts) + 1
            for run in filter(len, np.array_split(np.arange(len(places) * pieces), workers)):
                owners, numbers = np.divmod(run, pieces)
                spans = {int(places[owner]): numbers[owners == owner].tolist() for owner in owners}
                yield [_Call([place], own[0], batch.take(own[0], own[-1] + 1)) for place, own in spans.items()]
