"""The product's parts, put together without the command line."""

from dataclasses import replace

from evomerge import fallback
from evomerge.checkpoint.location import Location
from evomerge.checkpoint.opening import open_sources
from evomerge.checkpoint.output import Output
from evomerge.engine.engine import Engine
from evomerge.engine.memory import Workload, plan_memory
from evomerge.merge.builder import Builder
from evomerge.merge.description import Blend
from evomerge.merge.devices import choose_device
from evomerge.merge.export import export
from evomerge.merge.library import Library


def library_of(folder, *names, **output):
    locations = {name: Location(path=folder / name) for name in names}
    return Library(
        open_sources(locations, locations.get("base")), Output(**output), "base" if "base" in names else None
    )


def blend_of(method, weights, name="blend", **keys):
    base = None if method == "linear" else "base"
    return Blend(name=name, method=method, base=base, models={k: {"weight": w} for k, w in weights.items()}, **keys)


def engine_of(library, compiled=False, **changes):
    """On the GPU, real or simulated, if there is one."""
    plan = replace(plan_memory(library, choose_device(None), None, Workload([96] * 64)), **changes)
    return Engine(library, library.template.tokenizer(), plan, compiled)


def take_fallbacks():
    """Those announced since the last call. A test on a GPU fails if it leaves any."""
    announced = sorted(fallback._announced)
    fallback._announced.clear()
    return announced


def write(library, folder):
    export(library, Builder(choose_device(None), library.dtype), folder)
    return folder
