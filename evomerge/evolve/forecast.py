"""The price of the whole run, from the first measured candidate."""

import logging
import math
import statistics
import time
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from evomerge.fitness.marks import Result

log = logging.getLogger(__name__)

GRADIENT_COST = 4  # of a document in a gradient step, in forward passes
_REVISE_AFTER = 30  # candidates or steps; the first ones run uncompiled, and may be compiling


class Work(NamedTuple):
    """Documents still to be scored, and the time that they may take at most."""

    ranked: float = 0  # by candidates; a gradient's count GRADIENT_COST times
    judged: float = 0  # by the metric, for baselines and finalists
    seconds: float = math.inf
    is_open_ended: bool = False


class Forecast:
    def __init__(self, work: Sequence[Work], began: float) -> None:
        self._work, self._began = work, began
        self._per_judged = math.inf
        self._rates = deque[float](maxlen=_REVISE_AFTER // 2)
        self._observed = self._ranked = 0.0
        self._announced = 0.0

    def observe_baselines(self, results: Sequence[Result]) -> None:
        # The quickest, because the first also pays for loading and compiling.
        self._per_judged = min([self._per_judged, *(result.seconds / result.documents for result in results)])

    def observe(self, seconds: float, documents: float) -> None:
        """Takes the time of one candidate or gradient step, and the ranked documents that were planned for it."""
        self._observed, self._ranked = self._observed + 1, self._ranked + documents
        self._rates.append(seconds / documents)
        if self._observed == 1:
            self._announced = self._total()
            caveat = "; a stage with no budget stops when it no longer improves" * any(
                w.is_open_ended for w in self._work
            )
            log.info(
                "The whole run should take about %s, baselines and finalists included%s.",
                duration(self._announced),
                caveat,
            )
        elif self._observed == _REVISE_AFTER and abs(self._total() / self._announced - 1) > 0.2:
            log.info("At the rate since, the whole run should take about %s.", duration(self._total()))

    def _total(self) -> float:
        rate = statistics.fmean(self._rates)
        planned = sum(min(work.ranked * rate, work.seconds) + work.judged * self._per_judged for work in self._work)
        return time.monotonic() - self._began + max(0, planned - self._ranked * rate)


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
