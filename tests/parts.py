"""The product's parts, put together without the command line."""

from dataclasses import replace

from evomerge import logs
from evomerge.checkpoint.loading import open_sources
from evomerge.checkpoint.location import Location
from evomerge.checkpoint.output import Output
from evomerge.engine.engine import Engine
from evomerge.engine.memory_plan import Workload, plan_memory
from evomerge.engine.native.backend import NativeBackend
from evomerge.fitness.evaluator import Evaluator
from evomerge.merge.devices import choose_device
from evomerge.merge.export import export
from evomerge.merge.graph import MergeGraph
from evomerge.merge.materializer import Materializer
from evomerge.merge.saved import Blend
from evomerge.merge.sources import Sources
from evomerge.runtime.clock import WorkClock
from evomerge.runtime.codec import ModelCodec
from evomerge.runtime.executor import LocalExecutor
from evomerge.runtime.result_cache import ResultCache
from evomerge.runtime.sqlite_cache import SqliteCache


def sources_of(folder, *names, **output):
    locations = {name: Location(path=folder / name) for name in names}
    return Sources(
        open_sources(locations, locations.get("base")), Output(**output), "base" if "base" in names else None
    )


def blend_of(method, weights, name="blend", **keys):
    base = None if method == "linear" else "base"
    return Blend(name=name, method=method, base=base, models={k: {"weight": w} for k, w in weights.items()}, **keys)


def engine_of(sources, compiled=False, **changes):
    """On the GPU, real or simulated, if there is one."""
    plan = replace(plan_memory(sources, choose_device(None), None, Workload([96] * 64, longest_answer=30)), **changes)
    return Engine(sources, sources.template.tokenizer(), plan, compiled)


def is_native(engine):
    return isinstance(engine.backends[0], NativeBackend)


def take_fallbacks():
    """Those announced since the last call. A test on a GPU fails if it leaves any."""
    announced = sorted(logs._announced)
    logs._announced.clear()
    return announced


def resolve(sources, stage):
    return MergeGraph.of(sources).resolve(stage)


def run_model(engine, model, requests):
    return next(engine.run([model], [requests])).responses


def evaluator_of(sources):
    store = SqliteCache()
    return Evaluator(ResultCache(LocalExecutor(engine_of(sources)), ModelCodec(sources), store, WorkClock()), store)


def write(sources, folder, *stages):
    """Writes the last stage or, if there is none, the last source."""
    model = MergeGraph.of(sources, stages).result if stages else [*sources.models.values()][-1]
    export(sources, model, Materializer(choose_device(None), sources.dtype), folder)
    return folder
