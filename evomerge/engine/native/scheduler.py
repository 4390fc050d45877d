"""Schedules generation with continuous batching.

Finished sequences make room for waiting ones. When the KV cache is full, the newest sequence is preempted, and is
prefilled again later.
"""

from collections import deque
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from evomerge.engine.native.decode_runner import BoundModel, DecodeRunner
from evomerge.engine.native.kv_cache import KVCache
from evomerge.engine.native.prefill import prefill
from evomerge.engine.native.sampler import Sampler
from evomerge.engine.native.weights import LiveWeights
from evomerge.engine.prefix_tree import PrefixTree, common_prefix_length
from evomerge.engine.requests import Completion, GenerateRequest, Tokens
from evomerge.engine.stop_checker import StopChecker
from evomerge.merge.lazy import LazyModel

# The most decode steps between stop checks. A check leaves a GPU idle, but steps past a sequence's end are wasted.
_LONGEST_BURST = {"cpu": 1, "cuda": 16}
_WORTH_PACKING = 24  # decode steps
_HEADROOM = 64  # KV cache rows that each sequence must be able to grow by before another is admitted


@dataclass(eq=False)
class _Sequence:
    request: GenerateRequest
    output: list[int] = field(default_factory=list)
    is_finite: bool = True
    slot: int = 0
    rows: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))  # KV cache rows; the last token has none

    @property
    def cached(self) -> Tokens:
        return (*self.request.prompt, *self.output)[:-1]

    @property
    def remaining(self) -> int:
        return self.request.max_tokens - len(self.output)

    @property
    def headroom(self) -> int:
        return min(self.remaining, max(_HEADROOM, len(self.output) // 4))

    def random_numbers(self, sampler: Sampler) -> np.ndarray:
        """Returns a random number for each position, so that sampling is the same after a preemption."""
        count = self.request.length if sampler.do_sample else 0
        return np.random.default_rng(self.request.seed).random(count, np.float32)


class Scheduler:
    """Runs prefill and decode for requests that share one sampler. Creating it queues the first prefill.

    The KV cache must be able to hold any single request at its maximum length.
    """

    def __init__(
        self,
        weights: LiveWeights,
        model: LazyModel,
        requests: Sequence[GenerateRequest],
        sampler: Sampler,
        cache: KVCache,
        decode_runner: DecodeRunner,
        stop_checker: StopChecker,
    ) -> None:
        self._weights, self._model, self._sampler = weights, model, sampler
        self._cache, self._decode_runner, self._stop_checker = cache, decode_runner, stop_checker
        self._plan = weights.weight_cache.plan
        self._sequences = [_Sequence(request) for request in requests]
        self._waiting = deque(sorted(self._sequences, key=lambda sequence: sequence.request.prompt))
        self._running: list[_Sequence] = []
        layers = [weights.layer(each) if weights.holds(each) else partial(weights.layer, each) for each in model.layers]
        decode_runner.use(
            BoundModel(weights.entry(model.ends), layers, weights.exit(model.ends), cache.memory, sampler)
        )
        self._admit()

    def finish(self) -> list[Completion | None]:
        """Runs all requests to their end, and returns their completions, with None where the model gave NaN."""
        with self._packing():
            while self._running:
                self._decode()
                self._admit()
        self._decode_runner.unbind()
        return [
            self._stop_checker.completion(each.request, each.output) if each.is_finite else None
            for each in self._sequences
        ]

    def _packing(self) -> AbstractContextManager[None]:
        """Returns a context in which a CPU packs the weights, if they stay put, fit twice and are used often."""
        linears, steps = self._weights.layerwise.packed_linears, max(each.remaining for each in self._sequences)
        are_held = all(map(self._weights.holds, self._model.layers))
        return (
            linears.in_use()
            if linears and self._plan.packed and are_held and steps >= _WORTH_PACKING
            else nullcontext()
        )

    def _admit(self) -> None:
        # Admitting only a few sequences would spend a whole forward pass on very few tokens.
        least = min(len(self._waiting), max(1, len(self._running) // 8))
        while self._waiting and len(batch := self._next_prefill_batch()) >= min(least, len(self._waiting)):
            self._prefill(batch)
            least = 1

    def _next_prefill_batch(self) -> list[_Sequence]:
        room = self._cache.num_free_rows - sum(sequence.headroom for sequence in self._running)
        batch: list[_Sequence] = []
        before, tokens = None, 0
        for sequence in self._waiting:
            if len(batch) + len(self._running) == self._decode_runner.slots:
                break
            cached = sequence.cached
            new = len(cached) - (
                len(self._cached_prefix_rows(cached)) if before is None else common_prefix_length(before, cached)
            )
            before, tokens, room = cached, tokens + new, room - new - sequence.headroom
            if room < 0 or (batch and (tokens > self._plan.pass_tokens or cached < batch[-1].cached)):
                break
            batch.append(sequence)
        return batch

    def _cached_prefix_rows(self, tokens: Tokens) -> np.ndarray:
        """Returns the KV cache rows of the longest prefix that `tokens` shares with a recently admitted prompt."""
        shared = (other.rows[: common_prefix_length(tokens, other.request.prompt[:-1])] for other in self._running[-4:])
        return max(shared, key=len, default=np.zeros(0, np.int64))

    def _prefill(self, batch: list[_Sequence]) -> None:
        known = self._cached_prefix_rows(batch[0].cached)
        tree = PrefixTree([sequence.cached for sequence in batch], known=len(known))
        new = self._cache.free_rows(tree.size - len(known))
        rows = np.concatenate([known, new])
        slots = sorted(set(range(self._decode_runner.slots)) - {sequence.slot for sequence in self._running})
        for sequence, path, slot in zip(batch, tree.paths, slots, strict=False):
            sequence.rows, sequence.slot = rows[path], slot
            self._cache.hold(sequence.rows)
            self._running.append(self._waiting.popleft())
        self._decode_runner.place(
            slots[: len(batch)],
            [[*sequence.request.prompt, *sequence.output] for sequence in batch],
            [sequence.rows for sequence in batch],
            [sequence.random_numbers(self._sampler) for sequence in batch],
        )
        if chunks := tree.chunks(self._plan.chunk_tokens, self._plan.device):
            prefill(self._weights, [self._model], chunks, self._cache.prefill_hook(known, new))

    def _decode(self) -> None:
        done = max(len(sequence.output) for sequence in self._running)
        steps = min(_LONGEST_BURST[self._plan.device.type], 2 + done // 4, *(s.remaining for s in self._running))
        while self._cache.num_free_rows < steps * len(self._running):
            self._preempt(self._running[-1])
        batch = list(self._running)
        rows = self._cache.free_rows(steps * len(batch)).reshape(len(batch), steps)
        self._cache.hold(rows)
        slots, positions = np.array([(sequence.slot, len(sequence.rows)) for sequence in batch]).T.copy()
        tokens, finite = self._decode_runner.decode(slots, positions, rows)
        for sequence, new_rows, new_tokens, is_finite in zip(batch, rows, tokens.tolist(), finite, strict=True):
            sequence.rows, sequence.is_finite = np.concatenate([sequence.rows, new_rows]), is_finite
            sequence.output += new_tokens
            length = self._stop_checker.finished_length(sequence.request, sequence.output, len(sequence.output) - steps)
            if length is not None or not is_finite:
                sequence.output = sequence.output[:length]
                self._free(sequence)

    def _preempt(self, sequence: _Sequence) -> None:
        """Frees a sequence's rows, and queues it to be prefilled again."""
        self._free(sequence)
        self._waiting.appendleft(sequence)

    def _free(self, sequence: _Sequence) -> None:
        self._running.remove(sequence)
        self._cache.release(sequence.rows)
