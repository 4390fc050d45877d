"""Collects the merge methods. Each module here lists its own in `METHODS`, so a new method is one new file."""

from importlib import import_module
from pkgutil import iter_modules

from evomerge.merge.method import Method

METHODS: dict[str, Method] = {
    name: method
    for module in iter_modules(__path__)
    for name, method in import_module(f"{__name__}.{module.name}").METHODS.items()
}
