"""The time that a search has worked, over all the runs in its folder."""

import time


class WorkClock:
    """Adds up how long each result took when it was first computed, so that a resumed search decides as before."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._last_lap, self._counted = time.monotonic(), set[str]()

    def lap(self) -> float:
        """Returns the seconds since the last call, which are what a new result has cost."""
        before, self._last_lap = self._last_lap, time.monotonic()
        return self._last_lap - before

    def count(self, key: str, seconds: float) -> None:
        """Adds a result's time, unless that result has been used before."""
        if key not in self._counted:
            self._counted.add(key)
            self.seconds += seconds


class TimeBudget:
    """Tracks the seconds of work that a part of the search may take, from now on."""

    def __init__(self, clock: WorkClock, seconds: float) -> None:
        self._clock, self._began, self._seconds = clock, clock.seconds, seconds

    @property
    def elapsed(self) -> float:
        """Returns the seconds that the whole search has worked."""
        return self._clock.seconds

    @property
    def left(self) -> float:
        """Returns the seconds that remain."""
        return self._began + self._seconds - self.elapsed

    @property
    def share_used(self) -> float:
        """Returns the share that is spent, from 0 to 1 and beyond."""
        return (self.elapsed - self._began) / max(self._seconds, 1e-9)

    def part(self, share: float, most: float = float("inf")) -> "TimeBudget":
        """Returns a budget of this share of what is left, and of at most so many seconds."""
        return TimeBudget(self._clock, min(most, self.left * share))
