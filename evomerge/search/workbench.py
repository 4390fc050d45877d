"""What every part of a search works with."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from evomerge.fitness.evaluator import Evaluator, Result, Sample
from evomerge.merge.description import Step
from evomerge.merge.library import Library
from evomerge.search.forecast import Forecast


class Progress(Protocol):
    def begin(self, title: str, total: int | None = None, unit: str = "", deadline: float = math.inf) -> None: ...

    def advance(self, best: float | None = None) -> None: ...


@dataclass(frozen=True)
class Workbench:
    library: Library
    evaluator: Evaluator
    sources: list[str]  # the recipe's models
    base: str | None
    seed: int
    progress: Progress
    forecast: Forecast
    record: Callable[[dict[str, Any]], None]  # takes a line of the history

    @property
    def device(self) -> str:
        return self.evaluator.engine.plan.device.type

    def score_named(self, names: Sequence[str], samples: Sequence[Sample]) -> dict[str, Result]:
        models = [self.library.folded(self.library.models[name]) for name in names]
        results = self.evaluator.recall(models, samples)
        self.forecast.observe_baselines(results)
        return dict(zip(names, results, strict=True))

    def score_exactly(self, steps: Sequence[Step], samples: Sequence[Sample]) -> list[Result]:
        """On the very tensors that would be written."""
        return self.evaluator.recall([self.library.folded(self.library.resolve(step)) for step in steps], samples)

    def try_out(self, steps: Sequence[Step], samples: Sequence[Sample]) -> list[Result]:
        return list(self.evaluator.run([self.library.resolve(step) for step in steps], samples))


class Clock:
    """The time that a part of the search may take."""

    def __init__(self, seconds: float) -> None:
        self._began = time.monotonic()
        self.deadline = self._began + seconds

    @property
    def left(self) -> float:
        return self.deadline - time.monotonic()

    @property
    def share_used(self) -> float:
        return (time.monotonic() - self._began) / max(self.deadline - self._began, 1e-9)
