"""Generates text on the native backend."""

import math
from collections.abc import Callable, Sequence
from itertools import chain, islice

import torch

from evomerge.engine.native.cuda_graphs import CudaGraphs
from evomerge.engine.native.decode_runner import DecodeRunner
from evomerge.engine.native.kv_cache import KVCache
from evomerge.engine.native.sampler import Sampler
from evomerge.engine.native.scheduler import Scheduler
from evomerge.engine.native.weights import LiveWeights
from evomerge.engine.requests import Completion, GenerateRequest
from evomerge.engine.stop_checker import StopChecker
from evomerge.merge.lazy import LazyModel


class TextGenerator:
    """Generates completions, and keeps the KV cache's memory, decode runner and CUDA graphs between candidates."""

    def __init__(self, weights: LiveWeights, stop_checker: StopChecker, use_graphs: bool = True) -> None:
        self._weights, self._stop_checker, plan = weights, stop_checker, weights.weight_cache.plan
        self._graphs = CudaGraphs(plan.device) if use_graphs and plan.device.type == "cuda" else None
        self._cache_bytes = plan.kv_cache
        self._pool: torch.Tensor | None = None
        self._decode_runner: DecodeRunner | None = None

    def begin(self, model: LazyModel, requests: Sequence[GenerateRequest]) -> Callable[[], list[Completion | None]]:
        """Queues the first prefill for the loaded model, and returns a function that finishes the completions."""
        groups: dict[Sampler, list[int]] = {}
        for index, request in enumerate(requests):
            groups.setdefault(Sampler.of(self._stop_checker.generation_config, request.options), []).append(index)
        schedulers = (
            self._scheduler(model, [requests[index] for index in group], sampler) for sampler, group in groups.items()
        )
        first = list(islice(schedulers, 1))

        def finish() -> list[Completion | None]:
            completions: dict[int, Completion | None] = {}
            for group, scheduler in zip(groups.values(), chain(first, schedulers), strict=True):
                completions |= zip(group, scheduler.finish(), strict=True)
            first.clear()  # or it would keep this candidate's weights in memory beside the next one's
            return [completions[index] for index in range(len(requests))]

        return finish

    def resize_cache(self, size: int) -> None:
        """Sets the KV cache's size in bytes. A cache of another size is freed at once."""
        if size != self._cache_bytes:
            self._cache_bytes, self._pool = size, None

    def release(self) -> None:
        """Frees the KV cache, the decode runner's buffers and the CUDA graphs."""
        self._pool = None
        self._drop_decode_runner()

    def _drop_decode_runner(self) -> None:
        self._decode_runner = None
        if self._graphs:
            self._graphs.clear()

    def _scheduler(self, model: LazyModel, requests: list[GenerateRequest], sampler: Sampler) -> Scheduler:
        plan, layerwise = self._weights.weight_cache.plan, self._weights.layerwise
        length = max(request.length for request in requests)
        # Whatever the plan says, the KV cache must hold the longest sequence, however many layers the model has.
        least = (length + 1) * len(model.layers) * 2 * math.prod(layerwise.key_shape)
        if self._pool is None or len(self._pool) < least:
            self._pool = None  # freed first, so that the old and the new pool need not fit together
            size = max(least, self._cache_bytes // plan.dtype.itemsize)
            self._pool = torch.empty(size, dtype=plan.dtype, device=plan.device)
        if self._decode_runner is None or self._decode_runner.length <= length:
            self._drop_decode_runner()
            self._decode_runner = DecodeRunner(layerwise, plan.sequences, 1 << length.bit_length(), self._graphs)
        cache = KVCache(self._pool, len(model.layers), layerwise.key_shape)
        return Scheduler(self._weights, model, requests, sampler, cache, self._decode_runner, self._stop_checker)
