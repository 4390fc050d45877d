"""What happens as a search goes: its histories grow, its page is redrawn, and the caller hears of each generation."""

import math
import statistics
import time
from collections.abc import Callable
from typing import Any

from evomerge.api.results import Generation
from evomerge.evolve.run_folder import CANDIDATES, STEPS, RunFolder
from evomerge.merge.description import Merge
from evomerge.report.page import write_page

_LEAST_SECONDS_BETWEEN_PAGES = 30
_MOST_SHARE_OF_THE_TIME = 0.01


class Chronicle:
    def __init__(self, folder: RunFolder, on_generation: Callable[[Generation], object] | None) -> None:
        self._folder, self._on_generation = folder, on_generation
        self._generation: list[dict[str, Any]] = []
        self._has_news, self._next_page = False, time.monotonic() + _LEAST_SECONDS_BETWEEN_PAGES

    def record(self, line: dict[str, Any]) -> None:
        self._has_news |= self._folder.record(CANDIDATES, line)
        self._generation.append(line)
        self._redraw()

    def record_step(self, line: dict[str, Any]) -> None:
        self._folder.record(STEPS, line)
        self._redraw()

    def end_generation(self) -> None:
        lines, is_new, self._generation, self._has_news = self._generation, self._has_news, [], False
        if is_new and self._on_generation:
            best = max(lines, key=lambda line: (line["documents"], line["fitness"]))
            sound = [line["fitness"] for line in lines if math.isfinite(line["fitness"])]
            top, median = (best["fitness"], statistics.median(sound)) if sound else (None, None)
            elapsed = lines[-1]["elapsed"]
            self._on_generation(
                Generation(best["stage"], best["generation"], top, median, best["scores"], elapsed, lines)
            )

    def keep_best(self, merge: Callable[[], Merge]) -> None:
        self._folder.keep_best(merge)

    def _redraw(self) -> None:
        if (began := time.monotonic()) >= self._next_page:
            write_page(self._folder.path)
            pause = (time.monotonic() - began) / _MOST_SHARE_OF_THE_TIME
            self._next_page = time.monotonic() + max(_LEAST_SECONDS_BETWEEN_PAGES, pause)
