"""One decoding step for a batch, wholly on the device, and its replay as a CUDA graph."""

import logging
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from evomerge.engine.attention import Attention
from evomerge.engine.choosing import Chooser
from evomerge.engine.decoder import BoundLayer, Decoder, Parameters
from evomerge.engine.packing import KEY_STEP, View
from evomerge.merge.devices import upload

log = logging.getLogger(__name__)

_GRAPH_SIZES = (8, 32, 64, 128, 192, 256, 384, 512)
_STEPS_WORTH_A_GRAPH = 6


class Bound(NamedTuple):
    """A whole model, ready to run."""

    entry: Parameters
    layers: list[BoundLayer]
    exit: Parameters
    memory: Tensor
    chooser: Chooser

    def addresses(self) -> Hashable:
        """All that a captured graph has baked in."""
        parts = (self.entry, self.exit, *(layer.parameters for layer in self.layers), {"": self.memory})
        pointers = tuple(tensor.data_ptr() for part in parts for tensor in part.values())
        return pointers, tuple((layer.module, layer.scale) for layer in self.layers), self.memory.shape, self.chooser


class Stepper:
    """Holds, by slot, the sequences in flight. The last slot is padding, and never advances."""

    def __init__(self, decoder: Decoder, slots: int, length: int) -> None:
        self.slots, self.length = slots, length
        self._decoder, device = decoder, decoder.device
        self._tokens = torch.zeros(slots + 1, length, dtype=torch.long, device=device)
        self._rows = torch.zeros(slots + 1, length, dtype=torch.int32, device=device)
        self._uniform = torch.zeros(slots + 1, length, device=device)
        self._sound = torch.zeros(slots + 1, dtype=torch.bool, device=device)
        self._batch = torch.zeros(2, self._padded(slots), dtype=torch.long, device=device)  # slots and positions
        self._graphs = _Graphs(device) if device.type == "cuda" else None

    def place(
        self, slots: list[int], tokens: list[list[int]], rows: list[np.ndarray], uniform: list[np.ndarray]
    ) -> None:
        where = upload(np.array(slots), self._decoder.device)

        def fill(table: Tensor, values: Sequence[ArrayLike], dtype: type) -> None:
            filled: np.ndarray = np.zeros((len(slots), self.length), dtype)
            for line, given in zip(filled, values, strict=True):
                line[: np.size(given)] = given
            table[where] = upload(filled, table.device)

        fill(self._tokens, tokens, np.int64)
        fill(self._rows, rows, np.int32)
        fill(self._uniform, uniform, np.float32)

    def use(self, model: Bound) -> None:
        self._model = model
        if self._graphs:
            self._graphs.use(model.addresses())

    def let_go(self) -> None:
        """Of the model, whose tensors may be needed for other things."""
        del self._model

    def advance(self, slots: np.ndarray, positions: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Takes a step for each column of new cache `rows`. Returns the tokens, and who has met no NaN."""
        device, count, steps = self._decoder.device, *rows.shape
        size = self._padded(count)
        batch = np.array([[self.slots], [0]]).repeat(size, 1)
        batch[:, :count] = slots, positions
        self._batch[:, :size] = upload(batch, device)
        lines, columns = upload(slots[:, None], device), upload(positions[:, None] + np.arange(steps), device)
        self._rows[lines, columns] = upload(rows.astype(np.int32), device)
        self._sound.fill_(True)
        for step in range(steps):
            if self._graphs:
                self._graphs.run(size, lambda: self._step(size, self.length))
            else:
                self._step(size, ((int(positions.max()) + step) // KEY_STEP + 1) * KEY_STEP)
        return self._tokens[lines, columns + 1].cpu().numpy(), self._sound[lines[:, 0]].cpu().numpy()

    def _padded(self, count: int) -> int:
        if self._decoder.device.type == "cuda":
            return next(size for size in _GRAPH_SIZES if size >= count)
        return count + -count % (2 if count <= 32 else 8)

    def _step(self, size: int, longest: int) -> None:
        decoder, model = self._decoder, self._model
        slots, positions = self._batch[0, :size], self._batch[1, :size]
        hidden, calls = decoder.enter(model.entry, self._tokens[slots, positions], positions.clone())
        view, rows = View(self._rows[slots, :longest], (positions + 1).int()), self._rows[slots, positions].long()
        for layer, memory in zip(model.layers, model.memory, strict=True):
            hidden = decoder.run_layer(layer, hidden, calls, Attention(view, memory, rows))
        logits = decoder.leave(model.exit, hidden[0])
        chosen = model.chooser.choose(logits, self._tokens, slots, positions, self._uniform[slots, positions])
        self._tokens[slots, positions + 1] = chosen
        self._sound[slots] &= logits.amax(-1).isfinite()
        positions += slots != self.slots


class _Graphs:
    """A graph for each batch size that is used often, for as long as the weights stay at their addresses."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._addresses: Hashable = None
        self._capturable: bool | None = None

    def use(self, addresses: Hashable) -> None:
        if addresses != self._addresses:
            self._addresses, self._pool = addresses, torch.cuda.graph_pool_handle()
            self._captured, self._steps = dict[int, torch.cuda.CUDAGraph](), dict[int, int]()

    def run(self, size: int, step: Callable[[], None]) -> None:
        if size in self._captured:
            return self._captured[size].replay()
        self._steps[size] = self._steps.get(size, 0) + 1
        if self._capturable is None and self._steps[size] > 1:  # the first step may have compiled, which waits
            return self._try_without_waiting(step)
        step()
        if self._capturable and (self._steps[size] >= _STEPS_WORTH_A_GRAPH or not self._captured):
            self._capture(size, step)

    def _try_without_waiting(self, step: Callable[[], None]) -> None:
        """A step that waits for the device, as routing among experts does, cannot be captured."""
        with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
            torch.cuda.set_sync_debug_mode("error")
        try:
            step()
            self._capturable = True
        except RuntimeError as error:
            if "synchronizing" not in str(error):
                raise
            self._capturable = False
        finally:
            torch.cuda.set_sync_debug_mode("default")
        if not self._capturable:
            log.info("This model's decoding step cannot be captured as a CUDA graph, so it runs eagerly.")
            step()

    def _capture(self, size: int, step: Callable[[], None]) -> None:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._stream):  # `torch.cuda.graph` would also empty the allocator's cache each time
            graph.capture_begin(self._pool)
            try:
                step()
            finally:
                graph.capture_end()
        self._captured[size] = graph
