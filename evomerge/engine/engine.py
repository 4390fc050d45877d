"""The engine: models and requests in, answers out, within the memory plan."""

import gc
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache, reduce
from itertools import chain
from typing import Any

import torch

from evomerge.engine import stock
from evomerge.engine.choosing import unsupported_options
from evomerge.engine.crew import Differentiate, Order
from evomerge.engine.decoder import Decoder
from evomerge.engine.generator import Generator
from evomerge.engine.gradient import Differentiator, Gradient, Objective
from evomerge.engine.live import LiveWeights, Weights
from evomerge.engine.memory import MemoryPlan
from evomerge.engine.requests import Answers, Batch, Completion, Likelihood
from evomerge.engine.scoring import Scorer
from evomerge.engine.selfcheck import find_fault
from evomerge.engine.stopping import Stopper
from evomerge.engine.store import Store
from evomerge.engine.vision import Looking
from evomerge.errors import InputError
from evomerge.merge.devices import enforce_limit
from evomerge.merge.kernels import WORTH_COMPILING
from evomerge.merge.library import Library
from evomerge.merge.terms import Model

log = logging.getLogger(__name__)

_MEMORY_RETRIES = 8
_PACKS_KEPT = 4
_PARAMETERS_WORTH_COMPILING = 10**9


def start_engine(
    library: Library, tokenizer: Any, plan: MemoryPlan, is_limited: bool, may_compile: bool = True
) -> "Engine":
    """`is_limited` holds the device to the plan's total."""
    if is_limited:
        enforce_limit(plan.device, plan.total)
    is_worth_it = plan.device.type == "cuda" and library.result.size >= _PARAMETERS_WORTH_COMPILING
    return Engine(library, tokenizer, plan, compiled=may_compile and is_worth_it)


class Engine:
    def __init__(self, library: Library, tokenizer: Any, plan: MemoryPlan, compiled: bool = False) -> None:
        self.library = library
        self.store = Store(plan, library.dtype)
        self.store.prefer(library.models.values())
        self._stoppers: dict[str | None, Stopper] = {None: Stopper(tokenizer, library.template.generation_config)}
        self._stopper = self._stoppers[None]
        self._scorer = lru_cache(_PACKS_KEPT)(lambda pieces: Scorer(pieces, self.plan))
        self._retries = 0
        with torch.no_grad():
            fault = "one candidate does not fit the device" if plan.spread else find_fault(library, plan, self._stopper)
        self.is_fast = fault is None
        if fault:
            log.warning("This model runs on the slower stock path, with no warm start: %s.", fault)
        else:
            decoder = Decoder(library.config, library.template.naming, plan.device, plan.dtype, compiled)
            self._piecemeal, self._live = Weights(decoder, self.store), LiveWeights(decoder, self.store)
            self._generator = Generator(self._live, self._stopper)

    @property
    def plan(self) -> MemoryPlan:
        return self.store.plan

    def prefer(self, inputs: Iterable[Model]) -> None:
        self.store.prefer(inputs)

    def fulfil(self, orders: Sequence[Order]) -> Iterator[tuple[int, Answers]]:
        return enumerate(chain.from_iterable(self.answer(models, batch) for models, batch in orders))

    def answer(self, models: Sequence[Model], batch: Batch) -> Iterator[Answers]:
        """Each model's answers in turn. While the caller works on one, the device is busy with the next."""
        done = 0
        while done < len(models):
            try:
                for answers in self._answer(models[done:], batch):
                    done += 1
                    yield answers
            except torch.OutOfMemoryError:
                self._tighten()
            if done < len(models):
                self._free_memory()

    def differentiator(self, steps: int = 1) -> Differentiate:
        # Compiled sums round differently, so the choice must not depend on how many steps a resumed run has left.
        entries = steps * self.library.models[self.library.like].size * len(self.library.sources)
        differentiate = Differentiator(self._piecemeal, compiled=entries > WORTH_COMPILING[self.plan.device.type])

        def gradient(model: Model, requests: Sequence[Likelihood], objective: Objective) -> Gradient:
            self._release()
            while True:
                spare = 0 if self._retries else self.plan.live + self.plan.cache + self.store.unused_bytes
                try:
                    return differentiate(model, requests, objective, spare)
                except torch.OutOfMemoryError:
                    self._tighten()
                self._free_memory()

        return gradient

    def _answer(self, models: Sequence[Model], batch: Batch) -> Iterator[Answers]:
        options = {request.options for request in batch.generations}
        is_special = any(model.owner for model in models) or any(request.scene for request in batch.generations)
        if (
            not self.is_fast
            or is_special
            or any(unsupported_options(self._stopper.generation_config, o) for o in options)
        ):
            return (self._answer_stock(model, batch) for model in models)
        scorer = self._scorer(tuple(tuple(piece.likelihoods) for piece in batch.pieces()))
        needs_merging = any(self.store.is_computed(term) for _, term in models[0].items())
        return (self._one_by_one if self.plan.live and needs_merging else self._together)(models, scorer, batch)

    def _begin_writing(self, model: Model, batch: Batch) -> Callable[[], list[Completion | None]]:
        first, *later = (piece.generations for piece in batch.pieces())
        finish = self._generator.begin(model, first)
        return lambda: finish() + [text for requests in later for text in self._generator.begin(model, requests)()]

    @torch.no_grad()
    def _one_by_one(self, models: Sequence[Model], scorer: Scorer, batch: Batch) -> Iterator[Answers]:
        previous = None
        for model in models:
            began = time.perf_counter()
            stopwatch = _Stopwatch(self.plan.device)
            self._live.load(model)
            stopwatch.stop()
            launched = scorer.launch(self._live, [model])
            texts = self._begin_writing(model, batch)
            if previous:
                yield previous
            previous = Answers(*scorer.collect(launched, 0), texts(), time.perf_counter() - began, stopwatch.seconds())
        if previous:
            yield previous

    @torch.no_grad()
    def _together(self, models: Sequence[Model], scorer: Scorer, batch: Batch) -> Iterator[Answers]:
        """Layer by layer across the models: each layer is fetched once, and paths that begin alike share that work."""
        each = scorer.largest_pass * self._live.decoder.width * self.plan.dtype.itemsize
        size = max(1, self.plan.states // each - 1) if each else 1
        self._live.release()
        for start in range(0, len(models), size):
            group, began = models[start : start + size], time.perf_counter()
            launched = scorer.launch(self._piecemeal, group)
            scores = [scorer.collect(launched, index) for index in range(len(group))]
            share = (time.perf_counter() - began) / len(group)
            for model, scored in zip(group, scores, strict=True):
                began = time.perf_counter()
                if batch.generations:
                    self._live.load(model)
                texts = self._begin_writing(model, batch)()
                yield Answers(*scored, texts, share + time.perf_counter() - began)

    @torch.no_grad()
    def _answer_stock(self, model: Model, batch: Batch) -> Answers:
        began, plan = time.perf_counter(), self.plan
        self._release()
        form = self.library.form_of(model)
        if model.owner not in self._stoppers:
            self._stoppers[model.owner] = Stopper(form.tokenizer(), form.generation_config)
        spread = plan.device.type == "cuda" and (plan.spread or not plan.live)
        placement = stock.spread_placement(plan) if spread else {"device_map": plan.device}
        home = torch.device("cpu") if spread else plan.device
        terms = dict(self.library.folded(model).items())
        sees = any(request.scene for request in batch.generations)
        config, named = (form if sees else form._replace(host=None)).whole(terms)
        tensors = {name: self.store.tensor(term).to(home) for name, term in named.items()}
        loaded = stock.load_stock(config, tensors, plan.dtype, **placement)
        looking = Looking(loaded, form.companions) if sees else None
        parts = [stock.answer(loaded, piece, self._stoppers[model.owner], plan, looking) for piece in batch.pieces()]
        return reduce(Answers.followed_by, parts)._replace(seconds=time.perf_counter() - began)

    def _release(self) -> None:
        if self.is_fast:
            self._generator.release()
            self._live.release()

    def _tighten(self) -> None:
        self._retries += 1
        if self._retries > _MEMORY_RETRIES:
            raise InputError(f"{self.plan.device} ran out of memory even with the smallest batches")
        log.warning("Out of memory; trying again with smaller batches.")
        self.store.replan(self.plan.tightened())

    def _free_memory(self) -> None:
        self._release()
        self._scorer.cache_clear()
        gc.collect()
        torch.cuda.empty_cache()


class _Stopwatch:
    """Times queued work without waiting for it."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._start = self._now()

    def stop(self) -> None:
        self._stop = self._now()

    def seconds(self) -> float:
        if not self._on_gpu:
            return float(self._stop - self._start)
        self._stop.synchronize()
        return float(self._start.elapsed_time(self._stop)) / 1000

    def _now(self) -> Any:
        if self._on_gpu:
            return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))
        return time.perf_counter()
