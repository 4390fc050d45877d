"""Refusing NaN and infinity, with the tensor and the source that they come from."""

import torch

from evomerge.checkpoint.tensors import Stored
from evomerge.errors import InputError
from evomerge.merge.library import Library
from evomerge.merge.terms import Term, leaves


def checked(tensor: torch.Tensor, name: str, term: Term, library: Library) -> torch.Tensor:
    """Returns the tensor that was computed from the term, if all its entries are finite."""
    if _is_finite(tensor):
        return tensor
    stored = list(dict.fromkeys(leaves(term)))
    for leaf in stored:
        if not _is_finite(leaf.read()):
            raise InputError(f"{name} cannot be merged: {_not_finite(leaf, library)}")
    largest, leaf = max((float(leaf.read().abs().max()), leaf) for leaf in stored)
    raise InputError(
        f"{name} overflows {str(tensor.dtype).removeprefix('torch.')} when it is merged: its entries reach "
        f"{largest:.3g} in {_owner(leaf, library)}. Choose a dtype with a wider range, or smaller weights"
    )


def check_embeddings(library: Library) -> None:
    """Refuses sources with NaN outside their layers. A rare token's row would not show in a search's scores."""
    for leaf in dict.fromkeys(
        leaf for model in library.models.values() for _, term in model.ends for leaf in leaves(term)
    ):
        if not _is_finite(leaf.read()):
            raise InputError(_not_finite(leaf, library))


def _is_finite(tensor: torch.Tensor) -> bool:
    return not tensor.numel() or bool(torch.stack(torch.aminmax(tensor)).isfinite().all())


def _not_finite(leaf: Stored, library: Library) -> str:
    return f"{_owner(leaf, library)} holds NaN or infinity in {leaf.name}"


def _owner(leaf: Stored, library: Library) -> str:
    for name, source in library.originals.items():
        if any(leaf in leaves(term) for term in source.tensors.values()):
            return f"the source '{name}'"
    return f"the file {leaf.file}"
