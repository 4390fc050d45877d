"""Continuous batching: finished sequences make room for waiting ones, and a full cache sends the newest back."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from evomerge.engine.native.decode_runner import BoundModel, DecodeRunner
from evomerge.engine.native.kv_cache import KVCache
from evomerge.engine.native.prefill import prefill
from evomerge.engine.native.sampler import Sampler
from evomerge.engine.native.weights import LiveWeights
from evomerge.engine.prefix_tree import PrefixTree, shared_length
from evomerge.engine.requests import Completion, GenerateRequest, Tokens
from evomerge.engine.stop_checker import StopChecker
from evomerge.merge.lazy import LazyModel

# Steps between two looks at the tokens. Each look leaves a GPU idle, and each step after an answer's end is wasted.
_LONGEST_BURST = {"cpu": 1, "cuda": 16}
_HEADROOM = 64  # rows that each sequence must be able to grow by before another is let in


@dataclass(eq=False)
class _Sequence:
    request: GenerateRequest
    answer: list[int] = field(default_factory=list)
    sound: bool = True
    slot: int = 0
    rows: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))  # of all its tokens but the last

    @property
    def cached(self) -> Tokens:
        return (*self.request.prompt, *self.answer)[:-1]

    @property
    def remaining(self) -> int:
        return self.request.max_tokens - len(self.answer)

    @property
    def headroom(self) -> int:
        return min(self.remaining, max(_HEADROOM, len(self.answer) // 4))

    def random_numbers(self, sampler: Sampler) -> np.ndarray:
        """By position, so that they are the same after the sequence has been sent back."""
        count = (len(self.request.prompt) + self.request.max_tokens) * sampler.do_sample
        return np.random.default_rng(self.request.seed).random(count, np.float32)


class Scheduler:
    """Answers requests that share one way of choosing tokens. Creating it queues the first prompts on the device.

    The cache must be able to hold any one request with its longest answer.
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
        while self._running:
            self._decode()
            self._admit()
        self._decode_runner.let_go()
        return [
            self._stop_checker.completion(each.request, each.answer) if each.sound else None for each in self._sequences
        ]

    def _admit(self) -> None:
        # A few at a time would spend a pass over the weights on very few tokens.
        least = min(len(self._waiting), max(1, len(self._running) // 8))
        while self._waiting and len(wave := self._next_wave()) >= min(least, len(self._waiting)):
            self._prefill(wave)
            least = 1

    def _next_wave(self) -> list[_Sequence]:
        room = self._cache.free - sum(sequence.headroom for sequence in self._running)
        wave: list[_Sequence] = []
        before, tokens = None, 0
        for sequence in self._waiting:
            if len(wave) + len(self._running) == self._decode_runner.slots:
                break
            cached = sequence.cached
            new = len(cached) - (len(self._borrowed(cached)) if before is None else shared_length(before, cached))
            before, tokens, room = cached, tokens + new, room - new - sequence.headroom
            if room < 0 or (wave and (tokens > self._plan.pass_tokens or cached < wave[-1].cached)):
                break
            wave.append(sequence)
        return wave

    def _borrowed(self, tokens: Tokens) -> np.ndarray:
        """The rows of the longest prefix that one of the latest prompts has in the cache."""
        shared = (other.rows[: shared_length(tokens, other.request.prompt[:-1])] for other in self._running[-4:])
        return max(shared, key=len, default=np.zeros(0, np.int64))

    def _prefill(self, wave: list[_Sequence]) -> None:
        known = self._borrowed(wave[0].cached)
        tree = PrefixTree([sequence.cached for sequence in wave], known=len(known))
        new = self._cache.unused_rows(tree.size - len(known))
        rows = np.concatenate([known, new])
        slots = sorted(set(range(self._decode_runner.slots)) - {sequence.slot for sequence in self._running})
        for sequence, path, slot in zip(wave, tree.paths, slots, strict=False):
            sequence.rows, sequence.slot = rows[path], slot
            self._cache.hold(sequence.rows)
            self._running.append(self._waiting.popleft())
        self._decode_runner.place(
            slots[: len(wave)],
            [[*sequence.request.prompt, *sequence.answer] for sequence in wave],
            [sequence.rows for sequence in wave],
            [sequence.random_numbers(self._sampler) for sequence in wave],
        )
        if chunks := tree.chunks(self._plan.chunk_tokens, self._plan.device):
            prefill(self._weights, [self._model], chunks, self._cache.filling(known, new))

    def _decode(self) -> None:
        done = max(len(sequence.answer) for sequence in self._running)
        steps = min(_LONGEST_BURST[self._plan.device.type], 2 + done // 4, *(s.remaining for s in self._running))
        while self._cache.free < steps * len(self._running):
            self._waiting.appendleft(self._evict(self._running[-1]))
        batch = list(self._running)
        rows = self._cache.unused_rows(steps * len(batch)).reshape(len(batch), steps)
        self._cache.hold(rows)
        slots, positions = np.array([(sequence.slot, len(sequence.rows)) for sequence in batch]).T.copy()
        tokens, sound = self._decode_runner.advance(slots, positions, rows)
        for sequence, new_rows, new_tokens, is_sound in zip(batch, rows, tokens.tolist(), sound, strict=True):
            sequence.rows, sequence.sound = np.concatenate([sequence.rows, new_rows]), is_sound
            sequence.answer += new_tokens
            length = self._stop_checker.length_if_over(sequence.request, sequence.answer, len(sequence.answer) - steps)
            if length is not None or not is_sound:
                self._evict(sequence).answer = sequence.answer[:length]

    def _evict(self, sequence: _Sequence) -> _Sequence:
        self._running.remove(sequence)
        self._cache.release(sequence.rows)
        return sequence
