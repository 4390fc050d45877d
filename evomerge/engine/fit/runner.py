"""Defines what a fit needs of a backend, and runs a layer with corrections that its model does not have."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from evomerge.engine.requests import Tokens

LayerFactors = Mapping[str, tuple[Tensor, Tensor]]  # by role: [outputs, rank] and [rank, inputs]


class Batch(NamedTuple):
    """Holds sequences that run together. The hidden states have a row for each token, and may have more as padding."""

    size: int
    rows: dict[int, np.ndarray]  # by the index of a sequence, its tokens' rows
    inputs: Any  # the backend's own


class Linear(NamedTuple):
    """Holds a linear module's weight, as [outputs, inputs], and its bias."""

    weight: Tensor
    bias: Tensor | None

    @classmethod
    def of(cls, module: Any) -> "Linear":
        """Returns the tensors that the module holds now."""
        return cls(module.weight.T if is_transposed(module) else module.weight, module.bias)

    def plus(self, outer: Tensor, inner: Tensor) -> "Linear":
        """Returns the weights with a low-rank correction merged in."""
        return self._replace(weight=torch.addmm(self.weight.float(), outer, inner).to(self.weight.dtype))


class LayerRunner(Protocol):
    """Runs one model, whole or a layer at a time, through torch modules that can be hooked."""

    def batches(self, sequences: Sequence[Tokens], most_tokens: int) -> Iterator[Batch]:
        """Yields batches that hold each sequence once."""

    def embed(self, batch: Batch) -> tuple[Tensor, Any]:
        """Returns the first layer's hidden states, and the other arguments of all layers."""

    def layer(self, depth: int) -> Callable[[Tensor, Any], Tensor]:
        """Returns a function from what `embed` gives to this layer's output. It holds the layer's weights."""

    def linear_modules(self, depth: int) -> dict[str, torch.nn.Module]:
        """Returns, by the role of its weight, each of the layer's modules that multiplies by one stored matrix."""

    def logits(self, batch: Batch, rows: np.ndarray, corrections: Sequence[LayerFactors] = ()) -> Tensor:
        """Returns the logits of these rows, differentiably in each layer's corrections."""


def find_linear_modules(root: torch.nn.Module, parameters: Mapping[str, str]) -> dict[str, torch.nn.Module]:
    """Returns, by role, the modules whose weight is a plain matrix. `parameters` has each role's name under `root`."""
    named = dict(root.named_modules())
    modules = {role: named.get(name.removesuffix(".weight")) for role, name in parameters.items()}
    return {role: module for role, module in modules.items() if isinstance(module, torch.nn.Linear | Conv1D)}


def is_transposed(module: torch.nn.Module) -> bool:
    """Returns whether the module stores its weight as [inputs, outputs]."""
    return isinstance(module, Conv1D)


def named_factors(key: str, module: torch.nn.Module, outer: Tensor, inner: Tensor) -> dict[str, Tensor]:
    """Returns a correction's output-side and input-side factors with the names and forms of `Factors`."""
    left, right = (inner.mT, outer.mT) if is_transposed(module) else (outer, inner)
    return {f"{key}.left": left.detach().bfloat16().cpu(), f"{key}.right": right.detach().bfloat16().cpu()}


@contextmanager
def corrected(modules: Mapping[str, torch.nn.Module], factors: LayerFactors) -> Iterator[None]:
    """Adds each low-rank term to its module's output until the block ends, as LoRA does."""

    def add(outer: Tensor, inner: Tensor, _: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        return output + (inputs[0] @ inner.to(inputs[0].dtype).T) @ outer.to(inputs[0].dtype).T

    with ExitStack() as hooks:
        for role, pair in factors.items():
            hooks.enter_context(modules[role].register_forward_hook(partial(add, *pair)))
        yield


@contextmanager
def with_weights(module: torch.nn.Module, weights: Linear) -> Iterator[None]:
    """Has the module multiply by other weights until the block ends. At a high rank, this beats `corrected`."""
    vars(module)["forward"] = partial(torch.nn.functional.linear, weight=weights.weight, bias=weights.bias)
    try:
        yield
    finally:
        del vars(module)["forward"]
