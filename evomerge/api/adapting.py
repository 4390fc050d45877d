"""A merge as a PEFT adapter on its base."""

import math
from functools import partial
from pathlib import Path

import torch
from accelerate import init_empty_weights
from transformers.pytorch_utils import Conv1D

from evomerge.api.results import Applied
from evomerge.checkpoint.adapter_writing import write_adapter
from evomerge.checkpoint.compatibility import conflicts
from evomerge.checkpoint.layer_config import stock_config
from evomerge.checkpoint.location import Location
from evomerge.checkpoint.opening import open_sources
from evomerge.checkpoint.source import Source
from evomerge.checkpoint.tensors import HEAD, Key, Stored, is_head, same_values
from evomerge.engine.parameter_names import ParameterNames
from evomerge.engine.stock import model_class
from evomerge.errors import InputError
from evomerge.merge.builder import Builder
from evomerge.merge.finite import checked
from evomerge.merge.library import Library
from evomerge.merge.low_rank import factorise
from evomerge.merge.terms import Term
from evomerge.report.card import papers


def export_adapter(library: Library, device: torch.device, out: Path, rank: int | None, max_error: float) -> Applied:
    """Matrices in layers become factors. Whatever else changed is saved whole."""
    base, builder = _base_of(library), Builder(device, torch.float32)
    terms, originals = _with_head(dict(library.result.items()), base), _with_head(dict(base.tensors), base)
    if {key: t.shape for key, t in terms.items()} != {key: t.shape for key, t in originals.items()}:
        raise InputError("--adapter: the merge has other layers or another vocabulary than its base")
    for setting in conflicts(base, library.template):
        raise InputError(f"--adapter: the merge's {setting} is not its base's, and an adapter cannot change that")
    config, named = base.whole(dict(zip(terms, terms, strict=True)))
    with init_empty_weights():
        model = model_class(stock_config(config))(stock_config(config))
    names = ParameterNames(model)

    def is_changed(key: Key) -> bool:
        term, original = terms[key], originals[key]
        return not same_values(term, original) if isinstance(term, Stored) and isinstance(original, Stored) else True

    targets = {key: names.target(name) for name, key in named.items() if isinstance(key, Key)}
    modules = {key: name.rpartition(".")[0] for key, (name, _) in targets.items()}
    approximations = {}
    for key in filter(is_changed, targets):
        is_matrix = key.layer is not None and len(terms[key].shape) > 1
        if targets[key][1] or (
            is_matrix and not isinstance(model.get_submodule(modules[key]), torch.nn.Linear | Conv1D)
        ):
            raise InputError(f"--adapter: the merge changes {key}, which a LoRA adapter cannot hold")
        if is_matrix:
            check = partial(checked, name=str(key), term=terms[key], library=library)
            approximations[modules[key]] = factorise(terms[key], originals[key], builder, rank, check)
    if not approximations:
        raise InputError("--adapter: the merge changes no matrix in its base's layers")
    rest = [key for key in targets if key.layer is None or len(terms[key].shape) == 1]
    saved = {modules[key] for key in rest if is_changed(key)}
    whole = {
        targets[key][0]: checked(builder.build(terms[key]).to(library.dtype), str(key), terms[key], library)
        for key in rest
        if modules[key] in saved
    }
    transposed = isinstance(model.get_submodule(next(iter(approximations))), Conv1D)
    factors = {module: each.factors for module, each in approximations.items()}
    errors = {module: math.sqrt(each.missed / (each.change or 1)) for module, each in approximations.items()}
    missed, change = (sum(getattr(each, part) for each in approximations.values()) for part in ("missed", "change"))
    error = math.sqrt(missed / (change or 1))
    if not error <= max_error:
        raise InputError(
            f"--adapter: it would miss {error:.1%} of the merge's change to the base. Raise --rank, write a whole "
            f"checkpoint, or accept the loss with --max-error {math.ceil(error * 100) / 100}"
        )
    files = {**library.template.companions, **papers(library, adapter_on=base.location, adapter_error=error)}
    library.check_unchanged()
    write_adapter(out, base.location.hub, base.location.revision, factors, whole, transposed, files)
    return Applied(out, error, max(errors.items(), key=lambda pair: pair[1]))


def _base_of(library: Library) -> Source:
    bases = {source.location.base or source.location for source in library.sources.values()}
    location: Location | None = (
        library.locations[library.base] if library.base else bases.pop() if len(bases) == 1 else None
    )
    if location is None or location.base:
        raise InputError("--adapter: the merge has no base checkpoint to put an adapter on")
    known = (source for source in library.originals.values() if source.location == location)
    return next(known, None) or open_sources({"base": location})["base"]


def _with_head(terms: dict[Key, Term], base: Source) -> dict[Key, Term]:
    """PEFT treats a tied head as a module of its own."""
    return terms if any(map(is_head, terms)) or not base.by_token else terms | {HEAD: terms[base.by_token[0]]}
