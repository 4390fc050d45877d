"""The product's parts, put together without the command line."""

from dataclasses import replace

from evomerge.checkpoint.compatibility import load_tokenizer
from evomerge.checkpoint.location import Location
from evomerge.checkpoint.source import open_sources
from evomerge.engine.engine import Engine
from evomerge.engine.memory import plan_memory
from evomerge.merge.builder import Builder
from evomerge.merge.devices import choose_device
from evomerge.merge.export import export
from evomerge.merge.library import Library

DEVICE = choose_device(None)  # the same tests run on a GPU where there is one


def library_of(folder, *names):
    locations = {name: Location(path=folder / name) for name in names}
    return Library(open_sources(locations, locations.get("base")), names[0])


def engine_of(library, compiled=False, **changes):
    plan = replace(plan_memory(library, DEVICE, None, [96] * 64), **changes)
    return Engine(library, load_tokenizer(library.template), plan, compiled)


def write(library, folder):
    export(library, Builder(DEVICE, library.dtype), folder)
    return folder
