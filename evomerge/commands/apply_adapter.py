"""Exports a merge as a PEFT LoRA adapter for its base model."""

import math
from functools import partial
from pathlib import Path

import torch
from accelerate import init_empty_weights
from transformers.pytorch_utils import Conv1D

from evomerge.checkpoint.architecture import hf_config
from evomerge.checkpoint.compatibility import config_conflicts
from evomerge.checkpoint.loading import open_sources
from evomerge.checkpoint.location import Location
from evomerge.checkpoint.lora_writing import write_adapter
from evomerge.checkpoint.parameter_names import ParameterNames
from evomerge.checkpoint.source import Source
from evomerge.checkpoint.tensors import HEAD, StoredTensor, TensorKey, is_head, same_values
from evomerge.engine.hf.loading import model_class
from evomerge.errors import InputError
from evomerge.merge.export import require_finite
from evomerge.merge.graph import MergeGraph
from evomerge.merge.lazy import LazyTensor
from evomerge.merge.low_rank import factorise
from evomerge.merge.materializer import Materializer
from evomerge.merge.sources import Sources
from evomerge.results import Applied
from evomerge.run.model_card import model_card_files


def export_adapter(graph: MergeGraph, device: torch.device, out: Path, rank: int | None, max_error: float) -> Applied:
    """Writes the merge to `out` as a LoRA adapter, unless its relative error would exceed `max_error`.

    Changes to the layers' matrices become low-rank factors. Any other module that changed is saved whole.
    """
    sources = graph.sources
    base, materializer = _base_of(sources), Materializer(device, torch.float32)
    lazy_tensors, originals = _with_head(dict(graph.result.items()), base), _with_head(dict(base.tensors), base)
    if {key: t.shape for key, t in lazy_tensors.items()} != {key: t.shape for key, t in originals.items()}:
        raise InputError("--adapter: the merge has other layers or another vocabulary than its base")
    if conflicts := config_conflicts(base, sources.template):
        setting = next(iter(conflicts))
        raise InputError(f"--adapter: the merge's {setting} is not its base's, and an adapter cannot change that")
    config, named = base.whole(dict(zip(lazy_tensors, lazy_tensors, strict=True)))
    with init_empty_weights():
        model = model_class(hf_config(config))(hf_config(config))
    names = ParameterNames(model)

    def is_changed(key: TensorKey) -> bool:
        lazy, original = lazy_tensors[key], originals[key]
        return (
            not same_values(lazy, original)
            if isinstance(lazy, StoredTensor) and isinstance(original, StoredTensor)
            else True
        )

    targets = {key: names.target(name) for name, key in named.items() if isinstance(key, TensorKey)}
    modules = {key: name.rpartition(".")[0] for key, (name, _) in targets.items()}
    approximations = {}
    for key in filter(is_changed, targets):
        is_matrix = key.layer is not None and len(lazy_tensors[key].shape) > 1
        if targets[key][1] or (
            is_matrix and not isinstance(model.get_submodule(modules[key]), torch.nn.Linear | Conv1D)
        ):
            raise InputError(f"--adapter: the merge changes {key}, which a LoRA adapter cannot hold")
        if is_matrix:
            check = partial(require_finite, name=str(key), lazy=lazy_tensors[key], sources=sources)
            approximations[modules[key]] = factorise(lazy_tensors[key], originals[key], materializer, rank, check)
    if not approximations:
        raise InputError("--adapter: the merge changes no matrix in its base's layers")
    rest = [key for key in targets if key.layer is None or len(lazy_tensors[key].shape) == 1]
    saved = {modules[key] for key in rest if is_changed(key)}
    whole = {
        targets[key][0]: require_finite(
            materializer.build(lazy_tensors[key]).to(sources.dtype), str(key), lazy_tensors[key], sources
        )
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
    files = {**sources.template.aux_files, **model_card_files(graph, adapter_on=base.location, adapter_error=error)}
    sources.check_unchanged()
    write_adapter(out, base.location.hub, base.location.revision, factors, whole, transposed, files)
    return Applied(out, error, max(errors.items(), key=lambda pair: pair[1]))


def _base_of(sources: Sources) -> Source:
    """Returns the adapter's base checkpoint: the merge's base, or else the one that all sources share."""
    bases = {source.location.base or source.location for source in sources.aligned.values()}
    location: Location | None = (
        sources.locations[sources.base] if sources.base else bases.pop() if len(bases) == 1 else None
    )
    if location is None or location.base:
        raise InputError("--adapter: the merge has no base checkpoint to put an adapter on")
    known = (source for source in sources.originals.values() if source.location == location)
    return next(known, None) or open_sources({"base": location})["base"]


def _with_head(lazy_tensors: dict[TensorKey, LazyTensor], base: Source) -> dict[TensorKey, LazyTensor]:
    """Adds a tied LM head as a tensor of its own, because PEFT treats it as a separate module."""
    return (
        lazy_tensors
        if any(map(is_head, lazy_tensors)) or not base.by_token
        else lazy_tensors | {HEAD: lazy_tensors[base.by_token[0]]}
    )
