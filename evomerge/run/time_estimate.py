"""Estimates how long the whole run will take, starting from the first candidate that is timed."""

import logging
import math
import statistics
import time
from collections import deque
from collections.abc import Sequence

from evomerge.fitness.results import Evaluation
from evomerge.optimize.callbacks import Callback
from evomerge.optimize.phases.base import Work

log = logging.getLogger(__name__)

_REVISE_AFTER = 30  # candidates or steps; the first ones run uncompiled, and may be compiling


class TimeEstimate(Callback):
    """Logs how long the whole run should take, from the planned work and the first times that are measured."""

    def __init__(self, work: Sequence[Work], began: float) -> None:
        self._work, self._began = work, began
        self._seconds_per_judged_document = math.inf
        self._rates = deque[float](maxlen=_REVISE_AFTER // 2)
        self._observed = self._ranked_documents = 0.0
        self._announced = 0.0

    def on_baselines(self, evaluations: Sequence[Evaluation]) -> None:
        # Take the fastest, because the first also pays for loading and compiling.
        self._seconds_per_judged_document = min(
            [self._seconds_per_judged_document, *(result.seconds / result.documents for result in evaluations)]
        )

    def on_work(self, seconds: float, documents: float) -> None:
        self._observed, self._ranked_documents = self._observed + 1, self._ranked_documents + documents
        self._rates.append(seconds / documents)
        if self._observed == 1:
            self._announced = self._total()
            is_open_ended = any(work.is_open_ended for work in self._work)
            caveat = "; a stage with no budget stops when it no longer improves" if is_open_ended else ""
            log.info(
                "The whole run should take about %s, baselines and finalists included%s.",
                duration(self._announced),
                caveat,
            )
        elif self._observed == _REVISE_AFTER and abs(self._total() / self._announced - 1) > 0.2:
            log.info("At the rate since, the whole run should take about %s.", duration(self._total()))

    def _total(self) -> float:
        rate = statistics.fmean(self._rates)
        planned = sum(
            min(work.ranked * rate, work.seconds) + work.judged * self._seconds_per_judged_document
            for work in self._work
        )
        return time.monotonic() - self._began + max(0, planned - self._ranked_documents * rate)


def duration(seconds: float) -> str:
    """Formats a duration in seconds, minutes or hours, whichever suits its length."""
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
