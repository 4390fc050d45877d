"""A model as plain numbers, which mean the same on any machine that has opened the same sources."""

from typing import Any
from weakref import WeakValueDictionary

from evomerge.merge.factors import Correction, Factors
from evomerge.merge.lazy import LazyLayer, LazyModel, LazyTensor, LazyTensors, MergedTensor, ScaledTensor
from evomerge.merge.sources import Sources


class ModelCodec:
    """Turns lazy models into plain values and back, for cache keys and for sending to workers."""

    def __init__(self, sources: Sources) -> None:
        # A source's tensor is known by its place and not by its file, because a cache of hub models may lie anywhere.
        models = [*sources.models.values(), *map(sources.original, sources.models)]
        self._lazy_tensors = [lazy for model in models for _, lazy in model.items()]
        self._places = {lazy: place for place, lazy in enumerate(self._lazy_tensors)}
        self.factors = WeakValueDictionary[str, Factors]()  # by fingerprint; a code names them, and does not hold them

    def encode(self, model: LazyModel) -> Any:
        """Returns the model as plain values, which are the same in every process."""
        layers = [(self._encode_all(layer.lazy_tensors), *layer[1:]) for layer in model.layers]
        return self._encode_all(model.ends), layers, model.owner

    def decode(self, code: Any) -> LazyModel:
        """Returns the model that `encode` described."""
        ends, layers, owner = code
        return LazyModel(
            self._decode_all(ends), tuple(LazyLayer(self._decode_all(t), *rest) for t, *rest in layers), owner
        )

    def _encode_all(self, lazy_tensors: LazyTensors) -> Any:
        return [(role, self._encode(lazy)) for role, lazy in lazy_tensors]

    def _decode_all(self, codes: Any) -> LazyTensors:
        return tuple((role, self._decode(code)) for role, code in codes)

    def _encode(self, lazy: LazyTensor) -> Any:
        if isinstance(lazy, MergedTensor):
            code = (
                lazy.method,
                lazy.base and self._encode(lazy.base),
                [*map(self._encode, lazy.inputs)],
                lazy.settings,
                lazy.mask_keys,
            )
            if lazy.correction is None:
                return code
            factors, *rest = lazy.correction
            self.factors[factors.fingerprint] = factors
            return *code, (factors.fingerprint, *rest)
        if isinstance(lazy, ScaledTensor):
            return self._encode(lazy.lazy), lazy.factor, lazy.offset
        return self._places[lazy]

    def _decode(self, code: Any) -> LazyTensor:
        if isinstance(code, int):
            return self._lazy_tensors[code]
        if not isinstance(code[0], str):
            return ScaledTensor(self._decode(code[0]), *code[1:])
        method, base, inputs, settings, mask_keys, *fitted = code
        corrections = [Correction(self.factors[fingerprint], *rest) for fingerprint, *rest in fitted]
        base = None if base is None else self._decode(base)
        return MergedTensor(method, base, tuple(map(self._decode, inputs)), settings, mask_keys, *corrections)
