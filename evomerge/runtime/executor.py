"""The executor's interface, and the executor that has one engine in this process."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple, Protocol

from evomerge.engine.engine import Engine
from evomerge.engine.memory_plan import MemoryPlan
from evomerge.engine.requests import FitRequest, FitResult, Gradient, GradientRequest, ModelOutput, Shards
from evomerge.merge.lazy import LazyModel
from evomerge.merge.materializer import Materializer


class WorkItem(NamedTuple):
    """Models that are all to be run on the same requests."""

    models: Sequence[LazyModel]
    shards: Shards


class Executor(Protocol):
    """Runs models, on one engine or on several workers."""

    plan: MemoryPlan
    supports_gradients: bool
    materializer: Materializer  # for writing the winner in this process

    def prefer(self, inputs: Iterable[LazyModel]) -> None:
        """Names the models that the coming candidates are made from."""

    def execute(self, items: Sequence[WorkItem]) -> Iterator[tuple[int, ModelOutput]]:
        """Yields each model's output as it comes, with the model's place among those of all the items."""

    def gradient(self, model: LazyModel, request: GradientRequest) -> Gradient:
        """Returns a gradient. It is called only if `supports_gradients`."""

    def fit(
        self, model: LazyModel, teachers: Sequence[LazyModel], request: FitRequest, meanwhile: Callable[[int], bool]
    ) -> FitResult:
        """Returns fitted factors. It is called only if `supports_gradients`.

        While workers are idle, `meanwhile` is called with their number, until it says that it has no more to do.
        """


class LocalExecutor(Executor):
    """Runs everything on one engine in this process."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self.plan = engine, engine.plan
        self.supports_gradients, self.materializer = engine.supports_gradients, engine.weight_cache

    def prefer(self, inputs: Iterable[LazyModel]) -> None:
        self._engine.prefer(inputs)

    def execute(self, items: Sequence[WorkItem]) -> Iterator[tuple[int, ModelOutput]]:
        return enumerate(chain.from_iterable(self._engine.run(*item) for item in items))

    def gradient(self, model: LazyModel, request: GradientRequest) -> Gradient:
        return self._engine.gradient(model, request)

    def fit(
        self, model: LazyModel, teachers: Sequence[LazyModel], request: FitRequest, meanwhile: Callable[[int], bool]
    ) -> FitResult:
        return self._engine.fit(model, teachers, request)
