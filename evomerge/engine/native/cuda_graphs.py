"""Captures the decode step as CUDA graphs, and replays them."""

import warnings
from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import suppress

import torch

from evomerge.logs import announce_fallback

_STEPS_WORTH_A_GRAPH = 6
WITHOUT_GRAPHS = "Decoding without CUDA graphs, which is slower"


class CudaGraphs:
    """Keeps a CUDA graph for each frequently used batch size, for as long as the tensors keep their addresses."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        self._is_capturable: bool | None = None
        self.clear()

    def clear(self) -> None:
        """Drops every graph, so that their memory can be freed."""
        self._addresses: Hashable = None
        self._captured, self._steps = dict[int, torch.cuda.CUDAGraph](), Counter[int]()
        # All graphs share this one's memory pool. torch cannot reuse a pool once its last graph is gone.
        self._latest: torch.cuda.CUDAGraph | None = None

    def use(self, addresses: Hashable) -> None:
        """Drops the graphs that were captured for other addresses."""
        if addresses != self._addresses:
            self._addresses, self._captured, self._steps = addresses, {}, Counter()

    def run(self, size: int, step: Callable[[], None]) -> None:
        """Runs one decode step for a batch of this size, by replaying its graph if there is one."""
        if size in self._captured:
            return self._captured[size].replay()
        self._steps[size] += 1
        if self._is_capturable is None and self._steps[size] > 1:  # the first step may compile, which synchronizes
            return self._run_checking_for_sync(step)
        step()
        if self._is_capturable and (self._steps[size] >= _STEPS_WORTH_A_GRAPH or not self._captured):
            try:
                self._captured[size] = self._latest = self._capture(step)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:  # a capture computes nothing, so nothing is lost
                self._give_up(error)

    def _run_checking_for_sync(self, step: Callable[[], None]) -> None:
        """Runs the step, and disables CUDA graphs if it synchronizes with the device, as MoE routing does."""
        with warnings.catch_warnings(action="ignore"):  # torch warns that this mode is a prototype
            torch.cuda.set_sync_debug_mode("error")
        try:
            step()
            self._is_capturable = True
        except RuntimeError as error:
            if "synchronizing" not in str(error):
                raise
            self._give_up("this model's decoding step waits for the GPU")
        finally:
            torch.cuda.set_sync_debug_mode("default")
        if not self._is_capturable:
            step()

    def _capture(self, step: Callable[[], None]) -> torch.cuda.CUDAGraph:
        if self._latest is None:
            torch.cuda.empty_cache()  # torch cannot free earlier pools during a capture
        graph, pool = torch.cuda.CUDAGraph(), self._latest.pool() if self._latest else torch.cuda.graph_pool_handle()
        with torch.cuda.stream(self._stream):  # `torch.cuda.graph` would empty the allocator's cache each time
            try:
                graph.capture_begin(pool)
                try:
                    step()
                finally:
                    graph.capture_end()
            except BaseException:
                _leave_failed_capture(self._device, pool)
                raise
        return graph

    def _give_up(self, cause: BaseException | str) -> None:
        self._is_capturable = False
        self.clear()
        announce_fallback(WITHOUT_GRAPHS, cause)


def _leave_failed_capture(device: torch.device, pool: tuple[int, int]) -> None:
    """Takes the allocator and the random generator out of capture mode, for which torch 2.11 has no public API."""
    with suppress(RuntimeError, AttributeError):
        torch._C._cuda_endAllocateToPool(device.index, pool)
    with suppress(RuntimeError, IndexError):
        generator = torch.cuda.default_generators[device.index]
        generator.graphsafe_set_state(generator.clone_state())
