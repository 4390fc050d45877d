"""Where tensors live during a search: resident as far as the plan allows, and streamed beyond that."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import psutil
import torch
from torch import Tensor

from evomerge.checkpoint.adapter import Adapted
from evomerge.checkpoint.tensors import Stored
from evomerge.engine.memory import MemoryPlan, leaves
from evomerge.engine.streaming import Uploader
from evomerge.merge.builder import Builder
from evomerge.merge.terms import Blended, Model, Scaled, Term, entries

_LEAST_IN_TRANSIT = 1 << 30


class Store(Builder):
    def __init__(self, plan: MemoryPlan, dtype: torch.dtype) -> None:
        super().__init__(plan.device, dtype, reuse=3)  # a search that has begun to repeat a merge goes on doing so
        self.plan = plan
        self._inputs: set[Term] = set()
        self._resident: dict[Term, Tensor] = {}
        self._resident_bytes = 0
        self._on_host: dict[Term, Tensor] = {}
        self._spare_host_bytes = psutil.virtual_memory().available // 2
        self._held: dict[Term, Tensor] | None = None
        in_transit = max(plan.in_transit // 2, _LEAST_IN_TRANSIT // 4) if plan.streamed else _LEAST_IN_TRANSIT
        self._upload = Uploader(plan.device, in_transit) if plan.device.type == "cuda" else None

    def prefer(self, inputs: Iterable[Model]) -> None:
        """Names the models that the coming candidates are made from: their tensors displace all others."""
        self._inputs = set()
        for term in {term for model in inputs for _, term in model.items()}:
            low_rank = isinstance(term, Adapted) and not self.plan.expand_adapters
            self._inputs.update(leaves(term) if low_rank else [term])
        self._on_host = {t: x for t, x in self._on_host.items() if isinstance(t, Stored) or t in self._inputs}

    def is_computed(self, term: Term) -> bool:
        """Whether the term is a candidate's own, and not one of the things that candidates are made from."""
        return isinstance(term, Blended | Scaled) and term not in self._inputs

    def tensor(self, term: Term) -> Tensor:
        """The term's value as the engine computes with it."""
        value = self.build(term) if self.is_computed(term) else self.operand(term)
        return value.to(self.dtype).to(self.plan.dtype)

    @contextmanager
    def holding(self) -> Iterator[None]:
        """Within this block, what is not resident is streamed or expanded only once."""
        self._held = {}
        try:
            yield
        finally:
            self._held = None

    @property
    def unused_bytes(self) -> int:
        return max(0, self.plan.resident - max(self._resident_bytes, self.plan.sources))

    def replan(self, plan: MemoryPlan) -> None:
        self.plan = plan
        while self._resident_bytes > plan.resident:
            self._resident_bytes -= self._resident.popitem()[1].nbytes

    def operand(self, term: Term) -> Tensor:
        if (tensor := self._resident.get(term)) is not None:
            return tensor
        if self._held and (tensor := self._held.get(term)) is not None:
            return tensor
        if isinstance(term, Stored) or term in self._on_host:
            stays = self._reserve(term)
            tensor = self._from_host(term, stays)
        else:
            tensor = self.build(term)
            stays = self._reserve(term)
            if not stays and term in self._inputs and not isinstance(term, Adapted):
                self._on_host[term] = tensor.cpu()  # moving an earlier winner is cheaper than merging it again
        if stays:
            self._resident[term] = tensor
            self._resident_bytes += tensor.nbytes
        elif self._held is not None:
            self._held[term] = tensor
        return tensor

    def _has_room_for(self, statistic: Tensor) -> bool:
        self._spare_host_bytes -= statistic.nbytes
        return self._spare_host_bytes >= 0

    def _reserve(self, term: Term) -> bool:
        """Whether the term may stay, after making room for it if it is preferred."""
        size = entries(term) * (term.dtype if isinstance(term, Stored) else self.dtype).itemsize
        if term in self._inputs and self._resident_bytes + size > self.plan.resident:
            for other in [other for other in self._resident if other not in self._inputs]:
                self._resident_bytes -= self._resident.pop(other).nbytes
                if self._resident_bytes + size <= self.plan.resident:
                    break
        worth_keeping = term in self._inputs or isinstance(term, Stored)
        return worth_keeping and self._resident_bytes + size <= self.plan.resident

    def _from_host(self, term: Term, stays: bool) -> Tensor:
        host = self._on_host.get(term)
        if host is None:
            assert isinstance(term, Stored)
            host = term.read()
        if self._upload is None:
            return host
        pinned = host.pin_memory()
        if not stays:
            # Pinning is slow, so a tensor earns it by being streamed a second time.
            pin = pinned is not host and term in self._on_host and host.nbytes <= self._spare_host_bytes
            self._spare_host_bytes -= pin * host.nbytes
            self._on_host[term] = pinned if pin else host
        return self._upload(pinned, lasting=stays)
