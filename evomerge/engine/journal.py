"""The engine, with a memory. A search follows from its seed and these answers, so running it again resumes it."""

import marshal
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import xxhash

from evomerge.checkpoint.tensors import Key
from evomerge.engine.crew import Crew, Differentiate
from evomerge.engine.gradient import Gradient, Objective
from evomerge.engine.requests import Answers, Completion, Generate, Likelihood
from evomerge.engine.sharing import Shares
from evomerge.memo import Memo
from evomerge.merge.codec import Codec
from evomerge.merge.terms import Model


class Journal:
    def __init__(self, crew: Crew, memo: Memo, shares_work: bool = True) -> None:
        """Without `shares_work`, no model's requests are cut into pieces."""
        self.crew, self.memo, self._shares_work = crew, memo, shares_work
        self.seconds = 0.0  # that the work so far took when it was first done; budgets of time count these
        self.is_replaying = False
        self._last_entry, self._codec = time.monotonic(), Codec(crew.library)

    def answer(
        self, models: Sequence[Model], likelihoods: Sequence[Likelihood], generations: Sequence[Generate]
    ) -> Iterator[Answers]:
        """In the order of the models. Answers that arrive out of turn are put on record at once."""
        asked = _digest([tuple(request) for request in (*likelihoods, *generations)])
        keys = [f"answers {self._name(model)} {asked}" for model in models]
        entries = {key: self.memo.get(key) for key in keys}
        new = {key for key, entry in entries.items() if entry is None}
        distinct = dict(zip(keys, models, strict=True))
        fresh = self._fresh(distinct, new, likelihoods, generations)
        for key in keys:
            self.is_replaying = key not in new
            while entries[key] is None:
                arrived, (sums, greedy, *rest) = next(fresh)
                entries[arrived] = self._keep(arrived, [sums.tolist(), greedy.tolist(), *rest])
            sums, greedy, completions, *times = self._count(entries[key])
            yield Answers(np.array(sums), np.array(greedy, bool), [c and Completion(*c) for c in completions], *times)

    def _fresh(
        self,
        models: dict[str, Model],
        new: set[str],
        likelihoods: Sequence[Likelihood],
        generations: Sequence[Generate],
    ) -> Iterator[tuple[str, Answers]]:
        # Shared out over all the models, so that a resumed search cuts the work as an undisturbed one does.
        shares = Shares(len(models), likelihoods, generations, self.crew.plan if self._shares_work else None)
        whole, cut = ([models[key] for key in part if key in new] for part in shares.split(list(models)))
        keys = [key for key in models if key in new]
        for place, answers in self.crew.fulfil([(whole, shares.batch._replace(cuts=())), (cut, shares.batch)]):
            yield keys[place], shares.as_asked(answers)

    def differentiator(self, steps: int) -> Differentiate:
        differentiate = self.crew.differentiator(steps)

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
        self._last_entry = time.monotonic()
        self.memo.put(key, entry)
        return entry

    def _count(self, entry: list[Any]) -> list[Any]:
        seconds, content = entry
        self.seconds += seconds
        if self.is_replaying:
            self._last_entry = time.monotonic()
        return list(content)

    def _name(self, model: Model) -> str:
        return _digest(self._codec.encode(model))


def _digest(value: Any) -> str:
    # Version 2 writes equal values as equal bytes, whichever objects they share.
    return xxhash.xxh3_128_hexdigest(marshal.dumps(value, 2))
