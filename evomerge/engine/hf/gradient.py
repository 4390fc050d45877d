"""Computes the gradient with respect to merge weights and hop scales, by autograd through a whole model."""

from contextlib import ExitStack
from functools import partial

import numpy as np
import torch
from torch import Tensor

from evomerge.checkpoint.architecture import long_rope_threshold
from evomerge.engine.hf.resident_model import ResidentModel
from evomerge.engine.hf.scoring import log_probabilities, score
from evomerge.engine.hf.scoring_plan import plan_passes
from evomerge.engine.requests import Gradient, GradientRequest
from evomerge.engine.weight_cache import WeightCache
from evomerge.engine.weight_gradients import WeightGradients
from evomerge.merge import kernels
from evomerge.merge.devices import deterministic, upload
from evomerge.merge.lazy import LazyModel, MergedTensor


def compute_gradient(
    resident: ResidentModel, model: LazyModel, request: GradientRequest, weight_cache: WeightCache, learns_scales: bool
) -> Gradient:
    """Returns the gradient for the model that `resident` holds.

    Each parameter's gradient is reduced to one number for each input as soon as it is complete, and is then freed.
    """
    plan = weight_cache.plan
    merged = {
        resident.checkpoint_name(key): (key, lazy)
        for key, lazy in model.items()
        if isinstance(lazy, MergedTensor) and weight_cache.is_computed(lazy)
    }
    found = WeightGradients(weight_cache, kernels.Kernel(kernels.weight_gradient, False))

    def reduce(names: list[str], parameters: dict[str, Tensor], _: Tensor) -> None:
        grads = {name: each.grad for name, each in parameters.items() if each.grad is not None}
        if len(grads) < len(parameters):
            return
        is_converted = resident.names.target(names[0])[1]
        by_name = resident.names.revert(grads) if is_converted else dict(zip(names, grads.values(), strict=True))
        found.add({merged[name][0]: (merged[name][1], by_name[name]) for name in names if name in merged})
        for each in parameters.values():
            each.grad = None

    scales = upload(np.array([layer.scale for layer in model.layers], np.float32), plan.device).requires_grad_()
    with torch.no_grad(), resident.scaled([layer.scale for layer in model.layers]):
        value, grads = request.objective(score(resident.module, request.requests, plan.chunk_tokens // 2)[0])
    with ExitStack() as stack, torch.enable_grad(), deterministic():
        stack.callback(resident.module.zero_grad)
        stack.callback(resident.module.requires_grad_, False)
        for target, names in resident.parts.items():
            if not merged.keys().isdisjoint(names):
                for parameter in (parameters := resident.parameters_of(target)).values():
                    hook = partial(reduce, names, parameters)
                    stack.enter_context(parameter.requires_grad_().register_post_accumulate_grad_hook(hook))
        # Smaller batches than for scoring, because every layer's activations are kept.
        threshold = long_rope_threshold(resident.module.config)
        for (batch,) in plan_passes(request.requests, plan.chunk_tokens // 4, threshold, shares_prefixes=False):
            with resident.scaled(scales.unbind() if learns_scales else []):
                values, *_ = log_probabilities(resident.module, batch)
            if values.requires_grad:
                values.backward(torch.from_numpy(grads[batch.owners]).to(values))
    by_layer = np.zeros(len(scales)) if scales.grad is None else scales.grad.cpu().double().numpy()
    return Gradient(value, found.by_tensor(), by_layer)
