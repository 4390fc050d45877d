"""The product's parts, put together without the command line."""

from dataclasses import replace

from evomerge.checkpoint.location import Location
from evomerge.checkpoint.opening import open_sources
from evomerge.checkpoint.output import Output
from evomerge.engine.engine import Engine
from evomerge.engine.memory import plan_memory
from evomerge.merge.builder import Builder
from evomerge.merge.description import Blend
from evomerge.merge.devices import choose_device
from evomerge.merge.export import export
from evomerge.merge.library import Library

DEVICE = choose_device(None)  # the same tests run on a GPU where there is one


def library_of(folder, *names, **output):
    locations = {name: Location(path=folder / name) for name in names}
    return Library(
        open_sources(locations, locations.get("base")), Output(**output), "base" if "base" in names else None
    )


def blend_of(method, weights, name="blend", **keys):
    base = None if method == "linear" else "base"
    return Blend(name=name, method=method, base=base, models={k: {"weight": w} for k, w in weights.items()}, **keys)


def engine_of(library, compiled=False, **changes):
    plan = replace(plan_memory(library, DEVICE, None, [96] * 64), **changes)
    return Engine(library, library.template.tokenizer(), plan, compiled)


def write(library, folder):
    export(library, Builder(DEVICE, library.dtype), folder)
    return folder
