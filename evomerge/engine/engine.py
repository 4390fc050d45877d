"""The engine: models and requests in, answers out, within the memory plan."""

import gc
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial, reduce
from itertools import chain
from typing import Any

import torch

from evomerge.checkpoint.layer_config import stock_config
from evomerge.engine import stock
from evomerge.engine.choosing import unsupported_options
from evomerge.engine.crew import Differentiate, Order
from evomerge.engine.cuda_graphs import WITHOUT_GRAPHS
from evomerge.engine.decoder import Decoder
from evomerge.engine.generator import Generator
from evomerge.engine.gradient import Differentiator, Gradient, Objective
from evomerge.engine.live import LiveWeights, Weights
from evomerge.engine.memory import MemoryPlan
from evomerge.engine.packing import BLOCK
from evomerge.engine.requests import Answers, Batch, Completion, Likelihood
from evomerge.engine.scoring import Scorer
from evomerge.engine.selfcheck import find_fault, layers_of_each_kind
from evomerge.engine.stopping import Stopper
from evomerge.engine.store import Store
from evomerge.engine.vision import Looking
from evomerge.errors import InputError
from evomerge.fallback import announce_fallback
from evomerge.merge.devices import Timestamp, enforce_limit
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
        self._retries, self._has_run_out = 0, False
        fault, use_graphs = _check_model(library, plan, self._stopper)
        self.is_fast = fault is None
        if fault:
            log.warning("This model runs on the slower stock path, with no warm start: %s.", fault)
            return
        decoder = Decoder(library.config, library.template.naming, plan.device, plan.dtype, compiled)
        self._piecemeal, self._live = Weights(decoder, self.store), LiveWeights(decoder, self.store)
        self._generator = Generator(self._live, self._stopper, use_graphs)
        if compiled and plan.device.type == "cuda":
            self._compile_while_loading(decoder)

    @property
    def plan(self) -> MemoryPlan:
        return self.store.plan

    def prefer(self, inputs: Iterable[Model]) -> None:
        self.store.prefer(inputs)

    def fulfil(self, orders: Sequence[Order]) -> Iterator[tuple[int, Answers]]:
        return enumerate(chain.from_iterable(self.answer(models, batch) for models, batch in orders))

    def answer(self, models: Sequence[Model], batch: Batch) -> Iterator[Answers]:
        """Each model's answers in turn. While the caller works on one, the device is busy with the next."""
        done, failed_at = 0, None
        while done < len(models):
            try:
                for answers in self._answer(models[done:], batch):
                    done += 1
                    self.library.check_unchanged()
                    yield answers
            except torch.OutOfMemoryError:
                if failed_at == done:  # freeing what was cached has not helped
                    self._tighten()
                failed_at = done
            if done < len(models):
                self._free_memory()

    def differentiator(self, steps: int = 1) -> Differentiate:
        # Compiled sums round differently, so the choice must not depend on how many steps a resumed run has left.
        entries = steps * self.library.models[self.library.like].size * len(self.library.sources)
        differentiate = Differentiator(self._piecemeal, compiled=entries > WORTH_COMPILING[self.plan.device.type])

        def gradient(model: Model, requests: Sequence[Likelihood], objective: Objective) -> Gradient:
            self._release()
            while True:
                spare = 0 if self._has_run_out else self.plan.live + self.plan.cache + self.store.unused_bytes
                try:
                    found = differentiate(model, requests, objective, spare)
                    self.library.check_unchanged()
                    return found
                except torch.OutOfMemoryError:
                    if self._has_run_out:
                        self._tighten()
                    self._has_run_out = True
                self._free_memory()

        return gradient

    @torch.no_grad()
    def _compile_while_loading(self, decoder: Decoder) -> None:
        """Compiles each kind of layer while another thread uploads the sources, as each takes many seconds."""
        plan, vocabulary = self.plan, stock_config(self.library.config).vocab_size
        weights = Weights(decoder, Store(replace(plan, resident=0, host=0), self.library.dtype))
        # A whole chunk, because kernels are tuned for the first size that they see.
        requests = [Likelihood((n % vocabulary,) * (BLOCK + 1), 1) for n in range(plan.chunk_tokens // BLOCK)]
        with (
            suppress(torch.OutOfMemoryError),  # the first candidate will meet it again, and recover
            ThreadPoolExecutor(1, initializer=torch.cuda.set_device, initargs=(plan.device,)) as thread,
        ):
            loading = thread.submit(self.store.preload)
            Scorer([requests], plan).launch(weights, [layers_of_each_kind(self.library)])
            loading.result()

    def _load(self, model: Model) -> None:
        cache = self.plan.cache_beside(model.distinct_size * self.plan.dtype.itemsize)
        self._generator.resize_cache(cache)
        self._live.load(model, spare_bytes=self.plan.cache - cache)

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
        """Queues each model's work before it waits for the answers of the one before, so that a GPU never idles."""

        def collect(launched: Any, texts: list[Completion | None], *times: Timestamp) -> Answers:
            began, merging, merged, ended = times
            seconds = ended.seconds_since(began), merged.seconds_since(merging)
            return Answers(*scorer.collect(launched, 0), texts, *seconds)

        previous, began = None, Timestamp(self.plan.device)
        for model in models:
            merging = Timestamp(self.plan.device)
            self._load(model)
            merged = Timestamp(self.plan.device)
            launched, finish_writing = scorer.launch(self._live, [model]), self._begin_writing(model, batch)
            if previous:
                yield previous()
            texts, ended = finish_writing(), Timestamp(self.plan.device)
            previous, began = partial(collect, launched, texts, began, merging, merged, ended), ended
        if previous:
            yield previous()

    @torch.no_grad()
    def _together(self, models: Sequence[Model], scorer: Scorer, batch: Batch) -> Iterator[Answers]:
        """Layer by layer across the models: each layer is fetched once, and paths that begin alike share that work."""
        each = scorer.largest_pass * self._live.decoder.width * self.plan.dtype.itemsize
        size = max(1, self.plan.states // each - 1) if each else 1
        for start in range(0, len(models), size):
            self._live.release()
            group, began = models[start : start + size], time.perf_counter()
            launched = scorer.launch(self._piecemeal, group)
            scores = [scorer.collect(launched, index) for index in range(len(group))]
            share = (time.perf_counter() - began) / len(group)
            for model, scored in zip(group, scores, strict=True):
                began = time.perf_counter()
                if batch.generations:
                    self._load(model)
                texts = self._begin_writing(model, batch)()
                yield Answers(*scored, texts, share + time.perf_counter() - began)

    @torch.no_grad()
    def _answer_stock(self, model: Model, batch: Batch) -> Answers:
        began, plan = time.perf_counter(), self.plan
        self._release()
        form = self.library.form_of(model)
        if model.owner not in self._stoppers:
            self._stoppers[model.owner] = Stopper(form.tokenizer(), form.generation_config)
        spread = plan.device.type == "cuda" and (plan.spread or model.size * plan.dtype.itemsize > plan.live)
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
        self._retries, self._has_run_out = self._retries + 1, True
        if self._retries > _MEMORY_RETRIES:
            raise InputError(f"{self.plan.device} ran out of memory even with the smallest batches")
        log.warning("Out of memory; trying again with smaller batches.")
        self.store.replan(self.plan.tightened())

    def _free_memory(self) -> None:
        self._release()
        self._scorer.cache_clear()
        gc.collect()
        torch.cuda.empty_cache()


@torch.no_grad()
def _check_model(library: Library, plan: MemoryPlan, stopper: Stopper) -> tuple[str | None, bool]:
    """Returns why the model cannot run on the fast path, if it cannot, and whether it may use CUDA graphs."""
    if plan.spread:
        return "one candidate does not fit the device", False
    fault = find_fault(library, plan, stopper)
    if fault and plan.cache and plan.device.type == "cuda" and not find_fault(library, plan, stopper, use_graphs=False):
        announce_fallback(WITHOUT_GRAPHS, f"with them, {fault}")
        return None, False
    return fault, True
