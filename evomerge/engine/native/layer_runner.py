"""Runs a model for a fit on the native backend, over prefix trees."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from evomerge.engine.fit.runner import Batch, LayerFactors, corrected
from evomerge.engine.memory_plan import ACTIVATIONS_KEPT
from evomerge.engine.native.attention import AttentionContext
from evomerge.engine.native.weights import OnDemandWeights
from evomerge.engine.prefix_tree import PrefixTree, in_passes
from evomerge.engine.requests import Tokens
from evomerge.merge.devices import upload
from evomerge.merge.lazy import LazyModel


class NativeLayerRunner:
    """Implements `LayerRunner` with weights that are fetched a layer at a time, so that the model need not fit."""

    def __init__(self, weights: OnDemandWeights, model: LazyModel, spare_bytes: int) -> None:
        """Recomputes each layer in the backward pass, unless `spare_bytes` can hold the whole forward pass."""
        self._weights, self._layerwise, self._model, self._spare_bytes = weights, weights.layerwise, model, spare_bytes

    def batches(self, sequences: Sequence[Tokens], most_tokens: int) -> Iterator[Batch]:
        order = sorted(range(len(sequences)), key=sequences.__getitem__)
        for part in in_passes([sequences[index] for index in order], most_tokens):
            tree = PrefixTree([sequences[index] for index in order[part]])
            (chunk,) = tree.chunks(tree.padded_size, self._layerwise.device)
            yield Batch(tree.padded_size, dict(zip(order[part], tree.paths, strict=True)), chunk)

    def embed(self, batch: Batch) -> tuple[Tensor, Any]:
        chunk = batch.inputs
        hidden, calls = self._layerwise.embed(self._weights.entry(self._model.ends), chunk.tokens, chunk.positions)
        return hidden, (calls, AttentionContext(chunk.metadata, None, chunk.nodes))

    def layer(self, depth: int) -> Callable[[Tensor, Any], Tensor]:
        bound = self._weights.layer(self._model.layers[depth])
        return lambda hidden, arguments: self._layerwise.run_layer(bound, hidden, *arguments)

    def linear_modules(self, depth: int) -> dict[str, torch.nn.Module]:
        return self._layerwise.linear_modules(self._model.layers[depth])

    def logits(self, batch: Batch, rows: np.ndarray, corrections: Sequence[LayerFactors] = ()) -> Tensor:
        def run(depth: int, hidden: Tensor) -> Tensor:
            with corrected(self.linear_modules(depth), corrections[depth] if corrections else {}):
                return self.layer(depth)(hidden, arguments)

        (hidden, arguments), depths = self.embed(batch), range(len(self._model.layers))
        recomputes = bool(corrections) and ACTIVATIONS_KEPT * hidden.nbytes * len(depths) > self._spare_bytes
        for depth in depths:
            hidden = checkpoint(run, depth, hidden, use_reentrant=False) if recomputes else run(depth, hidden)
        chosen = hidden[0].index_select(0, upload(rows, hidden.device))
        return self._layerwise.compute_logits(self._weights.exit(self._model.ends), chosen)
