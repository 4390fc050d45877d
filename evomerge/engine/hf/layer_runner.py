"""Runs a model for a fit on the transformers backend, in padded batches."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor

from evomerge.checkpoint.architecture import long_rope_threshold
from evomerge.checkpoint.tensors import TensorKey
from evomerge.engine.fit.runner import Batch, LayerFactors, corrected, find_linear_modules
from evomerge.engine.hf.batching import batches
from evomerge.engine.hf.resident_model import ResidentModel
from evomerge.engine.hf.scoring import logits_at
from evomerge.engine.requests import Tokens
from evomerge.merge.lazy import LazyModel


class TransformersLayerRunner:
    """Implements `LayerRunner` on the resident model."""

    def __init__(self, resident: ResidentModel, model: LazyModel) -> None:
        self._resident, self._model = resident, model
        self._layers = [resident.layer(depth) for depth in range(len(model.layers))]
        self._linear_modules = [self._find_linear_modules(depth) for depth in range(len(model.layers))]

    def batches(self, sequences: Sequence[Tokens], most_tokens: int) -> Iterator[Batch]:
        threshold = long_rope_threshold(self._resident.module.config)
        for indices in batches(dict(enumerate(map(len, sequences))), most_tokens // 2, threshold):
            length = len(sequences[indices[0]])
            rows = {index: row * length + np.arange(len(sequences[index])) for row, index in enumerate(indices)}
            yield Batch(len(indices) * length, rows, [sequences[index] for index in indices])

    def embed(self, batch: Batch) -> tuple[Tensor, Any]:
        # Only a whole forward pass shows what each layer is given, such as its own embedding.
        first, calls = list[Tensor](), []

        def record(_: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
            first[1:] = []
            first.append(arguments[0] if arguments else keywords["hidden_states"])
            calls.append((arguments[1:], {key: keywords[key] for key in keywords if key != "hidden_states"}))

        with ExitStack() as hooks:
            for layer in self._layers:
                hooks.enter_context(layer.register_forward_pre_hook(record, with_kwargs=True))
            self.logits(batch, np.zeros(1, int))
        return first[0], calls

    def layer(self, depth: int) -> Callable[[Tensor, Any], Tensor]:
        def run(hidden: Tensor, calls: Any) -> Tensor:
            output = self._layers[depth](hidden, *calls[depth][0], **calls[depth][1])
            return output if isinstance(output, Tensor) else output[0]

        return run

    def linear_modules(self, depth: int) -> dict[str, torch.nn.Module]:
        return self._linear_modules[depth]

    def logits(self, batch: Batch, rows: np.ndarray, corrections: Sequence[LayerFactors] = ()) -> Tensor:
        with ExitStack() as hooks:
            for modules, factors in zip(self._linear_modules, corrections, strict=False):
                hooks.enter_context(corrected(modules, factors))
            return logits_at(self._resident.module, batch.inputs, rows)[0]

    def _find_linear_modules(self, depth: int) -> dict[str, torch.nn.Module]:
        resident, roles = self._resident, (role for role, _ in self._model.layers[depth].lazy_tensors)
        targets = {role: resident.names.target(resident.checkpoint_name(TensorKey(depth, role))) for role in roles}
        return find_linear_modules(
            resident.module, {role: name for role, (name, converted) in targets.items() if not converted}
        )
