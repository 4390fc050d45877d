"""The state of a simulated GPU: its memory, its streams, and what it was asked to do."""

import sys
import threading
import time
import weakref
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass

import torch

# The most shared memory that one block of threads may have, by compute capability.
SHARED_MEMORY = {75: 65_536, 80: 166_912, 86: 101_376, 89: 101_376, 90: 232_448}


@dataclass(frozen=True)
class Card:
    memory: int = 24 << 30
    capability: int = 89
    count: int = 1  # that torch reports; a process computes only on the first
    has_c_compiler: bool = True  # Triton and Inductor need one
    can_capture: bool = True
    compiles_triton: bool = False  # really build each Triton kernel for this card, which takes seconds


class GpuFault(RuntimeError):
    """A mistake that would crash a real GPU, or make it compute with the wrong bytes."""


class Stream:
    """Work is done at once, but counted, so that a use that does not wait for it can be caught."""

    def __init__(self, gpu, device=None):
        self.gpu, self.queued, self.awaited = gpu, 0, Counter()

    def wait_stream(self, other):
        self.awaited[other] = other.queued

    def record_event(self, event=None):
        event = event or Event(self.gpu)
        event.stream, event.queued, event.time = self, self.queued, time.perf_counter()
        return event

    def synchronize(self):
        self.gpu.wait(self, self.queued)


class Event:
    def __init__(self, gpu, enable_timing=False):
        self.gpu, self.has_timing = gpu, enable_timing

    def record(self, stream=None):
        (stream or self.gpu.thread.stream).record_event(self)

    def synchronize(self):
        self.gpu.wait(self.stream, self.queued, is_implicit=False)

    def elapsed_time(self, end):
        if not all(each.has_timing and self.gpu.awaited[each.stream] >= each.queued for each in (self, end)):
            self.gpu.fail("elapsed_time needs two finished events with timing")
        return 1000 * (end.time - self.time)


class GraphPool:
    """Memory for captures. It keeps its peak size, and is given back only once no graph uses it."""

    def __init__(self):
        self.graphs, self.allocated, self.reserved = weakref.WeakSet(), 0, 0


class Allocation:
    """Hangs on a CPU storage to say that it is device memory, and is freed with it."""

    def __init__(self, gpu, size, pool):
        self.gpu, self.size, self.pool = gpu, size, pool
        self.stream, self.recorded_streams = gpu.thread.stream, set()
        self.written = self.stream, 0
        self.unrecorded_use = None

    def __del__(self):
        if self.pool:
            self.pool.allocated -= self.size
        else:
            self.gpu.allocated -= self.size
        if self.unrecorded_use and self.gpu.awaited[self.unrecorded_use[0]] < self.unrecorded_use[1]:
            self.gpu.faults.append("memory was freed while another stream used it, without record_stream")


class PinnedAllocation:
    """Hangs on a CPU storage to say that it is pinned. torch rounds its size up to a power of two."""

    def __init__(self, gpu, size):
        self.gpu, self.size, self.written = gpu, 1 << max(0, size - 1).bit_length(), None
        gpu.pinned += self.size

    def __del__(self):
        self.gpu.pinned -= self.size


class _ThreadState(threading.local):
    def __init__(self, stream):
        self.stream = stream
        self.capture = None
        self.has_modes = False
        self.creates_on_device = False  # during a call that works on the device
        self.is_transfer = False
        self.is_compiled = False


class Gpu:
    def __init__(self, card):
        self.card, self.limit = card, card.memory
        self.default_stream = Stream(self)
        self.thread = _ThreadState(self.default_stream)
        self.storages = weakref.WeakValueDictionary()  # by address
        self.pools = {}
        self.awaited = Counter()  # by stream: how much of its work the host has waited for
        self.forbids_waiting = False
        self.allocated = self.peak = self.pinned = 0
        self.faults = []  # kept even if the exception is caught
        # launches, bytes_touched, bytes_uploaded, blocking_uploads, waits, drains, captures, replays, out_of_memory
        self.counts = Counter()
        self.drained_at = Counter()  # the lines that waited until the device had nothing left to do

    @property
    def reserved(self):
        return self.allocated + sum(pool.reserved for pool in list(self.pools.values()))

    def fail(self, message):
        self.faults.append(f"{message}, at {_line_of_the_product()}")
        raise GpuFault(self.faults[-1])

    def allocate(self, storage):
        capture = self.thread.capture
        # What a compiled function computes on the way stays in registers, for the most part.
        size, pool = 0 if self.thread.is_compiled else storage.nbytes(), capture and capture.memory
        growth = max(0, pool.allocated + size - pool.reserved) if pool else size
        if self.reserved + growth > self.limit and not capture:
            self.empty_cache()
        if self.reserved + growth > self.limit:
            self.counts["out_of_memory"] += 1
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes")
        if pool:
            pool.allocated, pool.reserved = pool.allocated + size, pool.reserved + growth
        else:
            self.allocated += size
        self.peak = max(self.peak, self.reserved)
        storage.allocation = Allocation(self, size, pool)
        self.storages[storage.data_ptr()] = storage

    def empty_cache(self):
        for pool in list(self.pools.values()):
            pool.reserved = pool.reserved if pool.graphs else pool.allocated

    def queue(self, reads, writes):
        """Counts one launch on the current stream, which must have waited for the other streams' writes."""
        stream = self.thread.stream
        stream.queued += 1
        for allocation in (*reads, *writes):
            writer, queued = allocation.written
            if writer is not stream and max(stream.awaited[writer], self.awaited[writer]) < queued:
                self.fail("a stream used memory that another stream may still be writing")
            if allocation.stream is not stream and stream not in allocation.recorded_streams:
                allocation.unrecorded_use = stream, stream.queued
        for allocation in writes:
            allocation.written = stream, stream.queued

    def wait(self, stream=None, queued=None, is_implicit=True):
        stream = stream or self.thread.stream
        queued = stream.queued if queued is None else queued
        if self.thread.capture:
            self.thread.capture.is_invalid = True
            self.fail("the host waited for the device while a graph was being captured")
        if self.forbids_waiting and is_implicit:
            raise RuntimeError("called a synchronizing CUDA operation")
        if queued > self.awaited[stream]:
            self.awaited[stream] = queued
            self.counts["waits"] += 1
            if queued == stream.queued:
                self.counts["drains"] += 1
                self.drained_at[_line_of_the_product()] += 1

    @contextmanager
    def setting(self, **changes):
        """Changes this thread's state for the length of a block."""
        state = self.thread.__dict__
        before = {name: state[name] for name in changes}
        state.update(changes)
        try:
            yield
        finally:
            state.update(before)


def storage_of(tensor):
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return None if tensor.layout == torch.sparse_csr else tensor.untyped_storage()  # only the CPU's path has those


def allocation_of(tensor):
    """Returns None for a tensor on the host."""
    return getattr(storage_of(tensor), "allocation", None)


def pinning_of(tensor):
    return getattr(storage_of(tensor), "pinning", None)


def tensors_in(values):
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found


def _line_of_the_product():
    frame = sys._getframe()
    while frame and not frame.f_globals.get("__name__", "").startswith("evomerge."):
        frame = frame.f_back
    return f"{frame.f_globals['__name__']}:{frame.f_lineno}" if frame else "a line outside evomerge"
