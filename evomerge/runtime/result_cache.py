"""The result cache. A search follows from its seed and these results, so running it again resumes it."""

import marshal
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby, islice
from typing import Any

import numpy as np
import xxhash
from safetensors import SafetensorError

from evomerge.checkpoint.tensors import TensorKey
from evomerge.engine.requests import (
    RESPONSE_TYPES,
    Completion,
    FitRequest,
    FitResult,
    GenerateRequest,
    Gradient,
    GradientRequest,
    ModelOutput,
    Request,
    Tokens,
)
from evomerge.merge.factors import Factors
from evomerge.merge.lazy import LazyModel
from evomerge.runtime.clock import WorkClock
from evomerge.runtime.codec import ModelCodec
from evomerge.runtime.executor import Executor
from evomerge.runtime.sharding import execute_in_shards
from evomerge.runtime.sqlite_cache import SqliteCache

_PIECE_BYTES = 64 << 20
_FIELDS_IN_A_KEY = GenerateRequest._fields.index("draft")


class ResultCache:
    """Returns outputs and gradients from its store, and has the executor compute only those that it lacks.

    A result is keyed by the model's description and the requests' tokens, and is stored with the time that it took.
    """

    def __init__(
        self, executor: Executor, codec: ModelCodec, store: SqliteCache, clock: WorkClock, may_shard: bool = True
    ) -> None:
        """Without `may_shard`, no model's requests are cut, which suits a single model on one device."""
        self._may_shard, self._drafts = may_shard, dict[Request, Tokens]()
        self._anticipated: Iterator[tuple[Sequence[LazyModel], Sequence[Request], int]] = iter(())
        self._executor, self._codec, self._store, self._clock = executor, codec, store, clock

    def outputs(
        self, models: Sequence[LazyModel], requests: Sequence[Request], are_candidates: bool = False
    ) -> Iterator[ModelOutput]:
        """Yields each model's output in turn. One that arrives out of turn is stored at once.

        Candidates are near copies, so they get the answers of earlier calls' candidates as drafts.
        """
        drafts = self._drafts if are_candidates else {}
        sent = [
            each._replace(draft=drafts.get(each, ())) if isinstance(each, GenerateRequest) and drafts else each
            for each in requests
        ]
        keys = self._keys(models, requests)
        distinct = dict(zip(keys, models, strict=True))
        entries = {key: self._load(key) for key in distinct}
        missing = [place for place, entry in enumerate(entries.values()) if entry is None]
        computed = execute_in_shards(self._executor, list(distinct.values()), missing, sent, self._may_shard)
        names = list(distinct)
        types = [RESPONSE_TYPES[type(request)] for request in requests]
        for key in keys:
            while entries[key] is None:
                place, output = next(computed)
                entries[names[place]] = self._save(names[place], output)
            responses, *times = _from_format_1(self._use(key, entries[key]))
            responses = [each and kind(*each) for kind, each in zip(types, responses, strict=True)]
            answers = zip(requests, responses, strict=True)
            drafts |= {asked: tuple(each.tokens) for asked, each in answers if isinstance(each, Completion)}
            yield ModelOutput(responses, *times)

    def anticipate(self, calls: Iterable[tuple[Sequence[LazyModel], Sequence[Request]]]) -> None:
        """Takes later calls of `outputs`, which workers that are idle during a fit then compute ahead of time."""
        self._anticipated = (
            (list(distinct.values()), requests, place)
            for models, requests in calls
            for distinct in [dict(zip(self._keys(models, requests), models, strict=True))]
            for place, key in enumerate(distinct)
            if self._store.get(key) is None
        )

    def _compute_ahead(self, count: int) -> bool:
        """Stores up to so many anticipated outputs, and returns whether there were any. They cost no time of work."""
        taken = list(islice(self._anticipated, count))
        for (models, requests), own in groupby(taken, lambda each: each[:2]):
            keys, places = self._keys(models, requests), [place for _, _, place in own]
            for place, output in execute_in_shards(self._executor, models, places, requests, self._may_shard):
                self._store.put(keys[place], [0.0, output])
        return bool(taken)

    def gradient(self, model: LazyModel, request: GradientRequest) -> Gradient:
        """Returns a gradient."""
        # An objective is told from others by its gradient at one point.
        signature = request.objective(np.zeros(len(request.requests)))[1].tolist()
        key = f"gradient {self._name(model)} {_digest([signature, [tuple(each) for each in request.requests]])}"
        if (entry := self._load(key)) is None:
            value, weights, scales = self._executor.gradient(model, request)
            entry = self._save(key, [value, [[*at, each.tolist()] for at, each in weights.items()], scales.tolist()])
        total, by_tensor, by_layer = self._use(key, entry)
        return Gradient(total, {TensorKey(*at): np.array(each) for *at, each in by_tensor}, np.array(by_layer))

    def fit(self, model: LazyModel, teachers: Sequence[LazyModel], request: FitRequest) -> FitResult:
        """Returns fitted factors."""
        tasks = [([*map(tuple, task.requests)], task.weight) for task in request.tasks]
        key = f"fit {_digest([[*map(self._name, [model, *teachers])], type(request).__name__, tasks, request[1:]])}"
        if (entry := self._load(key)) is None or (factors := self._stored_factors(*entry[1][:2])) is None:
            factors, divergences = self._executor.fit(model, teachers, request, self._compute_ahead)
            starts = range(0, len(content := factors.to_bytes()), _PIECE_BYTES)
            for piece, start in enumerate(starts):
                self._store.put_bytes(f"factors {factors.fingerprint} {piece}", content[start : start + _PIECE_BYTES])
            entry = self._save(key, [factors.fingerprint, len(starts), divergences])
        return FitResult(factors, self._use(key, entry)[2])

    def _stored_factors(self, fingerprint: str, pieces: int) -> Factors | None:
        content = b"".join(self._store.get_bytes(f"factors {fingerprint} {piece}") for piece in range(pieces))
        with suppress(SafetensorError):
            if (factors := Factors.from_bytes(content)).fingerprint == fingerprint:
                return factors
        return None

    def _load(self, key: str) -> Any:
        if (entry := self._store.get(key)) is not None:
            self._clock.lap()  # replaying is no part of the next result's cost
        return entry

    def _save(self, key: str, content: Sequence[Any]) -> Any:
        self._store.put(key, entry := [self._clock.lap(), content])
        return entry

    def _use(self, key: str, entry: Any) -> Any:
        seconds, content = entry
        self._clock.count(key, seconds)
        return content

    def _keys(self, models: Sequence[LazyModel], requests: Sequence[Request]) -> list[str]:
        asked = _digest([request[:_FIELDS_IN_A_KEY] for request in requests])
        return [f"answers {self._name(model)} {asked}" for model in models]

    def _name(self, model: LazyModel) -> str:
        return _digest(self._codec.encode(model))


def _from_format_1(content: Sequence[Any]) -> Sequence[Any]:
    """Run folders of format 1 hold an output's sums, greedy flags and completions as three lists."""
    if len(content) == len(ModelOutput._fields):
        return content
    sums, greedy, completions, *times = content
    return [[*(None if np.isnan(pair[0]) else pair for pair in zip(sums, greedy, strict=True)), *completions], *times]


def _digest(value: Any) -> str:
    # Version 2 writes equal values as equal bytes, whichever objects they share.
    return xxhash.xxh3_128_hexdigest(marshal.dumps(value, 2))
