"""Whoever does the work: one engine in this process, or workers that each hold one."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol

from evomerge.engine.gradient import Gradient, Objective
from evomerge.engine.memory import MemoryPlan
from evomerge.engine.requests import Answers, Batch, Likelihood
from evomerge.merge.library import Library
from evomerge.merge.terms import Model

Order = tuple[Sequence[Model], Batch]
Differentiate = Callable[[Model, Sequence[Likelihood], Objective], Gradient]


class Crew(Protocol):
    library: Library
    is_fast: bool  # not on the stock path

    @property
    def plan(self) -> MemoryPlan: ...

    def prefer(self, inputs: Iterable[Model]) -> None:
        """Names the models that the coming candidates are made from."""

    def fulfil(self, orders: Sequence[Order]) -> Iterator[tuple[int, Answers]]:
        """Each model's answers as they come, with its place among the models of all the orders."""

    def differentiator(self, steps: int) -> Differentiate: ...
