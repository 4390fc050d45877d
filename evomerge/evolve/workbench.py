"""What every part of a search works with."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from evomerge.engine.crew import Crew
from evomerge.engine.journal import Journal
from evomerge.evolve.forecast import Forecast
from evomerge.fitness.encoding import Encoder
from evomerge.fitness.evaluator import Evaluator
from evomerge.fitness.marks import Result, Sample
from evomerge.merge.description import Merge, Step
from evomerge.merge.library import Library
from evomerge.merge.terms import Model


class Progress(Protocol):
    def begin(self, title: str, total: int | None = None, unit: str = "", seconds: float = math.inf) -> None: ...

    def advance(self, best: float | None = None) -> None: ...


class Keeper(Protocol):
    def record(self, line: dict[str, Any]) -> None:
        """Takes a line of the history."""

    def record_step(self, line: dict[str, Any]) -> None:
        """Takes a step of a warm start."""

    def end_generation(self) -> None: ...

    def keep_best(self, merge: Callable[[], Merge]) -> None:
        """Takes the best merge so far."""


class Baseline(NamedTuple):
    """A source at its best."""

    model: Model
    encoder: Encoder | None  # its own, if that is not the result's


@dataclass(frozen=True)
class Workbench:
    library: Library
    evaluator: Evaluator
    sources: Mapping[str, Baseline]  # the recipe's models, and its base
    models: Sequence[str]  # the recipe's models alone
    seed: int
    progress: Progress
    forecast: Forecast
    keeper: Keeper

    @property
    def crew(self) -> Crew:
        return self.evaluator.journal.crew

    @property
    def device(self) -> str:
        return self.crew.plan.device.type

    @property
    def elapsed(self) -> float:
        """Seconds of work so far, over all runs in this folder."""
        return round(self.evaluator.journal.seconds, 2)

    def clock(self, seconds: float) -> "Clock":
        return Clock(self.evaluator.journal, seconds)

    def score_sources(self, samples: Sequence[Sample]) -> dict[str, Result]:
        results: dict[str, Result] = {}
        for encoder in dict.fromkeys(baseline.encoder for baseline in self.sources.values()):
            names = [name for name, baseline in self.sources.items() if baseline.encoder is encoder]
            models = [self.sources[name].model for name in names]
            results |= zip(names, self.evaluator.recall(models, samples, encoder), strict=True)
        self.forecast.observe_baselines(list(results.values()))
        return {name: results[name] for name in self.sources}

    def score_exactly(self, steps: Sequence[Step], samples: Sequence[Sample]) -> list[Result]:
        """On the very tensors that would be written."""
        return self.evaluator.recall([self.library.folded(self.library.resolve(step)) for step in steps], samples)

    def try_out(self, steps: Sequence[Step], samples: Sequence[Sample]) -> list[Result]:
        return list(self.evaluator.run([self.library.resolve(step) for step in steps], samples))

    def keep_best(self, step: Step) -> None:
        if not self.evaluator.journal.is_replaying:  # the folder then holds a later one
            self.keeper.keep_best(lambda: self.library.describe(step))


class Clock:
    """The time that a part of the search may take. It reads the journal, so a resumed search decides as before."""

    def __init__(self, journal: Journal, seconds: float) -> None:
        self._journal, self._began, self._seconds = journal, journal.seconds, seconds

    @property
    def left(self) -> float:
        return self._began + self._seconds - self._journal.seconds

    @property
    def share_used(self) -> float:
        return (self._journal.seconds - self._began) / max(self._seconds, 1e-9)
