"""Runs the prefill of a prefix tree through one or more models, a layer at a time."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from evomerge.engine.native.attention import AttentionContext
from evomerge.engine.native.weights import OnDemandWeights
from evomerge.engine.prefix_tree import Chunk
from evomerge.merge.lazy import LazyModel, LazyTensors

AroundLayer = Callable[[int, Tensor], AbstractContextManager[None]]


def prefill(
    weights: OnDemandWeights, models: Sequence[LazyModel], chunks: list[Chunk], around_layer: AroundLayer | None = None
) -> list[list[Tensor]]:
    """Returns each model's last hidden states, by chunk. Leading layers that models have in common are run once.

    `around_layer` returns a context manager to run each layer in, given the layer's depth and the memory that its keys
    and values are written to.
    """
    layerwise = weights.layerwise
    memory = torch.empty(2, chunks[-1].nodes.stop, *layerwise.key_shape, dtype=layerwise.dtype, device=layerwise.device)
    entered: dict[LazyTensors, list[Tensor]] = {}
    with weights.keep_streamed():
        for ends in dict.fromkeys(model.ends for model in models):
            entry = weights.entry(ends)
            first, calls = zip(
                *(layerwise.embed(entry, chunk.tokens, chunk.positions) for chunk in chunks), strict=True
            )
            entered[ends] = list(first)
    states = [entered[model.ends] for model in models]
    del entered, entry, first

    for depth in range(max(len(model.layers) for model in models)):
        groups: dict[tuple, list[int]] = {}
        for index, model in enumerate(models):
            if depth < len(model.layers):
                groups.setdefault((id(states[index]), model.layers[depth]), []).append(index)
        with weights.keep_streamed():
            for (_, layer), members in groups.items():
                bound = weights.layer(layer)
                with around_layer(depth, memory) if around_layer else nullcontext():
                    after = [
                        layerwise.run_layer(bound, hidden, call, AttentionContext(chunk.metadata, memory, chunk.nodes))
                        for hidden, call, chunk in zip(states[members[0]], calls, chunks, strict=True)
                    ]
                for index in members:
                    states[index] = after
    for chunk in chunks:
        chunk.metadata.gathered.clear()
    return states
