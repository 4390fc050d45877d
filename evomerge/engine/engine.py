"""Dispatches each model to a backend that can run it, and recovers from out-of-memory errors."""

import gc
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, Protocol

import torch

from evomerge.engine.fit.distillation import Distiller, distill
from evomerge.engine.fit.least_squares import fit_least_squares
from evomerge.engine.fit.repair import fit_skips, repair
from evomerge.engine.fit.runner import LayerRunner
from evomerge.engine.hf.backend import TransformersBackend
from evomerge.engine.memory_plan import FitPlan, MemoryPlan, plan_fit
from evomerge.engine.native.backend import start_native_backend
from evomerge.engine.requests import (
    DistillationRequest,
    FitRequest,
    FitResult,
    Gradient,
    GradientRequest,
    LeastSquaresRequest,
    ModelOutput,
    RepairRequest,
    Shards,
    SkipRequest,
)
from evomerge.engine.weight_cache import WeightCache
from evomerge.errors import InputError
from evomerge.merge.devices import keep_freed_memory, limit_gpu_memory
from evomerge.merge.factors import Factors
from evomerge.merge.lazy import LazyModel
from evomerge.merge.sources import Sources

log = logging.getLogger(__name__)

_MEMORY_RETRIES = 8
_PARAMETERS_WORTH_COMPILING = 10**9  # on a GPU
# On a CPU, compiling only saves Python's share of a decode step, which matters for small models and long answers.
_PARAMETERS_ON_A_CPU, _LONG_ANSWER = range(10**8, 10**9), 128


class Backend(Protocol):
    """Runs lazy models on one device."""

    supports_gradients: bool  # and fits
    holds_the_model: bool  # even while it runs one layer

    def supports(self, models: Sequence[LazyModel], shards: Shards) -> bool:
        """Returns whether this backend can run these models on these requests."""

    def run(self, models: Sequence[LazyModel], shards: Shards) -> Iterator[ModelOutput]:
        """Yields each model's output in turn."""

    def gradient(self, model: LazyModel, request: GradientRequest, saves_memory: bool) -> Gradient:
        """Returns the objective's value and gradient. It is called only if `supports_gradients` is true."""

    def layer_runner(self, model: LazyModel, is_reused: bool, saves_memory: bool) -> LayerRunner:
        """Returns a runner of the model, which outdates any earlier one. `is_reused` says that it runs many times."""

    def second_runner(self, model: LazyModel) -> LayerRunner:
        """Returns a runner that works beside the others. It has its own copy of the model if `holds_the_model`."""

    def release(self) -> None:
        """Frees the device memory that the backend keeps between calls."""


def start_engine(
    sources: Sources, tokenizer: Any, plan: MemoryPlan, is_limited: bool, may_compile: bool = True
) -> "Engine":
    """Returns an engine, which uses `torch.compile` where that pays, if `may_compile` is true.

    With `is_limited`, the device's memory is capped at the plan's total.
    """
    if is_limited:
        limit_gpu_memory(plan.device, plan.total)
    size = sources.models[sources.like].size
    if plan.device.type == "cpu":
        keep_freed_memory()
        is_worth_compiling = size in _PARAMETERS_ON_A_CPU and plan.longest_answer >= _LONG_ANSWER
    else:
        is_worth_compiling = size >= _PARAMETERS_WORTH_COMPILING
    return Engine(sources, tokenizer, plan, compiled=may_compile and is_worth_compiling)


class Engine:
    """Runs models on one device, on the native backend where it can, and else on the transformers backend."""

    def __init__(self, sources: Sources, tokenizer: Any, plan: MemoryPlan, compiled: bool = False) -> None:
        self._sources, self._retries, self._has_run_out = sources, 0, False
        self._distiller: Distiller | None = None
        self.weight_cache = WeightCache(plan, sources.dtype)
        self.prefer(sources.models.values())
        native = start_native_backend(sources, tokenizer, self.weight_cache, compiled)
        fallback = TransformersBackend(sources, tokenizer, self.weight_cache)
        self.backends: list[Backend] = [native, fallback] if native else [fallback]  # fastest first
        self.supports_gradients = any(backend.supports_gradients for backend in self.backends)

    @property
    def plan(self) -> MemoryPlan:
        """Returns the current memory plan, which is tightened if memory runs out."""
        return self.weight_cache.plan

    def prefer(self, inputs: Iterable[LazyModel]) -> None:
        """Sets the models that the next candidates are merged from, so that their tensors stay resident."""
        self.weight_cache.prefer(inputs)

    def run(self, models: Sequence[LazyModel], shards: Shards) -> Iterator[ModelOutput]:
        """Yields each model's output in turn. While the caller works on one, the device is busy with the next."""
        done, failed_at, self._distiller = 0, None, None
        while done < len(models):
            backend = next(each for each in self.backends if each.supports(models[done:], shards))
            self._release(but=backend)
            try:
                for output in backend.run(models[done:], shards):
                    done += 1
                    self._sources.check_unchanged()
                    yield output
            except torch.OutOfMemoryError:
                if failed_at == done:  # freeing what was cached has not helped
                    self._tighten()
                failed_at = done
            if done < len(models):
                self._free_memory()

    def gradient(self, model: LazyModel, request: GradientRequest) -> Gradient:
        """Returns the objective's value and gradient, computed by the first backend that supports gradients."""
        self._distiller = None
        return self._with_gradients(lambda backend: backend.gradient(model, request, saves_memory=self._has_run_out))

    @torch.no_grad()
    def fit(self, model: LazyModel, teachers: Sequence[LazyModel], request: FitRequest) -> FitResult:
        """Returns corrections that bring the model closer to the teacher of each of the request's tasks."""
        self._distiller = None
        try:
            if isinstance(request, DistillationRequest):
                return distill(self._call_each, model, teachers, request, self.plan.device.type)
            return self._with_gradients(lambda backend: self._fit(backend, model, teachers, request))
        finally:
            self._distiller = None
            self.weight_cache.lend(0)

    @torch.no_grad()
    def call_distiller(self, method: str, *arguments: Any) -> Any:
        """Calls a method of this engine's `Distiller`, which lasts until the engine does other work."""

        def call(backend: Backend) -> Any:
            self._distiller = self._distiller or Distiller(self._runners(backend, is_reused=True), self.weight_cache)
            return getattr(self._distiller, method)(*arguments)

        return self._with_gradients(call)

    def _call_each(self, method: str, calls: Sequence[tuple[Any, ...]]) -> Iterator[Any]:
        return (self.call_distiller(method, *arguments) for arguments in calls)

    def _runners(self, backend: Backend, is_reused: bool) -> Callable[[LazyModel], LayerRunner]:
        if not backend.holds_the_model:
            backend.release()
        return partial(backend.layer_runner, is_reused=is_reused, saves_memory=self._has_run_out)

    def _fit(
        self, backend: Backend, model: LazyModel, teachers: Sequence[LazyModel],
        request: LeastSquaresRequest | RepairRequest | SkipRequest,
    ) -> FitResult:  # fmt: skip
        cache, runner_of = self.weight_cache, self._runners(backend, is_reused=False)

        def make_room(statistics: int, states: int) -> FitPlan:
            tokens = states * sum(each.length for task in request.tasks for each in task.requests)
            memory = plan_fit(self.plan, model, statistics, tokens, backend.holds_the_model)
            cache.lend(memory.borrowed)
            return memory

        if isinstance(request, LeastSquaresRequest):
            offloads = make_room(statistics=len(teachers), states=1).offloads or self._has_run_out
            return fit_least_squares(runner_of(model), model, teachers, request, cache, offloads)
        if isinstance(request, SkipRequest):
            make_room(statistics=1, states=request.longest + 2)
            return fit_skips(runner_of(model), model, request, self.plan)
        borrowed = make_room(statistics=1, states=4).borrowed  # the path's and the teacher's, around a layer
        if backend.holds_the_model:
            copies = sum(each.size for each in set(teachers)) * self.plan.dtype.itemsize
            if cache.lend(borrowed + copies) < copies:
                log.warning("The teachers do not fit the device beside the path, so it gets only a quick repair.")
                return FitResult(Factors({}))
        return repair(runner_of(model), backend.second_runner, model, teachers, request, self.plan)

    def _with_gradients[T](self, compute: Callable[[Backend], T]) -> T:
        backend = next(each for each in self.backends if each.supports_gradients)
        self._release(but=backend)
        while True:
            try:
                result = compute(backend)
                self._sources.check_unchanged()
                return result
            except torch.OutOfMemoryError:
                if self._has_run_out:
                    self._tighten()
                self._has_run_out = True
            self._free_memory()

    def _release(self, but: Backend | None = None) -> None:
        for backend in self.backends:
            if backend is not but:
                backend.release()

    def _tighten(self) -> None:
        self._retries, self._has_run_out = self._retries + 1, True
        if self._retries > _MEMORY_RETRIES:
            raise InputError(f"{self.plan.device} ran out of memory even with the smallest batches")
        log.warning("Out of memory; trying again with smaller batches.")
        self.weight_cache.replan(self.plan.tightened())

    def _free_memory(self) -> None:
        self._distiller = None
        self._release()
        gc.collect()
        torch.cuda.empty_cache()
