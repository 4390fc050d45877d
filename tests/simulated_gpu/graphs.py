"""CUDA graphs: a list of operators that refer to memory by its address, as real kernels do."""

from typing import NamedTuple

import torch

from simulated_gpu.device import GraphPool, allocation_of, storage_of, tensors_in
from simulated_gpu.modes import without_modes


class _Pointer(NamedTuple):
    address: int
    extent: int  # the bytes that were allocated there
    dtype: torch.dtype
    layout: tuple  # offset, shape and strides


class Graph:
    def __init__(self, gpu):
        self.gpu, self.is_invalid = gpu, False
        self._calls, self._undo = [], {}

    def capture_begin(self, pool=None, capture_error_mode="global"):
        gpu, pool = self.gpu, pool or object()
        if gpu.thread.stream is gpu.default_stream:
            gpu.fail("a graph must be captured on a stream of its own")
        if pool in gpu.pools and not gpu.pools[pool].graphs:
            gpu.fail("a graph pool was used again after its last graph had been freed")
        self._handle, self.memory = pool, gpu.pools.setdefault(pool, GraphPool())
        self.memory.graphs.add(self)
        gpu.thread.capture = self
        gpu.counts["captures"] += 1

    def capture_end(self):
        self.gpu.thread.capture = None
        with without_modes():  # a capture computes nothing
            for storage, before in self._undo.values():
                storage.copy_(before)
        self._undo = {}
        if self.is_invalid or not self.gpu.card.can_capture:
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")

    def pool(self):
        return self._handle

    def before(self, args, kwargs, written):
        for tensor in written:
            storage = storage_of(tensor)
            if storage.data_ptr() not in self._undo and getattr(allocation_of(tensor), "pool", None) is None:
                self._undo[storage.data_ptr()] = storage, storage.clone()
        return _mapped(_pointer, (args, kwargs), torch.Tensor)

    def after(self, function, recorded, result):
        self._calls.append((function, recorded, [storage_of(each).data_ptr() for each in tensors_in([result])]))

    def replay(self):
        gpu, computed, used = self.gpu, {}, []

        def tensor(pointer):
            storage = computed.get(pointer.address)
            if storage is None:
                storage = gpu.storages.get(pointer.address)
                if storage is None or storage.nbytes() < pointer.extent:
                    gpu.fail("a graph was replayed on memory that has been freed")
                used.append(storage.allocation)
            return torch.empty(0, dtype=pointer.dtype).set_(storage, *pointer.layout)

        with without_modes():
            for function, recorded, addresses in self._calls:
                args, kwargs = _mapped(tensor, recorded, _Pointer)
                computed.update(zip(addresses, map(storage_of, tensors_in([function(*args, **kwargs)])), strict=True))
        gpu.queue(used, [])
        gpu.counts.update(replays=1, launches=1)


def _pointer(tensor):
    if not allocation_of(tensor) or not tensor.numel():
        return tensor
    storage, layout = storage_of(tensor), (tensor.storage_offset(), tuple(tensor.shape), tensor.stride())
    return _Pointer(storage.data_ptr(), storage.nbytes(), tensor.dtype, layout)


def _mapped(change, value, kind):
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, dict):
        return {key: _mapped(change, each, kind) for key, each in value.items()}
    return type(value)([_mapped(change, each, kind) for each in value]) if type(value) in (list, tuple) else value
