"""Runs decode steps for a batch of sequences entirely on the device."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from evomerge.engine.native.attention import AttentionContext
from evomerge.engine.native.cuda_graphs import CudaGraphs
from evomerge.engine.native.layerwise_model import BoundLayer, LayerwiseModel, Parameters
from evomerge.engine.native.sampler import Sampler
from evomerge.engine.prefix_tree import KEY_STEP, AttentionMetadata
from evomerge.merge.devices import upload

_GRAPH_SIZES = (8, 32, 64, 128, 192, 256, 384, 512)


class BoundModel(NamedTuple):
    """Holds everything that a decode step needs: the model's weights, the KV cache's memory and the sampler."""

    entry: Parameters
    layers: Sequence[BoundLayer | Callable[[], BoundLayer]]  # a layer that does not fit is fetched again every step
    exit: Parameters
    memory: Tensor
    sampler: Sampler

    def addresses(self) -> Hashable:
        """Returns the pointers and settings that a CUDA graph would capture, or None if some change every step."""
        layers = [layer for layer in self.layers if isinstance(layer, BoundLayer)]
        if len(layers) < len(self.layers):
            return None
        parts = (self.entry, self.exit, *(layer.parameters for layer in layers), {"": self.memory})
        pointers = tuple(tensor.data_ptr() for part in parts for tensor in part.values())
        return pointers, tuple((layer.module, layer.scale) for layer in layers), self.memory.shape, self.sampler


class DecodeRunner:
    """Holds the running sequences on the device, one per slot, and runs decode steps on them.

    An extra last slot pads the batch, and never advances.
    """

    def __init__(self, layerwise: LayerwiseModel, slots: int, length: int, graphs: CudaGraphs | None) -> None:
        """Allocates the slots. `graphs` must hold no CUDA graph that was captured for another decode runner."""
        self.slots, self.length = slots, length
        self._layerwise, device = layerwise, layerwise.device
        self._tokens = torch.zeros(slots + 1, length, dtype=torch.long, device=device)
        self._rows = torch.zeros(slots + 1, length, dtype=torch.int32, device=device)
        self._uniform = torch.zeros(slots + 1, length, device=device)
        self._is_finite = torch.zeros(self._padded(slots), dtype=torch.bool, device=device)
        self._batch = torch.zeros(2, self._padded(slots), dtype=torch.long, device=device)  # slots and positions
        self._graphs = graphs

    def place(
        self, slots: list[int], tokens: list[list[int]], rows: list[np.ndarray], uniform: list[np.ndarray]
    ) -> None:
        """Writes each sequence's tokens, KV cache rows and random numbers for sampling into its slot."""
        where = upload(np.array(slots), self._layerwise.device)

        def fill(table: Tensor, values: Sequence[ArrayLike], dtype: type) -> None:
            filled: np.ndarray = np.zeros((len(slots), self.length), dtype)
            for line, given in zip(filled, values, strict=True):
                line[: np.size(given)] = given
            table[where] = upload(filled, table.device)

        fill(self._tokens, tokens, np.int64)
        fill(self._rows, rows, np.int32)
        fill(self._uniform, uniform, np.float32)

    def use(self, model: BoundModel) -> None:
        """Sets the model to decode with, and drops the CUDA graphs that were captured for other addresses."""
        self._model, self._addresses = model, self._graphs and model.addresses()
        if self._graphs:
            self._graphs.use(self._addresses)

    def unbind(self) -> None:
        """Drops the references to the model's weights, so that their memory can be reused."""
        del self._model

    def propose(self, slots: np.ndarray, positions: np.ndarray, tokens: np.ndarray) -> None:
        """Writes draft tokens into their slots. A step that lists a slot at each of its positions then checks them."""
        where = (upload(each, self._layerwise.device) for each in (slots, positions))
        self._tokens[*where] = upload(tokens, self._layerwise.device)

    def decode(self, slots: np.ndarray, positions: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Runs one decode step for each column of `rows`, which are the KV cache rows to write to.

        Returns the new tokens, and for each line whether its largest logit was always finite, so never NaN.
        """
        device, count, steps = self._layerwise.device, *rows.shape
        size = self._padded(count)
        batch = np.array([[self.slots], [0]]).repeat(size, 1)
        batch[:, :count] = slots, positions
        self._batch[:, :size] = upload(batch, device)
        lines, columns = upload(slots[:, None], device), upload(positions[:, None] + np.arange(steps), device)
        self._rows[lines, columns] = upload(rows.astype(np.int32), device)
        self._is_finite.fill_(True)
        for step in range(steps):
            if self._graphs and self._addresses:
                self._graphs.run(size, lambda: self._step(size, self.length))
            else:
                self._step(size, ((int(positions.max()) + step) // KEY_STEP + 1) * KEY_STEP)
        return self._tokens[lines, columns + 1].cpu().numpy(), self._is_finite[:count].cpu().numpy().copy()

    def _padded(self, count: int) -> int:
        if self._layerwise.device.type == "cuda":
            return next(size for size in _GRAPH_SIZES if size >= count)
        return count + -count % (2 if count <= 32 else 8)

    def _step(self, size: int, longest: int) -> None:
        layerwise, model = self._layerwise, self._model
        slots, positions = self._batch[0, :size], self._batch[1, :size]
        hidden, calls = layerwise.embed(model.entry, self._tokens[slots, positions], positions.clone())
        metadata, rows = (
            AttentionMetadata(self._rows[slots, :longest], (positions + 1).int()),
            self._rows[slots, positions].long(),
        )
        for layer, memory in zip(model.layers, model.memory, strict=True):
            bound = layer if isinstance(layer, BoundLayer) else layer()
            hidden = layerwise.run_layer(bound, hidden, calls, AttentionContext(metadata, memory, rows))
        logits = layerwise.compute_logits(model.exit, hidden[0])
        chosen = model.sampler.sample(logits, self._tokens, slots, positions, self._uniform[slots, positions])
        self._tokens[slots, positions + 1] = chosen
        self._is_finite[:size] &= logits.amax(-1).isfinite()
        positions += slots != self.slots
