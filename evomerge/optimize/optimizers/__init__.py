"""The optimisers. Each module here is named as in a recipe and sets `OPTIMIZER`, so a new one is one new file."""

from importlib import import_module
from pkgutil import iter_modules

from evomerge.optimize.optimizer import Optimizer

OPTIMIZERS: dict[str, type[Optimizer]] = {
    module.name: import_module(f"{__name__}.{module.name}").OPTIMIZER for module in iter_modules(__path__)
}
