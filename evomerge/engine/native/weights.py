"""Provides a candidate's weights on the device, either on demand or from buffers that candidates reuse."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from evomerge.checkpoint.tensors import TensorKey
from evomerge.engine.native.layerwise_model import BoundLayer, LayerwiseModel, Parameters
from evomerge.engine.weight_cache import WeightCache
from evomerge.merge.lazy import LazyLayer, LazyModel, LazyTensor, LazyTensors, MergedTensor, keeps_float32, numel


class OnDemandWeights:
    """Fetches the weights of each part of a model from the weight cache at the moment that they are needed."""

    def __init__(self, layerwise: LayerwiseModel, weight_cache: WeightCache) -> None:
        self.layerwise, self.weight_cache = layerwise, weight_cache

    def fetch(self, lazy: LazyTensor) -> Tensor:
        """Returns the lazy tensor's value on the device, in the compute dtype."""
        return self.weight_cache.tensor(lazy)

    def entry(self, ends: LazyTensors) -> Parameters:
        """Returns the parameters needed before the first layer, such as the embeddings."""
        return self.layerwise.bind_entry(ends, self.fetch)

    def layer(self, layer: LazyLayer) -> BoundLayer:
        """Returns a layer with its weights on the device, ready to run."""
        return self.layerwise.bind_layer(layer, self.fetch)

    def exit(self, ends: LazyTensors) -> Parameters:
        """Returns the parameters needed after the last layer, such as the final norm and the LM head."""
        return self.layerwise.bind_exit(ends, self.fetch)

    @contextmanager
    def keep_streamed(self) -> Iterator[None]:
        """Keeps non-resident source tensors until the block ends, so that several models share one upload."""
        with self.weight_cache.keep_streamed():
            yield


class _Buffer(NamedTuple):
    lazy: LazyTensor
    tensor: Tensor


class LiveWeights(OnDemandWeights):
    """Holds the last loaded model on the device, or as many of its layers as fit; the rest are fetched on demand.

    Merged tensors are written to buffers that keep their addresses from one candidate to the next.
    """

    def __init__(self, layerwise: LayerwiseModel, weight_cache: WeightCache) -> None:
        super().__init__(layerwise, weight_cache)
        self._buffers: dict[TensorKey, _Buffer] = {}
        self._tensors: dict[LazyTensor, Tensor] = {}
        self._layers: dict[LazyLayer, BoundLayer] = {}
        self._left_out: set[LazyTensors] = set()

    def load(self, model: LazyModel, spare_bytes: int = 0) -> None:
        """Merges or fetches the model's tensors. It may use `spare_bytes` beyond the plan's `live` budget."""
        self._tensors, self._layers, weight_cache = {}, {}, self.weight_cache
        converts = any(self.layerwise.converts(layer) for layer in (model.layers[0], model.layers[-1]))
        self._left_out = self._layers_that_do_not_fit(model, weight_cache.plan.live + spare_bytes, converts)
        # Binding a layer that needs conversion copies its tensors, so the originals are not held too.
        held = {None, *(index for index, layer in enumerate(model.layers) if self.holds(layer) and not converts)}
        lazy_tensors = {key: lazy for key, lazy in model.items() if key.layer in held}
        buffered = weight_cache.dtype == weight_cache.plan.dtype
        merged = {
            key: t
            for key, t in lazy_tensors.items()
            if buffered and isinstance(t, MergedTensor) and weight_cache.is_computed(t) and not keeps_float32(t)
        }
        self._buffers = {
            k: old for k, old in self._buffers.items() if k in merged and old.lazy.shape == merged[k].shape
        }
        stale = []
        for key, lazy in merged.items():
            old = self._buffers.pop(key, None)
            if lazy in self._tensors:  # a path runs this layer twice
                continue
            tensor = (
                old.tensor if old else torch.empty(lazy.shape, dtype=weight_cache.dtype, device=weight_cache.device)
            )
            if old is None or old.lazy != lazy:
                stale.append((lazy, tensor))
            self._buffers[key], self._tensors[lazy] = _Buffer(lazy, tensor), tensor
        weight_cache.blend_into(stale)
        for other in (lazy for key, lazy in lazy_tensors.items() if key not in merged):
            self._tensors[other] = self.fetch(other)

    def holds(self, layer: LazyLayer) -> bool:
        """Returns whether the layer's tensors stay at their addresses until the next model is loaded."""
        return not self._left_out or layer.lazy_tensors not in self._left_out

    def release(self) -> None:
        """Drops the loaded model, and gives back the memory that it borrowed from the weight cache."""
        self._buffers, self._tensors, self._layers, self._left_out = {}, {}, {}, set()
        self.weight_cache.lend(0)

    def fetch(self, lazy: LazyTensor) -> Tensor:
        return self._tensors[lazy] if lazy in self._tensors else self.weight_cache.tensor(lazy)

    def layer(self, layer: LazyLayer) -> BoundLayer:
        if not self.holds(layer):
            return super().layer(layer)
        if (unscaled := layer._replace(scale=1.0)) not in self._layers:
            self._layers[unscaled] = super().layer(unscaled)
        return self._layers[unscaled]._replace(scale=layer.scale)

    def _layers_that_do_not_fit(self, model: LazyModel, room: int, converts: bool) -> set[LazyTensors]:
        """Returns the layers to fetch on demand.

        A layer path through several models may need more than `room`, and then first borrows from the weight cache.
        """
        weight_cache, itemsize = self.weight_cache, self.weight_cache.plan.dtype.itemsize
        weight_cache.lend(0)
        if model.size * itemsize <= room:
            return set()
        seen: set[LazyTensor] = set()
        costs: dict[LazyTensors, int] = {}
        for part in dict.fromkeys((model.ends, *(layer.lazy_tensors for layer in model.layers))):
            copied = {lazy for _, lazy in part if converts or not (lazy in seen or weight_cache.is_ready(lazy))}
            costs[part] = sum(map(numel, copied)) * itemsize
            seen.update(lazy for _, lazy in part)
        room += weight_cache.lend(max(0, sum(costs.values()) - room), seen) - costs.pop(model.ends)
        left_out = set()
        for part, cost in costs.items():
            if cost > max(0, room):
                left_out.add(part)
            else:
                room -= cost
        return left_out
