"""The price of the whole run, from the first measured candidate."""

import logging
import math
import time
from collections.abc import Sequence
from typing import NamedTuple

from evomerge.fitness.evaluator import Result

log = logging.getLogger(__name__)

GRADIENT_COST = 4  # of a document in a gradient step, in forward passes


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
        self._announced = False

    def observe_baselines(self, results: Sequence[Result]) -> None:
        # The quickest, because the first also pays for loading and compiling.
        self._per_judged = min([self._per_judged, *(result.seconds / result.documents for result in results)])

    def announce(self, seconds_per_ranked: float) -> None:
        if self._announced:
            return
        self._announced = True
        left = sum(min(w.ranked * seconds_per_ranked, w.seconds) + w.judged * self._per_judged for w in self._work)
        caveat = "; a stage with no budget stops when it no longer improves" * any(w.is_open_ended for w in self._work)
        total = duration(time.monotonic() - self._began + left)
        log.info("The whole run should take about %s, baselines and finalists included%s.", total, caveat)


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
