"""Implements the native backend, which merges each candidate, scores prefix trees, generates and takes gradients."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np
import torch

from evomerge.checkpoint.architecture import hf_config, long_rope_threshold
from evomerge.engine.fit.runner import LayerRunner
from evomerge.engine.memory_plan import MemoryPlan
from evomerge.engine.native.cuda_graphs import WITHOUT_GRAPHS
from evomerge.engine.native.generation import TextGenerator
from evomerge.engine.native.gradient import GradientRunner
from evomerge.engine.native.layer_runner import NativeLayerRunner
from evomerge.engine.native.layerwise_model import LayerwiseModel
from evomerge.engine.native.sampler import unsupported_options
from evomerge.engine.native.scoring import Scorer
from evomerge.engine.native.self_check import compare_with_transformers, layers_of_each_kind
from evomerge.engine.native.weights import LiveWeights, OnDemandWeights
from evomerge.engine.prefix_tree import BLOCK
from evomerge.engine.requests import (
    Completion,
    GenerateRequest,
    Gradient,
    GradientRequest,
    LoglikelihoodRequest,
    ModelOutput,
    RequestsByKind,
    Shards,
    as_loglikelihoods,
)
from evomerge.engine.stop_checker import StopChecker
from evomerge.engine.weight_cache import WeightCache
from evomerge.logs import announce_fallback
from evomerge.merge.devices import Timestamp
from evomerge.merge.kernels import WORTH_COMPILING
from evomerge.merge.lazy import LazyModel, numel
from evomerge.merge.sources import Sources

log = logging.getLogger(__name__)

_SCORERS_KEPT = 4
_SMALL_SHARE = 0.25  # of a model's parameters

Prompts = Sequence[Sequence[GenerateRequest]]  # by shard
Completions = list[Completion | None]


@torch.no_grad()
def start_native_backend(
    sources: Sources, tokenizer: Any, weight_cache: WeightCache, compiled: bool
) -> "NativeBackend | None":
    """Returns the native backend, or logs why and returns None if the model is too large or fails the self-check."""
    plan, stop_checker = weight_cache.plan, StopChecker(tokenizer, sources.template.generation_config)
    compare = partial(compare_with_transformers, sources, plan, stop_checker)
    reason = "one candidate does not fit the device" if plan.spread else compare()
    if reason is None:
        return NativeBackend(sources, weight_cache, stop_checker, compiled, use_graphs=True)
    if not plan.spread and plan.kv_cache and plan.device.type == "cuda" and compare(use_graphs=False) is None:
        announce_fallback(WITHOUT_GRAPHS, f"with them, {reason}")
        return NativeBackend(sources, weight_cache, stop_checker, compiled, use_graphs=False)
    log.warning("This model runs on the slower transformers backend: %s.", reason)
    return None


class NativeBackend:
    """Runs transformers' own layers one at a time, with this package's attention, KV cache and scheduler."""

    supports_gradients, holds_the_model = True, False

    def __init__(
        self, sources: Sources, weight_cache: WeightCache, stop_checker: StopChecker, compiled: bool, use_graphs: bool
    ) -> None:
        self._sources, self._weight_cache, self._stop_checker = sources, weight_cache, stop_checker
        device, self._long_rope = self._plan.device, long_rope_threshold(hf_config(sources.config))
        self._layerwise = LayerwiseModel(sources.config, sources.template.naming, device, self._plan.dtype, compiled)
        self._on_demand = OnDemandWeights(self._layerwise, weight_cache)
        self._live = LiveWeights(self._layerwise, weight_cache)
        self._generator = TextGenerator(self._live, stop_checker, use_graphs)
        self._scorer = lru_cache(_SCORERS_KEPT)(lambda shards: Scorer(shards, self._plan))
        self._gradient_runner = cache(partial(GradientRunner, self._on_demand))
        if compiled and device.type == "cuda":
            self._compile_while_loading()

    def supports(self, models: Sequence[LazyModel], shards: Shards) -> bool:
        """Returns False for images, a source that runs with its own config, and options such as beam search."""
        prompts = [request for shard in RequestsByKind(shards).shards_of(GenerateRequest) for request in shard]
        if any(model.owner for model in models) or any(request.multimodal for request in prompts):
            return False
        # LongRoPE chooses its factors by the longest sequence of a pass, so such a sequence must run alone.
        if self._long_rope < math.inf and any(each.length > self._long_rope for shard in shards for each in shard):
            return False
        options = {request.options for request in prompts}
        return not any(unsupported_options(self._stop_checker.generation_config, each) for each in options)

    @torch.no_grad()
    def run(self, models: Sequence[LazyModel], shards: Shards) -> Iterator[ModelOutput]:
        """Yields each model's output in turn."""
        requests = RequestsByKind(shards)
        scorer, prompts = self._scorer(requests.shards_of(LoglikelihoodRequest)), requests.shards_of(GenerateRequest)
        is_one_at_a_time = self._plan.live and self._is_worth_loading(models, generates=any(prompts))
        run = self._model_by_model if is_one_at_a_time else self._layer_by_layer
        for scored, completions, *seconds in run(models, scorer, prompts):
            responses = {LoglikelihoodRequest: as_loglikelihoods(*scored), GenerateRequest: completions}
            yield ModelOutput(requests.in_order(responses), *seconds)

    def gradient(self, model: LazyModel, request: GradientRequest, saves_memory: bool) -> Gradient:
        """Returns the objective's value and gradient. With `saves_memory`, activations are recomputed, not kept."""
        self._release_model()
        plan, sources = self._plan, self._sources
        # Compiled sums round differently, so the choice must not depend on how many steps a resumed run has left.
        entries = request.planned_steps * sources.models[sources.like].size * len(sources.models)
        spare = 0 if saves_memory else plan.live + plan.kv_cache + self._weight_cache.unused_bytes
        runner = self._gradient_runner(entries > WORTH_COMPILING[plan.device.type])
        return runner(model, request.requests, request.objective, spare)

    def layer_runner(self, model: LazyModel, is_reused: bool, saves_memory: bool) -> LayerRunner:
        """Returns a runner of the model, which is merged once and held if it `is_reused` and the plan has room."""
        plan, sources = self._plan, self._sources
        layerwise = LayerwiseModel(
            sources.config, sources.template.naming, plan.device, plan.dtype
        )  # hooks need it uncompiled
        if not is_reused or not plan.live:
            return NativeLayerRunner(OnDemandWeights(layerwise, self._weight_cache), model, 0)
        (weights := LiveWeights(layerwise, self._weight_cache)).load(model)
        return NativeLayerRunner(weights, model, 0 if saves_memory else plan.kv_cache + self._weight_cache.unused_bytes)

    def second_runner(self, model: LazyModel) -> LayerRunner:
        """Returns a runner that fetches the model a layer at a time."""
        return self.layer_runner(model, is_reused=False, saves_memory=True)

    def release(self) -> None:
        """Frees the loaded model, the KV cache, the CUDA graphs and the packed requests."""
        self._release_model()
        self._scorer.cache_clear()

    @property
    def _plan(self) -> MemoryPlan:
        return self._weight_cache.plan

    def _is_worth_loading(self, models: Sequence[LazyModel], generates: bool) -> bool:
        """Returns whether to merge each model whole. Repaired paths merge little, and gain more by sharing layers."""
        first = models[0]
        merged = sum(numel(lazy) for _, lazy in first.items() if self._weight_cache.is_computed(lazy))
        are_paths = any(model.origins != first.origins for model in models)
        return merged > (first.size * _SMALL_SHARE if are_paths and not generates else 0)

    def _model_by_model(self, models: Sequence[LazyModel], scorer: Scorer, prompts: Prompts) -> Iterator[Any]:
        """Queues each model's work before it waits for the scores of the one before, so that a GPU never idles."""

        def collect(launched: Any, completions: Completions, *times: Timestamp) -> Any:
            began, merging, merged, ended = times
            return scorer.collect(launched, 0), completions, ended.seconds_since(began), merged.seconds_since(merging)

        device = self._plan.device
        previous, began = None, Timestamp(device)
        for model in models:
            merging = Timestamp(device)
            self._load(model)
            merged = Timestamp(device)
            launched, finish_generating = scorer.launch(self._live, [model]), self._begin_generating(model, prompts)
            if previous:
                yield previous()
            completions, ended = finish_generating(), Timestamp(device)
            previous, began = partial(collect, launched, completions, began, merging, merged, ended), ended
        if previous:
            yield previous()

    def _layer_by_layer(self, models: Sequence[LazyModel], scorer: Scorer, prompts: Prompts) -> Iterator[Any]:
        """Scores several models at once: each layer is fetched once, and common leading layers are run once."""
        state_bytes = scorer.largest_pass * self._layerwise.width * self._plan.dtype.itemsize
        size = max(1, self._plan.states // state_bytes - 1) if state_bytes else 1
        for start in range(0, len(models), size):
            self._live.release()
            group, began = models[start : start + size], time.perf_counter()
            launched = scorer.launch(self._on_demand, group)
            scores = [scorer.collect(launched, index) for index in range(len(group))]
            share = (time.perf_counter() - began) / len(group)
            for model, scored in zip(group, scores, strict=True):
                began = time.perf_counter()
                if any(prompts):
                    self._load(model)
                yield scored, self._begin_generating(model, prompts)(), share + time.perf_counter() - began

    def _load(self, model: LazyModel) -> None:
        kv_cache = self._plan.kv_cache_beside(model.distinct_size * self._plan.dtype.itemsize)
        self._generator.resize_cache(kv_cache)
        self._live.load(model, spare_bytes=self._plan.kv_cache - kv_cache)

    def _begin_generating(self, model: LazyModel, prompts: Prompts) -> Callable[[], Completions]:
        first, *later = prompts
        finish = self._generator.begin(model, first)
        return lambda: finish() + [text for shard in later for text in self._generator.begin(model, shard)()]

    def _release_model(self) -> None:
        self._generator.release()
        self._live.release()

    def _compile_while_loading(self) -> None:
        """Compiles each kind of layer while another thread uploads the sources, as each takes many seconds."""
        plan, sources = self._plan, self._sources
        weights = OnDemandWeights(self._layerwise, WeightCache(replace(plan, resident=0, host=0), sources.dtype))
        # A whole chunk, because kernels are tuned for the first size that they see.
        tokens = np.arange(plan.chunk_tokens // BLOCK) % hf_config(sources.config).vocab_size
        requests = [LoglikelihoodRequest((token,) * (BLOCK + 1), 1) for token in tokens.tolist()]
        with (
            suppress(torch.OutOfMemoryError),  # the first candidate will hit it again, and the engine recovers
            ThreadPoolExecutor(1, initializer=torch.cuda.set_device, initargs=(plan.device,)) as thread,
        ):
            loading = thread.submit(self._weight_cache.preload)
            Scorer([requests], plan).launch(weights, [layers_of_each_kind(sources)])
            loading.result()
