"""Holds the low-rank factors that a fit adds to a blend's matrices."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import safetensors.torch
import torch
import xxhash
from torch import Tensor

from evomerge.checkpoint.tensors import StoredTensor
from evomerge.merge.method import add_up


class Factors:
    """Holds named tensors in memory as a value: two are equal if their contents are.

    The factors of the matrix KEY are KEY.left and KEY.right, and their product has the matrix's stored shape. A factor
    with three dimensions is a stack, whose entries are added with the coefficients of a `Correction`.
    """

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self.tensors = {name: tensors[name].detach().cpu().contiguous() for name in sorted(tensors)}
        digest = xxhash.xxh3_128()
        for name, tensor in self.tensors.items():
            digest.update(f"{name} {list(tensor.shape)} {tensor.dtype}".encode())
            digest.update(tensor.view(-1).view(torch.uint8).numpy().data)
        self.fingerprint = digest.hexdigest()

    @classmethod
    def from_bytes(cls, content: bytes) -> "Factors":
        """Returns the factors in the contents of a safetensors file."""
        return cls(safetensors.torch.load(content))

    def to_bytes(self) -> bytes:
        """Returns the contents of a safetensors file."""
        return bytes(safetensors.torch.save({name: tensor.clone() for name, tensor in self.tensors.items()}))

    def mixed(self, coefficients: Sequence[float]) -> "Factors":
        """Returns the factors with each stack added up."""
        return Factors({name: mix(tensor, coefficients) for name, tensor in self.tensors.items()})

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Factors) and self.fingerprint == other.fingerprint

    def __hash__(self) -> int:
        return hash(self.fingerprint)


class Correction(NamedTuple):
    """Describes the low-rank term that is added to one merged matrix."""

    factors: Factors
    key: str
    coefficients: tuple[float, ...] = ()

    @property
    def operands(self) -> tuple[StoredTensor, StoredTensor]:
        """Returns the left and the right factor, in the form in which a weight cache keeps them."""

        def operand(name: str) -> StoredTensor:
            tensor = self.factors.tensors[name]
            return StoredTensor(
                "of fitted factors", name, tuple(tensor.shape), tensor.dtype, decode=_Factor(self.factors, name)
            )

        return operand(f"{self.key}.left"), operand(f"{self.key}.right")

    def load(self, fetch: Callable[[StoredTensor], Tensor]) -> tuple[Tensor, Tensor]:
        """Returns the two matrices, in float32, whose product is the correction."""
        left, right = (mix(fetch(each), self.coefficients).float() for each in self.operands)
        return left, right


def mix(factor: Tensor, coefficients: Sequence[float]) -> Tensor:
    """Returns the weighted sum of a stack, rounded to its dtype in the same way on any device, or a matrix as it is."""
    if factor.dim() == 2:
        return factor
    return add_up([part.float() * each for part, each in zip(factor, coefficients, strict=True)]).to(factor.dtype)


class _Factor(NamedTuple):
    factors: Factors
    name: str

    def __call__(self) -> Tensor:
        return self.factors.tensors[self.name]
