"""The engine, with a memory. A search follows from its seed and these answers, so running it again resumes it."""

import marshal
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import xxhash

from evomerge.checkpoint.tensors import Key
from evomerge.engine.engine import Engine
from evomerge.engine.gradient import Gradient, Objective
from evomerge.engine.requests import Answers, Completion, Generate, Likelihood
from evomerge.memo import Memo
from evomerge.merge.terms import Blended, Model, Scaled, Term


class Journal:
    def __init__(self, engine: Engine, memo: Memo) -> None:
        self.engine, self.memo = engine, memo
        self.seconds = 0.0  # that the work so far took when it was first done; budgets of time count these
        self.is_replaying = False
        self._last_entry = time.monotonic()
        # Stored tensors are known by their place and not by their file, because a cache of hub models may move.
        sources = (engine.library.models[name] for name in engine.library.sources)
        self._places = {
            term: place for place, (_, term) in enumerate(item for model in sources for item in model.items())
        }

    def answer(
        self, models: Sequence[Model], likelihoods: Sequence[Likelihood], generations: Sequence[Generate]
    ) -> Iterator[Answers]:
        asked = _digest([tuple(request) for request in (*likelihoods, *generations)])
        keys = [f"answers {self._name(model)} {asked}" for model in models]
        entries = {key: self.memo.get(key) for key in keys}
        new = {key: model for key, model in zip(keys, models, strict=True) if entries[key] is None}
        fresh = self.engine.answer(list(new.values()), likelihoods, generations)
        for key in keys:
            self.is_replaying = key not in new
            if entries[key] is None:
                sums, greedy, *rest = next(fresh)
                entries[key] = self._keep(key, [sums.tolist(), greedy.tolist(), *rest])
            sums, greedy, completions, *times = self._count(entries[key])
            yield Answers(np.array(sums), np.array(greedy, bool), [c and Completion(*c) for c in completions], *times)

    def differentiator(self, steps: int) -> Callable[[Model, Sequence[Likelihood], Objective], Gradient]:
        differentiate = self.engine.differentiator(steps)

        def gradient(model: Model, requests: Sequence[Likelihood], objective: Objective) -> Gradient:
            # An objective is told from others by its slopes at one point.
            slopes = objective(np.zeros(len(requests)))[1].tolist()
            key = f"gradient {self._name(model)} {_digest([slopes, [tuple(request) for request in requests]])}"
            entry = self.memo.get(key)
            self.is_replaying = entry is not None
            if entry is None:
                value, weights, scales = differentiate(model, requests, objective)
                entry = self._keep(
                    key, [value, [[*at, each.tolist()] for at, each in weights.items()], scales.tolist()]
                )
            total, by_tensor, by_layer = self._count(entry)
            return Gradient(
                total, {Key(layer, role): np.array(each) for layer, role, each in by_tensor}, np.array(by_layer)
            )

        return gradient

    def _keep(self, key: str, content: list[Any]) -> list[Any]:
        entry = [time.monotonic() - self._last_entry, content]
        self.memo.put(key, entry)
        return entry

    def _count(self, entry: list[Any]) -> list[Any]:
        seconds, content = entry
        self.seconds, self._last_entry = self.seconds + seconds, time.monotonic()
        return list(content)

    def _name(self, model: Model) -> str:
        layers = [(layer.origin, layer.scale) for layer in model.layers]
        return _digest([layers, [self._plain(term) for _, term in model.items()]])

    def _plain(self, term: Term) -> Any:
        if isinstance(term, Blended):
            return term.method, term.normalize, [*map(self._plain, (term.base, *term.inputs))], term[4:]
        if isinstance(term, Scaled):
            return self._plain(term.term), term.factor, term.offset
        return self._places[term]


def _digest(value: Any) -> str:
    # Version 2 writes equal values as equal bytes, whichever objects they share.
    return xxhash.xxh3_128_hexdigest(marshal.dumps(value, 2))
