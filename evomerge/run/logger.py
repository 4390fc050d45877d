"""Records a search in its run folder as it goes, and reports each generation to the caller."""

import math
import statistics
import time
from collections.abc import Callable
from typing import Any

from evomerge.merge.saved import SavedMerge
from evomerge.optimize.callbacks import Callback
from evomerge.results import Generation
from evomerge.run.folder import CANDIDATES, PROGRESS, STEPS, RunFolder
from evomerge.run.report import write_report

_MIN_SECONDS_BETWEEN_REPORTS = 30
_MAX_REPORT_TIME_SHARE = 0.01


class RunLogger(Callback):
    """Writes the histories and the best merge to the run folder, redraws its report, and calls `on_generation`."""

    def __init__(self, folder: RunFolder, on_generation: Callable[[Generation], object] | None) -> None:
        self._folder, self._on_generation = folder, on_generation
        self._generation: list[dict[str, Any]] = []
        self._has_new_lines, self._next_report = False, time.monotonic() + _MIN_SECONDS_BETWEEN_REPORTS

    def on_candidate(self, line: dict[str, Any]) -> None:
        self._has_new_lines |= self._folder.record(CANDIDATES, line)
        self._generation.append(line)
        self._redraw()

    def on_gradient_step(self, line: dict[str, Any]) -> None:
        self._folder.record(STEPS, line)
        self._redraw()

    def on_comparison(self, line: dict[str, Any]) -> None:
        self._folder.record(PROGRESS, line)

    def on_generation_end(self) -> None:
        lines, is_new, self._generation, self._has_new_lines = self._generation, self._has_new_lines, [], False
        if is_new and self._on_generation:
            best = max(lines, key=lambda line: (line["documents"], line["fitness"]))
            finite = [line["fitness"] for line in lines if math.isfinite(line["fitness"])]
            top, median = (best["fitness"], statistics.median(finite)) if finite else (None, None)
            elapsed = lines[-1]["elapsed"]
            self._on_generation(
                Generation(best["stage"], best["generation"], top, median, best["scores"], elapsed, lines)
            )

    def on_best(self, merge: Callable[[], SavedMerge]) -> None:
        self._folder.save_best(merge)

    def _redraw(self) -> None:
        if (began := time.monotonic()) >= self._next_report:
            write_report(self._folder.path)
            pause = (time.monotonic() - began) / _MAX_REPORT_TIME_SHARE
            self._next_report = time.monotonic() + max(_MIN_SECONDS_BETWEEN_REPORTS, pause)
