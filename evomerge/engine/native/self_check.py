"""Checks at start-up that the native backend reproduces transformers' outputs for this architecture."""

import gc
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch

from evomerge.checkpoint.architecture import WINDOW_KEYS, config_for_layers, is_causal_lm, layers_share_inputs
from evomerge.engine.hf.generation import generate
from evomerge.engine.hf.loading import load_hf_model
from evomerge.engine.hf.scoring import score
from evomerge.engine.memory_plan import MemoryPlan
from evomerge.engine.native.generation import TextGenerator
from evomerge.engine.native.layerwise_model import LayerwiseModel
from evomerge.engine.native.scoring import Scorer
from evomerge.engine.native.weights import LiveWeights
from evomerge.engine.requests import GenerateRequest, LoglikelihoodRequest
from evomerge.engine.stop_checker import StopChecker
from evomerge.engine.weight_cache import WeightCache
from evomerge.errors import first_line
from evomerge.merge.lazy import LazyLayer, LazyModel
from evomerge.merge.sources import Sources

TOLERANCE = 2e-3  # in a token's log-probability, in float32
_WINDOW, _LENGTH, _STEPS = 5, 12, 6


def compare_with_transformers(
    sources: Sources, plan: MemoryPlan, stop_checker: StopChecker, use_graphs: bool = True
) -> str | None:
    """Returns how the native backend differs from transformers on a short model in float32, or None if they agree.

    The comparison runs on the CPU if it does not fit the GPU.
    """
    if not is_causal_lm(sources.config):
        return "transformers cannot run its language model alone"
    if layers_share_inputs(sources.config):
        return "its layers share a KV cache, or have embeddings of their own"
    model = layers_of_each_kind(sources)
    plan = replace(plan, live=model.size * torch.float32.itemsize)
    if plan.device.type == "cuda" and 2 * plan.live + plan.working <= plan.total:  # transformers may copy it to load it
        with suppress(torch.OutOfMemoryError):
            return _compare(sources, model, plan, stop_checker, use_graphs)
        gc.collect()
    return _compare(sources, model, replace(plan, device=torch.device("cpu")), stop_checker, use_graphs)


def layers_of_each_kind(sources: Sources) -> LazyModel:
    """Returns a short model of real weights: the first two layers, and the first of every other kind."""
    whole = sources.models[sources.like]
    kinds: dict[object, LazyLayer] = {layer.origin: layer for layer in whole.layers[:2]}
    for layer in whole.layers:
        if all(layer.traits != chosen.traits for chosen in kinds.values()):
            kinds[layer.traits] = layer
    return LazyModel(whole.ends, tuple(kinds.values()))


def _compare(
    sources: Sources, model: LazyModel, plan: MemoryPlan, stop_checker: StopChecker, use_graphs: bool
) -> str | None:
    model = model._replace(layers=tuple(layer._replace(origin=index) for index, layer in enumerate(model.layers)))
    config = config_for_layers(sources.config, [layer.traits for layer in model.layers])
    config |= {key: _WINDOW for key in WINDOW_KEYS if config.get(key)}

    weight_cache = WeightCache(
        replace(plan, dtype=torch.float32, resident=0, sources=0, host=0, kv_cache=0, sequences=2), sources.dtype
    )
    naming = sources.template.naming
    # The sequences branch and exceed the sliding window, so that any leak between packed sequences shows.
    rng = np.random.default_rng(0)
    stem, *branches = rng.integers(min(sources.config.get("vocab_size", 256), 256), size=(4, _LENGTH)).tolist()
    requests = [LoglikelihoodRequest((*stem[:3], *branch[:end]), 1) for branch in branches for end in range(1, _LENGTH)]
    tensors = {naming.name(key): weight_cache.tensor(lazy) for key, lazy in model.items()}
    # Enough steps for a GPU to capture the decode step as a CUDA graph and replay it.
    prompt = GenerateRequest((*stem[:3], *branches[0][:2]), _STEPS, (), (("do_sample", False),))
    prompts = [prompt] if plan.kv_cache else []
    stop_checker = StopChecker(stop_checker.tokenizer, {})
    try:
        reference = load_hf_model(config, tensors, torch.float32, device_map=plan.device)
        expected, _ = score(reference, requests, 1024)
        expected_texts = generate(reference, prompts, stop_checker, 1024)
        del tensors, reference
        # The Triton kernel is checked separately, in the dtype that it will run in.
        weights = LiveWeights(
            LayerwiseModel(config, naming, plan.device, torch.float32, may_use_kernel=False), weight_cache
        )
        weights.load(model)
        scorer = Scorer([requests], plan)
        found, _ = scorer.collect(scorer.launch(weights, [model]), 0)
        if not np.allclose(found, expected, rtol=0, atol=TOLERANCE, equal_nan=True):
            return f"its log-probabilities are up to {np.abs(found - expected).max():.2g} from transformers' own"
        if TextGenerator(weights, stop_checker, use_graphs).begin(model, prompts)() != expected_texts:
            return "it does not generate the text that transformers does"
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # an unfamiliar architecture can fail in any way
        return f"{type(error).__name__}: {first_line(error)}"
    return None
