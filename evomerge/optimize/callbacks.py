"""The events through which progress, history and the best merge so far leave a search."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from evomerge.fitness.results import Evaluation
from evomerge.merge.saved import SavedMerge


class Callback:
    """Receives a search's events. A subclass overrides those that it cares about."""

    def on_phase_begin(self, title: str, total: int | None = None, unit: str = "", seconds: float = math.inf) -> None:
        """Is called when a piece of work begins, with its number of steps and its time limit where those are known."""

    def on_progress(self, best: float | None) -> None:
        """Is called after each candidate or gradient step, with the best value so far."""

    def on_work(self, seconds: float, documents: float) -> None:
        """Is called with the time of a candidate or gradient step, and the documents that it was scored on."""

    def on_baselines(self, evaluations: Sequence[Evaluation]) -> None:
        """Is called when a stage has scored the sources."""

    def on_gradient_step(self, line: dict[str, Any]) -> None:
        """Is called with each line of warm_start.jsonl."""

    def on_candidate(self, line: dict[str, Any]) -> None:
        """Is called with each line of history.jsonl."""

    def on_comparison(self, line: dict[str, Any]) -> None:
        """Is called with each line of progress.jsonl: a phase's gain, or a fitness on the validation documents."""

    def on_generation_end(self) -> None:
        """Is called after a generation's last candidate."""

    def on_best(self, merge: Callable[[], SavedMerge]) -> None:
        """Is called with a function that describes the best merge so far, which is too slow to do every time."""


class CallbackList(Callback):
    """Passes each event on to several callbacks, in order."""

    def __init__(self, *callbacks: Callback) -> None:
        def notify(event: str, *arguments: Any) -> None:
            for callback in callbacks:
                getattr(callback, event)(*arguments)

        for event in (name for name in vars(Callback) if name.startswith("on_")):
            setattr(self, event, partial(notify, event))
