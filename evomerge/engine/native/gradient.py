"""Computes the gradient of a function of log-likelihoods with respect to merge weights and hop scales.

Each tensor's gradient is reduced to a few numbers and freed before the next layer's is computed.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from evomerge.checkpoint.tensors import TensorKey
from evomerge.engine.memory_plan import ACTIVATIONS_KEPT
from evomerge.engine.native.attention import AttentionContext
from evomerge.engine.native.layerwise_model import BoundLayer
from evomerge.engine.native.scoring import ScoringPass, gather_logprobs, sort_requests
from evomerge.engine.native.weights import OnDemandWeights
from evomerge.engine.requests import Gradient, GradientObjective, LoglikelihoodRequest
from evomerge.engine.weight_gradients import WeightGradients
from evomerge.merge import kernels
from evomerge.merge.devices import deterministic, upload
from evomerge.merge.lazy import LazyLayer, LazyModel, LazyTensor, LazyTensors, MergedTensor


class _Leaves:
    """Holds the tensors of one part of the model, with those merged for this candidate as autograd leaves."""

    def __init__(self, weights: OnDemandWeights, depth: int | None, lazy_tensors: LazyTensors) -> None:
        self.depth, self._layerwise = depth, weights.layerwise
        self.fetch: Callable[[LazyTensor], Tensor] = {lazy: weights.fetch(lazy) for _, lazy in lazy_tensors}.__getitem__
        self.merged = {
            role: t for role, t in lazy_tensors if isinstance(t, MergedTensor) and weights.weight_cache.is_computed(t)
        }
        self.tensors = {role: self.fetch(lazy).requires_grad_() for role, lazy in self.merged.items()}
        self._converted_for: int | None = None

    def bind(self, layer: LazyLayer) -> BoundLayer:
        bound = self._layerwise.bind_layer(layer, self.fetch)._replace(scale=1.0)
        if self.merged and self._layerwise.converts(layer):
            # transformers' conversions are not differentiable, so take their results' gradient and convert it back.
            self.tensors = {name: tensor.detach().requires_grad_() for name, tensor in bound.parameters.items()}
            self._converted_for, bound = bound.module, bound._replace(parameters=self.tensors)
        return bound

    def by_role(self, grads: Sequence[Tensor | None]) -> dict[str, Tensor]:
        found = {name: grad for name, grad in zip(self.tensors, grads, strict=True) if grad is not None}
        if self._converted_for is not None:
            found = self._layerwise.unbind(self._converted_for, found)
        return {role: grad for role, grad in found.items() if role in self.merged}


class _Recorded(NamedTuple):
    leaves: _Leaves
    input: Tensor
    scale: Tensor
    output: Tensor


class GradientRunner:
    """Backpropagates through a model one layer at a time, down to its merge weights and hop scales."""

    def __init__(self, weights: OnDemandWeights, compiled: bool) -> None:
        self._weights = weights
        self._weight_gradient = kernels.Kernel(kernels.weight_gradient, compiled)

    def __call__(
        self, model: LazyModel, requests: Sequence[LoglikelihoodRequest], objective: GradientObjective, spare_bytes: int
    ) -> Gradient:
        """Returns the objective's value and gradient.

        Each layer is recomputed during the backward pass, unless `spare_bytes` can hold the whole forward pass.
        """
        layerwise, plan = self._weights.layerwise, self._weights.weight_cache.plan
        order = sort_requests(requests)
        scoring = ScoringPass([requests[i] for i in order], 1 << 30, plan.logit_rows, plan.device)
        (chunk,) = scoring.chunks
        found = WeightGradients(self._weights.weight_cache, self._weight_gradient)

        def record(depth: int, layer: LazyLayer, hidden: Tensor) -> _Recorded:
            leaves, hidden = _Leaves(self._weights, depth, layer.lazy_tensors), hidden.detach().requires_grad_()
            scale = torch.full((), layer.scale, device=plan.device, requires_grad=True)
            scaled = (hidden.float() * scale).to(hidden.dtype)
            output = layerwise.run_layer(
                leaves.bind(layer), scaled, calls, AttentionContext(chunk.metadata, None, chunk.nodes)
            )
            return _Recorded(leaves, hidden, scale, output)

        def backward(leaves: _Leaves, output: Tensor, grad: Tensor, *inputs: Tensor) -> Sequence[Tensor]:
            with deterministic():
                grads = torch.autograd.grad(output, [*inputs, *leaves.tensors.values()], grad, allow_unused=True)
            by_role = leaves.by_role(grads[len(inputs) :])
            found.add({TensorKey(leaves.depth, role): (leaves.merged[role], each) for role, each in by_role.items()})
            return grads[: len(inputs)]

        with torch.enable_grad():
            ends = _Leaves(self._weights, None, model.ends)
            entered, calls = layerwise.embed(
                layerwise.bind_entry(model.ends, ends.fetch), chunk.tokens, chunk.positions
            )
            keep = (model.size * entered.itemsize + ACTIVATIONS_KEPT * entered.nbytes * len(model.layers)) < spare_bytes
            hidden, tape = entered, list[_Recorded | Tensor]()
            for depth, layer in enumerate(model.layers):
                recorded = record(depth, layer, hidden)
                tape.append(recorded if keep else hidden.detach())
                hidden = recorded.output.detach()

            exit_, hidden = layerwise.bind_exit(model.ends, ends.fetch), hidden.requires_grad_()
            *earlier, last = scoring.lookups
            parts = [
                checkpoint(gather_logprobs, layerwise, exit_, hidden, lookup, use_reentrant=False) for lookup in earlier
            ]
            log_probabilities = torch.cat([*parts, gather_logprobs(layerwise, exit_, hidden, last)], 1)[0]
            sums = np.zeros(len(requests))
            sums[order] = scoring.sum_by_request(log_probabilities)
            value, grads = objective(sums)
            grad = upload(grads[order][scoring.owners].astype(np.float32), plan.device)
            (grad,) = backward(ends, log_probabilities, grad, hidden)

            scales = []
            for depth, layer in reversed(list(enumerate(model.layers))):
                with self._weights.keep_streamed():
                    step = tape.pop()
                    recorded = step if isinstance(step, _Recorded) else record(depth, layer, step)
                    grad, scale_grad = backward(recorded.leaves, recorded.output, grad, recorded.input, recorded.scale)
                scales.append(scale_grad)
            if entered.requires_grad:
                backward(ends, entered, grad)

        return Gradient(value, found.by_tensor(), torch.stack(scales[::-1]).cpu().double().numpy())
