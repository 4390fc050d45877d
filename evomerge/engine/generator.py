"""What generation keeps from one candidate to the next: the cache's memory, and the decoding step with its graphs."""

import math
from collections.abc import Callable, Sequence
from itertools import chain, islice

import torch

from evomerge.engine.cache import Cache
from evomerge.engine.choosing import Chooser
from evomerge.engine.cuda_graphs import CudaGraphs
from evomerge.engine.generation import Generation
from evomerge.engine.live import LiveWeights
from evomerge.engine.requests import Completion, Generate
from evomerge.engine.stepping import Stepper
from evomerge.engine.stopping import Stopper
from evomerge.merge.terms import Model


class Generator:
    def __init__(self, weights: LiveWeights, stopper: Stopper, use_graphs: bool = True) -> None:
        self._weights, self._stopper, plan = weights, stopper, weights.store.plan
        self._graphs = CudaGraphs(plan.device) if use_graphs and plan.device.type == "cuda" else None
        self._cache_bytes = plan.cache
        self._pool: torch.Tensor | None = None
        self._stepper: Stepper | None = None

    def begin(self, model: Model, requests: Sequence[Generate]) -> Callable[[], list[Completion | None]]:
        """Queues the first prompts for the model that is loaded, and returns the function that does the rest."""
        groups: dict[Chooser, list[int]] = {}
        for index, request in enumerate(requests):
            groups.setdefault(Chooser.of(self._stopper.generation_config, request.options), []).append(index)
        jobs = (self._job(model, [requests[index] for index in group], chooser) for chooser, group in groups.items())
        first = list(islice(jobs, 1))

        def finish() -> list[Completion | None]:
            completions: dict[int, Completion | None] = {}
            for group, job in zip(groups.values(), chain(first, jobs), strict=True):
                completions |= zip(group, job.finish(), strict=True)
            first.clear()  # or it would keep this candidate's weights in memory beside the next one's
            return [completions[index] for index in range(len(requests))]

        return finish

    def resize_cache(self, size: int) -> None:
        """Sets the KV cache's size in bytes. A cache of another size is freed at once."""
        if size != self._cache_bytes:
            self._cache_bytes, self._pool = size, None

    def release(self) -> None:
        """Frees the KV cache, the decoding step's tables and its graphs."""
        self._pool = None
        self._drop_stepper()

    def _drop_stepper(self) -> None:
        self._stepper = None
        if self._graphs:
            self._graphs.clear()

    def _job(self, model: Model, requests: list[Generate], chooser: Chooser) -> Generation:
        plan, decoder = self._weights.store.plan, self._weights.decoder
        length = max(len(request.prompt) + request.max_tokens for request in requests)
        # Whatever the plan says, the longest answer must fit, on however long a path.
        least = (length + 1) * len(model.layers) * 2 * math.prod(decoder.key_shape)
        if self._pool is None or len(self._pool) < least:
            self._pool = None  # first, so that the old and the new one need not fit together
            size = max(least, self._cache_bytes // plan.dtype.itemsize)
            self._pool = torch.empty(size, dtype=plan.dtype, device=plan.device)
        if self._stepper is None or self._stepper.length <= length:
            self._drop_stepper()
            self._stepper = Stepper(decoder, plan.sequences, 1 << length.bit_length(), self._graphs)
        cache = Cache(self._pool, len(model.layers), decoder.key_shape)
        return Generation(self._weights, model, requests, chooser, cache, self._stepper, self._stopper)
