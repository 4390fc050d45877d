"""Writing a merge's result as a checkpoint."""

from collections.abc import Mapping
from pathlib import Path

import torch

from evomerge.checkpoint.writing import write_checkpoint
from evomerge.merge.builder import Builder
from evomerge.merge.finite import checked
from evomerge.merge.library import Library
from evomerge.merge.terms import Model


def export(library: Library, builder: Builder, folder: Path, papers: Mapping[str, bytes] | None = None) -> None:
    """`papers` are further files to put beside the weights."""
    model = library.result
    form = library.form_of(model)
    by_key = dict(model.items())
    config, terms = form.whole(by_key)

    def compute(name: str) -> torch.Tensor:
        tensor = builder.build(terms[name])
        library.check_unchanged()
        return checked(tensor, name, terms[name], library)

    write_checkpoint(
        folder,
        {name: term.shape for name, term in terms.items()},
        library.dtype,
        compute,
        config,
        {**form.companions, **(papers or {})},
    )


def bytes_needed(library: Library, depth: int) -> int:
    model = library.models[library.like]
    layer = max(Model((), (layer,)).size for layer in model.layers)
    return (Model(model.ends, ()).size + depth * layer + library.template.carried_size) * library.dtype.itemsize
