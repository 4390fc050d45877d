"""Schedules generation with continuous batching.

Finished sequences make room for waiting ones. When the KV cache is full, the newest sequence is preempted, and is
prefilled again later.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import chain

import numpy as np

from evomerge.engine.memory_plan import WORTH_PACKING
from evomerge.engine.native.decode_runner import BoundModel, DecodeRunner
from evomerge.engine.native.drafting import NgramDrafter
from evomerge.engine.native.kv_cache import KVCache
from evomerge.engine.native.packed_linear import packing
from evomerge.engine.native.prefill import prefill
from evomerge.engine.native.sampler import Sampler
from evomerge.engine.native.weights import LiveWeights
from evomerge.engine.prefix_tree import PrefixTree, common_prefix_length
from evomerge.engine.requests import Completion, GenerateRequest, Tokens
from evomerge.engine.stop_checker import StopChecker
from evomerge.merge.lazy import LazyModel

# The most decode steps between stop checks. A check leaves a GPU idle, but steps past a sequence's end are wasted.
_LONGEST_BURST = {"cpu": 1, "cuda": 16}
# The most lines of a step that checks drafts. A GPU has none, because it would have to wait for each step's result.
_LINES_WITH_DRAFTS = {"cpu": 128, "cuda": 0}
_HEADROOM = 64  # KV cache rows that each sequence must be able to grow by before another is admitted


@dataclass(eq=False)
class _Sequence:
    request: GenerateRequest
    drafter: NgramDrafter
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


_Decoded = tuple[_Sequence, np.ndarray, list[int], bool]  # its new rows and tokens, and whether the logits were finite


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
        self._sequences = [_Sequence(request, NgramDrafter(request)) for request in requests]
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
        is_long = max(each.remaining for each in self._sequences) >= WORTH_PACKING
        are_held = all(map(self._weights.holds, self._model.layers))
        return packing() if self._plan.packed and is_long and are_held else nullcontext()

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
        batch, drafts = list(self._running), self._drafts() if steps == 1 else []
        results = self._verify(batch, drafts) if any(drafts) else self._advance(batch, steps)
        for sequence, new_rows, new_tokens, is_finite in results:
            sequence.rows, checked = np.concatenate([sequence.rows, new_rows]), len(sequence.output)
            self._cache.hold(new_rows)
            sequence.output += new_tokens
            length = self._stop_checker.finished_length(sequence.request, sequence.output, checked)
            sequence.is_finite = is_finite
            if length is not None or not is_finite:
                sequence.output = sequence.output[:length]
                self._free(sequence)

    def _advance(self, batch: list[_Sequence], steps: int) -> Iterator[_Decoded]:
        rows = self._cache.free_rows(steps * len(batch)).reshape(len(batch), steps)
        slots, positions = np.array([(sequence.slot, len(sequence.rows)) for sequence in batch]).T.copy()
        tokens, finite = self._decode_runner.decode(slots, positions, rows)
        return zip(batch, rows, tokens.tolist(), finite, strict=True)

    def _drafts(self) -> list[list[int]]:
        """Returns the tokens to check for each running sequence, as many as a step has room for."""
        lines = min(_LINES_WITH_DRAFTS[self._plan.device.type], self._decode_runner.slots, self._cache.num_free_rows)
        if (most := lines // len(self._running) - 1) < 1:
            return []
        return [each.drafter.propose(each.output, min(most, each.remaining - 1)) for each in self._running]

    def _verify(self, batch: list[_Sequence], drafts: list[list[int]]) -> Iterator[_Decoded]:
        """Takes one step with a line for each draft token, and keeps tokens up to the first that was not proposed."""
        counts = np.array([1 + len(draft) for draft in drafts])
        slots = np.repeat([sequence.slot for sequence in batch], counts)
        positions = np.concatenate([len(each.rows) + np.arange(n) for each, n in zip(batch, counts, strict=True)])
        starts, rows = counts.cumsum() - counts, self._cache.free_rows(len(slots))
        self._decode_runner.propose(np.delete(slots, starts), np.delete(positions, starts), np.array([*chain(*drafts)]))
        tokens, finite = self._decode_runner.decode(slots, positions, rows[:, None])
        for sequence, draft, start in zip(batch, drafts, starts, strict=True):
            chosen = tokens[start : start + 1 + len(draft), 0].tolist()
            kept = slice(start, start + 1 + common_prefix_length(draft, chosen))
            yield sequence, rows[kept], tokens[kept, 0].tolist(), all(finite[kept])

    def _preempt(self, sequence: _Sequence) -> None:
        """Frees a sequence's rows, and queues it to be prefilled again."""
        self._free(sequence)
        self._waiting.appendleft(sequence)

    def _free(self, sequence: _Sequence) -> None:
        self._running.remove(sequence)
        self._cache.release(sequence.rows)
