"""What generation keeps from one candidate to the next: the cache's memory, and the decoding step with its graphs."""

import math
from collections.abc import Callable, Sequence
from itertools import chain, islice

import torch

from evomerge.engine.cache import Cache
from evomerge.engine.choosing import Chooser
from evomerge.engine.generation import Generation
from evomerge.engine.live import LiveWeights
from evomerge.engine.requests import Completion, Generate
from evomerge.engine.stepping import Stepper
from evomerge.engine.stopping import Stopper
from evomerge.merge.terms import Model


class Generator:
    def __init__(self, weights: LiveWeights, stopper: Stopper) -> None:
        self._weights, self._stopper = weights, stopper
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

    def release(self) -> None:
        self._pool = self._stepper = None

    def _job(self, model: Model, requests: list[Generate], chooser: Chooser) -> Generation:
        plan, decoder = self._weights.store.plan, self._weights.decoder
        length = max(len(request.prompt) + request.max_tokens for request in requests)
        # Whatever the plan says, the longest answer must fit, on however long a path.
        least = (length + 1) * len(model.layers) * 2 * math.prod(decoder.key_shape)
        if self._pool is None or len(self._pool) < least:
            self.release()
            self._pool = torch.empty(
                max(least, plan.cache // plan.dtype.itemsize), dtype=plan.dtype, device=plan.device
            )
        if self._stepper is None or self._stepper.length <= length:
            self._stepper = Stepper(decoder, plan.sequences, 1 << length.bit_length())
        cache = Cache(self._pool, len(model.layers), decoder.key_shape)
        return Generation(self._weights, model, requests, chooser, cache, self._stepper, self._stopper)
