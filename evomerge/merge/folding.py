"""Folds a layer path's hop scales into the weights, so that the result runs in unmodified transformers.

A norm removes the scale of its input, so scaling the residual stream by c equals dividing by c what each later layer
adds to it.
"""

import re

from evomerge.checkpoint.architecture import ScaleFolding, scale_folding
from evomerge.merge.lazy import LazyModel, LazyTensor, ScaledTensor

# Beyond this range of the running product of scales, the norms' epsilon starts to show.
STREAM_RANGE = (0.1, 10.0)


def fold_scales(model: LazyModel, family: str) -> LazyModel:
    """Returns an equivalent model in which every hop scale is 1. `family` is the config's `model_type`."""
    if all(layer.scale == 1 for layer in model.layers):
        return model
    folding, layers, stream = scale_folding(family), [], 1.0
    for layer in model.layers:
        stream *= layer.scale
        lazy_tensors = tuple((role, _folded(role, lazy, stream, folding)) for role, lazy in layer.lazy_tensors)
        layers.append(layer._replace(lazy_tensors=lazy_tensors, scale=1.0))
    return LazyModel(model.ends, tuple(layers))


def _folded(role: str, lazy: LazyTensor, stream: float, fold: ScaleFolding) -> LazyTensor:
    if stream != 1 and re.search(fold.divide, role):
        return ScaledTensor(lazy, 1 / stream, fold.offset)
    if stream != 1 and re.search(fold.multiply, role):
        return ScaledTensor(lazy, stream, 0.0)
    return lazy
