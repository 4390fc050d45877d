"""Writes the result of a merge as a checkpoint, and checks that its weights are finite."""

from collections.abc import Mapping
from pathlib import Path

import torch

from evomerge.checkpoint.restacking import check_expressible
from evomerge.checkpoint.tensors import StoredTensor
from evomerge.checkpoint.writing import write_checkpoint
from evomerge.errors import InputError
from evomerge.merge.lazy import LazyModel, LazyTensor, leaves
from evomerge.merge.materializer import Materializer
from evomerge.merge.sources import Sources


def export(
    sources: Sources,
    model: LazyModel,
    materializer: Materializer,
    folder: Path,
    extra_files: Mapping[str, bytes] | None = None,
) -> None:
    """Writes a model whose hop scales are folded in, as a checkpoint. `extra_files` are put beside the weights."""
    template = sources.template_for(model)
    if template is not sources.template:
        check_expressible(template.config)
    by_key = dict(model.items())
    config, lazy_tensors = template.whole(by_key)

    def compute(name: str) -> torch.Tensor:
        tensor = materializer.build(lazy_tensors[name])
        sources.check_unchanged()
        return require_finite(tensor, name, lazy_tensors[name], sources)

    write_checkpoint(
        folder,
        {name: (lazy.shape, materializer.dtype_of(lazy)) for name, lazy in lazy_tensors.items()},
        sources.dtype,
        compute,
        config,
        {**template.aux_files, **(extra_files or {})},
    )


def bytes_needed(sources: Sources, depth: int) -> int:
    """Returns an upper bound on the bytes that the weights of a result with `depth` layers take on disk."""
    model = sources.models[sources.like]
    layer = max(LazyModel((), (layer,)).size for layer in model.layers)
    return (LazyModel(model.ends, ()).size + depth * layer + sources.template.non_text_numel) * sources.dtype.itemsize


def require_finite(tensor: torch.Tensor, name: str, lazy: LazyTensor, sources: Sources) -> torch.Tensor:
    """Returns `tensor`, the value of `lazy`, if it is finite. Otherwise raises an error that names the cause."""
    if _is_finite(tensor):
        return tensor
    stored = list(dict.fromkeys(leaves(lazy)))
    for leaf in stored:
        if not _is_finite(leaf.read()):
            raise InputError(f"{name} cannot be merged: {_not_finite(leaf, sources)}")
    largest, leaf = max((float(leaf.read().abs().max()), leaf) for leaf in stored)
    raise InputError(
        f"{name} overflows {str(tensor.dtype).removeprefix('torch.')} when it is merged: its entries reach "
        f"{largest:.3g} in {_owner(leaf, sources)}. Choose a dtype with a wider range, or smaller weights"
    )


def check_embeddings_finite(sources: Sources) -> None:
    """Raises if a source has NaN or infinity outside its layers, such as in its embedding or head.

    A bad row of a rare token would not show in a search's scores.
    """
    for leaf in dict.fromkeys(
        leaf for model in sources.models.values() for _, lazy in model.ends for leaf in leaves(lazy)
    ):
        if not _is_finite(leaf.read()):
            raise InputError(_not_finite(leaf, sources))


def _is_finite(tensor: torch.Tensor) -> bool:
    return not tensor.numel() or bool(torch.stack(torch.aminmax(tensor)).isfinite().all())


def _not_finite(leaf: StoredTensor, sources: Sources) -> str:
    return f"{_owner(leaf, sources)} holds NaN or infinity in {leaf.name}"


def _owner(leaf: StoredTensor, sources: Sources) -> str:
    for name, source in sources.originals.items():
        if any(leaf in leaves(lazy) for lazy in source.tensors.values()):
            return f"the source '{name}'"
    return f"the file {leaf.file}"
