"""The gradient of a function of log-likelihoods, with respect to a merge's weights and hop scales.

Each tensor's gradient is reduced to a few numbers and freed before the next layer's is computed.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from evomerge.checkpoint.tensors import Key
from evomerge.engine.attention import Attention
from evomerge.engine.decoder import BoundLayer
from evomerge.engine.live import Weights
from evomerge.engine.requests import Likelihood
from evomerge.engine.scoring import ScoringPass, read, sort_requests
from evomerge.merge import kernels
from evomerge.merge.devices import upload
from evomerge.merge.terms import Blended, Layer, Model, Term, Terms

# From each request's log-likelihood to the objective's value, and its slope along each.
Objective = Callable[[np.ndarray], tuple[float, np.ndarray]]


class Gradient(NamedTuple):
    value: float
    weights: dict[Key, np.ndarray]  # for each blended tensor, one entry per input
    scales: np.ndarray  # for each layer


class _Leaves:
    """The tensors of one part of the model; the candidate's own blends take a gradient."""

    def __init__(self, weights: Weights, depth: int | None, terms: Terms) -> None:
        self.depth, self._decoder = depth, weights.decoder
        self.fetch: Callable[[Term], Tensor] = {term: weights.fetch(term) for _, term in terms}.__getitem__
        self.blends = {role: t for role, t in terms if isinstance(t, Blended) and weights.store.is_computed(t)}
        self.tensors = {role: self.fetch(term).requires_grad_() for role, term in self.blends.items()}
        self._converted_for: int | None = None

    def bind(self, layer: Layer) -> BoundLayer:
        bound = self._decoder.bind_layer(layer, self.fetch)._replace(scale=1.0)
        if self.blends and self._decoder.converts(layer):
            # transformers' conversions pass no gradient on, so it is taken of their results and converted back.
            self.tensors = {name: tensor.detach().requires_grad_() for name, tensor in bound.parameters.items()}
            self._converted_for, bound = bound.module, bound._replace(parameters=self.tensors)
        return bound

    def by_role(self, slopes: Sequence[Tensor | None]) -> dict[str, Tensor]:
        found = {name: slope for name, slope in zip(self.tensors, slopes, strict=True) if slope is not None}
        if self._converted_for is not None:
            found = self._decoder.unbind(self._converted_for, found)
        return {role: slope for role, slope in found.items() if role in self.blends}


class _Recorded(NamedTuple):
    leaves: _Leaves
    input: Tensor
    scale: Tensor
    output: Tensor


class Differentiator:
    def __init__(self, weights: Weights, compiled: bool) -> None:
        self._weights = weights
        self._reduce = kernels.Kernel(kernels.weight_gradient, compiled)

    def __call__(
        self, model: Model, requests: Sequence[Likelihood], objective: Objective, spare_bytes: int
    ) -> Gradient:
        """Layers are run a second time on the way back, unless `spare_bytes` can hold the whole forward pass."""
        decoder, plan = self._weights.decoder, self._weights.store.plan
        order = sort_requests(requests)
        scoring = ScoringPass([requests[i] for i in order], 1 << 30, plan.logit_rows, plan.device)
        (chunk,) = scoring.chunks
        found: dict[Key, Tensor] = {}

        def record(depth: int, layer: Layer, hidden: Tensor) -> _Recorded:
            leaves, hidden = _Leaves(self._weights, depth, layer.terms), hidden.detach().requires_grad_()
            scale = torch.full((), layer.scale, device=plan.device, requires_grad=True)
            scaled = (hidden.float() * scale).to(hidden.dtype)
            output = decoder.run_layer(leaves.bind(layer), scaled, calls, Attention(chunk.view, None, chunk.nodes))
            return _Recorded(leaves, hidden, scale, output)

        def back(leaves: _Leaves, output: Tensor, slope: Tensor, *inputs: Tensor) -> Sequence[Tensor]:
            with _repeatable():
                slopes = torch.autograd.grad(output, [*inputs, *leaves.tensors.values()], slope, allow_unused=True)
            by_role = leaves.by_role(slopes[len(inputs) :])
            with torch.no_grad():
                jobs = [(leaves.blends[role], tensor_slope.contiguous()) for role, tensor_slope in by_role.items()]
                for role, parts in zip(by_role, self._weights.store.run(self._reduce, jobs), strict=True):
                    key = Key(leaves.depth, role)
                    found[key] = found.get(key, 0) + torch.stack(parts).sum(0)
            return slopes[: len(inputs)]

        with torch.enable_grad():
            ends = _Leaves(self._weights, None, model.ends)
            entered, calls = decoder.enter(decoder.bind_entry(model.ends, ends.fetch), chunk.tokens, chunk.positions)
            keep = (model.size * entered.itemsize + 40 * entered.nbytes * len(model.layers)) < spare_bytes
            hidden, tape = entered, list[_Recorded | Tensor]()
            for depth, layer in enumerate(model.layers):
                recorded = record(depth, layer, hidden)
                tape.append(recorded if keep else hidden.detach())
                hidden = recorded.output.detach()

            exit_, hidden = decoder.bind_exit(model.ends, ends.fetch), hidden.requires_grad_()
            *earlier, last = scoring.readings
            parts = [checkpoint(read, decoder, exit_, hidden, reading, use_reentrant=False) for reading in earlier]
            log_probabilities = torch.cat([*parts, read(decoder, exit_, hidden, last)], 1)[0]
            sums = np.zeros(len(requests))
            sums[order] = scoring.sum_by_request(log_probabilities)
            value, slopes = objective(sums)
            slope = upload(slopes[order][scoring.owners].astype(np.float32), plan.device)
            (slope,) = back(ends, log_probabilities, slope, hidden)

            scales = []
            for depth, layer in reversed(list(enumerate(model.layers))):
                with self._weights.together():
                    step = tape.pop()
                    recorded = step if isinstance(step, _Recorded) else record(depth, layer, step)
                    slope, scale_slope = back(recorded.leaves, recorded.output, slope, recorded.input, recorded.scale)
                scales.append(scale_slope)
            if entered.requires_grad:
                back(ends, entered, slope)

        by_tensor = {key: slopes.cpu().double().numpy() for key, slopes in found.items()}
        return Gradient(value, by_tensor, torch.stack(scales[::-1]).cpu().double().numpy())


@contextmanager
def _repeatable() -> Iterator[None]:
    """A GPU otherwise adds up the gradients of shared rows in any order."""
    before = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    torch._C._set_deterministic_algorithms(torch.cuda.is_initialized(), warn_only=True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(before[0], warn_only=before[1])
