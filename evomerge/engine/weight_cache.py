"""Caches weights during a search: on the device as far as the memory plan allows, and streamed beyond that."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from evomerge.checkpoint.lora import LoraTensor
from evomerge.checkpoint.tensors import StoredTensor
from evomerge.engine.memory_plan import MemoryPlan
from evomerge.engine.offload import HostMemory, Uploader
from evomerge.merge.lazy import LazyModel, LazyTensor, MergedTensor, ScaledTensor, keeps_float32, leaves, numel
from evomerge.merge.materializer import Materializer, Statistic

_MIN_IN_TRANSIT = 1 << 30

Cached = LazyTensor | Statistic


class WeightCache(Materializer):
    """Materializes lazy tensors, and caches source tensors and their merge statistics on the device or the host."""

    def __init__(self, plan: MemoryPlan, dtype: torch.dtype) -> None:
        super().__init__(plan.device, dtype, reuse=3)  # a merge that a search has repeated is likely to recur
        self.plan = plan
        self._preferred: set[LazyTensor] = set()
        self._inputs: dict[LazyTensor, None] = {}  # `_preferred` in order; unexpanded LoRA tensors as their parts
        self._resident: dict[Cached, Tensor] = {}
        self._unwanted: list[Cached] = []  # resident tensors that the next candidates are not merged from
        self._resident_bytes = self._lent_bytes = 0
        self._mapped: dict[StoredTensor, Tensor] = {}
        self._held: dict[Cached, Tensor] | None = None
        in_transit = max(plan.in_transit // 2, _MIN_IN_TRANSIT // 4) if plan.streamed else _MIN_IN_TRANSIT
        self._upload = Uploader(plan.device, in_transit) if plan.device.type == "cuda" else None
        self._clear_host()

    def prefer(self, inputs: Iterable[LazyModel]) -> None:
        """Sets the models that the next candidates are merged from, whose tensors may then evict all others."""
        lazy_tensors = dict.fromkeys(lazy for model in inputs for _, lazy in model.items())
        self._preferred, self._inputs = set(lazy_tensors), {}
        for lazy in lazy_tensors:
            low_rank = isinstance(lazy, LoraTensor) and not self.plan.expand_adapters
            self._inputs.update(dict.fromkeys(leaves(lazy) if low_rank else [lazy]))
        self._unwanted = [key for key in reversed(self._resident) if not self._is_wanted(key)]
        if not all(isinstance(key, StoredTensor) or self._is_wanted(key) for key in self._on_host):
            self._clear_host()  # a slab is freed only as a whole

    def preload(self) -> None:
        """Makes as many of the preferred tensors resident as the plan has room for."""
        for lazy in self._inputs:
            if lazy not in self._resident and self._make_room(lazy, self._bytes(lazy)):
                self.operand(lazy)

    def is_computed(self, lazy: LazyTensor) -> bool:
        """Returns whether the lazy tensor is computed per candidate, rather than being an input to the candidates."""
        return isinstance(lazy, MergedTensor | ScaledTensor) and lazy not in self._inputs

    def is_ready(self, lazy: LazyTensor) -> bool:
        """Returns whether `tensor` can return this lazy tensor's value without allocating memory."""
        return lazy in self._resident and self._resident[lazy].dtype == self.dtype == self.plan.dtype

    def tensor(self, lazy: LazyTensor) -> Tensor:
        """Returns the lazy tensor's value, rounded to the output dtype and then cast to the compute dtype."""
        value = self.build(lazy) if self.is_computed(lazy) else self.operand(lazy)
        return value.float() if keeps_float32(lazy) else value.to(self.dtype).to(self.plan.dtype)

    @contextmanager
    def keep_streamed(self) -> Iterator[None]:
        """Keeps non-resident tensors until the block ends, so that each is streamed or expanded only once."""
        self._held = {}
        try:
            yield
        finally:
            self._held = None

    @property
    def unused_bytes(self) -> int:
        """Returns how much of the budget for resident tensors is neither in use nor reserved for the sources."""
        return max(0, self.plan.resident - max(self._resident_bytes, self.plan.sources))

    def replan(self, plan: MemoryPlan) -> None:
        """Switches to another memory plan, and evicts resident tensors until they fit its budget."""
        self.plan = plan
        self._evict(list(self._resident), plan.resident)

    def lend(self, size: int, needed: Collection[LazyTensor] = ()) -> int:
        """Lends up to `size` bytes of the resident budget to a candidate until the next call, and returns how many.

        Tensors are evicted to make room, except those in `needed`.
        """
        if size:
            self._evict([key for key in self._resident if key not in needed], self.plan.resident - size)
        self._lent_bytes = min(size, self.plan.resident - self._resident_bytes)
        return self._lent_bytes

    def operand(self, lazy: LazyTensor) -> Tensor:
        """Returns an input tensor from the cache, or else reads or builds it and caches it if there is room."""
        if (tensor := self._cached(lazy)) is not None:
            return tensor
        if not isinstance(lazy, StoredTensor):
            return self._cache(lazy, self.build(lazy))
        host = self._mapped.pop(lazy) if (is_repeat := lazy in self._mapped) else lazy.read()
        stays = self._make_room(lazy, host.nbytes)
        if self._upload and not stays:
            # Pinning is slow, so a tensor is pinned only when it is streamed a second time.
            if is_repeat and (pinned := self._host.keep(host)) is not None:
                host = self._on_host[lazy] = pinned
            else:
                self._mapped[lazy] = host
        return self._from_host(lazy, host, stays)

    def _recall(self, statistic: Statistic) -> Any:
        value = super()._recall(statistic)
        return self._cached(statistic) if value is None else value

    def _remember(self, statistic: Statistic, value: Any) -> Any:
        value = super()._remember(statistic, value)
        return self._cache(statistic, value) if isinstance(value, Tensor) else value

    def _cached(self, key: Cached) -> Tensor | None:
        if (tensor := self._resident.get(key)) is not None:
            return tensor
        if self._held and (tensor := self._held.get(key)) is not None:
            return tensor
        if (host := self._on_host.get(key)) is not None:
            return self._from_host(key, host, self._make_room(key, host.nbytes))
        return None

    def _cache(self, key: Cached, tensor: Tensor) -> Tensor:
        """Caches a computed tensor on the device, or else on the host, as uploading is cheaper than recomputing."""
        stays = self._make_room(key, tensor.nbytes)
        is_worth_moving = not stays and self._is_wanted(key) and not isinstance(key, LoraTensor)
        if is_worth_moving and (host := self._host.keep(tensor)) is not None:
            self._on_host[key] = host
        return self._place(key, tensor, stays)

    def _from_host(self, key: Cached, host: Tensor, stays: bool) -> Tensor:
        return self._place(key, self._upload(host.pin_memory(), lasting=stays) if self._upload else host, stays)

    def _place(self, key: Cached, tensor: Tensor, stays: bool) -> Tensor:
        if stays:
            self._resident[key] = tensor
            self._resident_bytes += tensor.nbytes
            if not self._is_wanted(key):
                self._unwanted.append(key)
        elif self._held is not None:
            self._held[key] = tensor
        return tensor

    def _is_wanted(self, key: Cached) -> bool:
        return self._preferred.issuperset(key.inputs) if isinstance(key, Statistic) else key in self._inputs

    def _make_room(self, key: Cached, size: int) -> bool:
        """Returns whether the tensor may stay on the device. For a wanted tensor, it first evicts unwanted ones."""
        limit, is_wanted = self.plan.resident - self._lent_bytes - size, self._is_wanted(key)
        if is_wanted:
            self._evict(self._unwanted, limit)
        return (is_wanted or isinstance(key, StoredTensor)) and self._resident_bytes <= limit

    def _evict(self, keys: list[Cached], limit: int) -> None:
        """Pops keys off the list and frees their tensors until the resident bytes are within the limit."""
        while keys and self._resident_bytes > limit:
            if (tensor := self._resident.pop(keys.pop(), None)) is not None:
                self._resident_bytes -= tensor.nbytes

    def _bytes(self, lazy: LazyTensor) -> int:
        return numel(lazy) * (lazy.dtype if isinstance(lazy, StoredTensor) else self.dtype).itemsize

    def _clear_host(self) -> None:
        self._on_host: dict[Cached, Tensor] = {}
        # Uploads in flight also use pinned memory, up to twice their size.
        self._host = HostMemory(self.plan.host - 2 * self.plan.in_transit, pins=self._upload is not None)
