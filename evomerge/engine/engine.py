"""The engine: models and requests in, answers out, within the memory plan."""

import gc
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from evomerge.engine import stock
from evomerge.engine.choosing import unsupported_options
from evomerge.engine.decoder import Decoder
from evomerge.engine.generator import Generator
from evomerge.engine.gradient import Differentiator, Gradient, Objective
from evomerge.engine.live import LiveWeights, Weights
from evomerge.engine.memory import GPU_CONTEXT_BYTES, MemoryPlan
from evomerge.engine.requests import Answers, Generate, Likelihood
from evomerge.engine.scoring import Scorer
from evomerge.engine.selfcheck import find_fault
from evomerge.engine.stopping import Stopper
from evomerge.engine.store import Store
from evomerge.errors import InputError
from evomerge.merge.kernels import WORTH_COMPILING
from evomerge.merge.library import Library
from evomerge.merge.terms import Model

log = logging.getLogger(__name__)

_MEMORY_RETRIES = 8


class Engine:
    def __init__(self, library: Library, tokenizer: Any, plan: MemoryPlan, compiled: bool = False) -> None:
        self.library = library
        self.store = Store(plan, library.dtype)
        self.store.prefer(library.models.values())
        self._stopper = Stopper(tokenizer, library.template.generation_config())
        self._packed: tuple[Sequence[Likelihood], Scorer] | None = None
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

    def answer(
        self, models: Sequence[Model], likelihoods: Sequence[Likelihood], generations: Sequence[Generate]
    ) -> Iterator[Answers]:
        """Each model's answers in turn. While the caller works on one, the device is busy with the next."""
        done = 0
        while done < len(models):
            try:
                for answers in self._answer(models[done:], likelihoods, generations):
                    done += 1
                    yield answers
            except torch.OutOfMemoryError:
                self._tighten()
            if done < len(models):
                self._free_memory()

    def differentiator(self, steps: int = 1) -> Callable[[Model, Sequence[Likelihood], Objective], Gradient]:
        # Compiled sums round differently, so the choice must not depend on how many steps a resumed run has left.
        entries = steps * self.library.models[self.library.output.like].size * len(self.library.sources)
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

    def _answer(
        self, models: Sequence[Model], likelihoods: Sequence[Likelihood], generations: Sequence[Generate]
    ) -> Iterator[Answers]:
        options = {request.options for request in generations}
        if not self.is_fast or any(unsupported_options(self._stopper.generation_config, each) for each in options):
            return (self._answer_stock(model, likelihoods, generations) for model in models)
        if self._packed is None or self._packed[0] != likelihoods:
            plan = self.plan
            self._packed = (
                likelihoods,
                Scorer(likelihoods, plan.pass_tokens, plan.chunk_tokens, plan.logit_rows, plan.device),
            )
        scorer = self._packed[1]
        needs_merging = any(self.store.is_computed(term) for _, term in models[0].items())
        if self.plan.live and needs_merging:
            return self._one_by_one(models, scorer, generations)
        return self._together(models, scorer, generations)

    @torch.no_grad()
    def _one_by_one(
        self, models: Sequence[Model], scorer: Scorer, generations: Sequence[Generate]
    ) -> Iterator[Answers]:
        previous = None
        for model in models:
            began = time.perf_counter()
            stopwatch = _Stopwatch(self.plan.device)
            self._live.load(model)
            stopwatch.stop()
            launched = scorer.launch(self._live, [model])
            texts = self._generator.begin(model, generations)
            if previous:
                yield previous
            previous = Answers(*scorer.collect(launched, 0), texts(), time.perf_counter() - began, stopwatch.seconds())
        if previous:
            yield previous

    @torch.no_grad()
    def _together(self, models: Sequence[Model], scorer: Scorer, generations: Sequence[Generate]) -> Iterator[Answers]:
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
                if generations:
                    self._live.load(model)
                texts = self._generator.begin(model, generations)()
                yield Answers(*scored, texts, share + time.perf_counter() - began)

    @torch.no_grad()
    def _answer_stock(
        self, model: Model, likelihoods: Sequence[Likelihood], generations: Sequence[Generate]
    ) -> Answers:
        began, library, plan = time.perf_counter(), self.library, self.plan
        self._release()
        model = library.folded(model)
        home = torch.device("cpu") if plan.spread else plan.device
        tensors = {library.template.naming.name(key): self.store.tensor(term).to(home) for key, term in model.items()}
        placement = _spread_placement(plan) if plan.spread else {"device_map": plan.device}
        loaded = stock.load_stock(library.config_of(model), tensors, plan.dtype, **placement)
        scored = stock.score(loaded, likelihoods, plan.chunk_tokens // 2)
        texts = stock.generate(loaded, generations, self._stopper, plan.chunk_tokens // 2)
        return Answers(*scored, texts, time.perf_counter() - began)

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
        self._packed = None
        gc.collect()
        torch.cuda.empty_cache()


def _spread_placement(plan: MemoryPlan) -> dict[str, Any]:
    """accelerate fills each GPU to three quarters, which leaves room to work in, and keeps the rest on the host."""
    free = {index: torch.cuda.mem_get_info(index)[0] - GPU_CONTEXT_BYTES for index in range(torch.cuda.device_count())}
    if plan.device.type == "cuda":
        free[plan.device.index] = plan.total
    return {"device_map": "auto", "max_memory": {**{i: size * 3 // 4 for i, size in free.items()}, "cpu": 1 << 60}}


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
