"""The start-up check: does the fast path give the stock forward's answers for this architecture?"""

import gc
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch

from evomerge.checkpoint.layer_config import restacked
from evomerge.engine import stock
from evomerge.engine.decoder import Decoder
from evomerge.engine.generator import Generator
from evomerge.engine.live import LiveWeights
from evomerge.engine.memory import MemoryPlan
from evomerge.engine.requests import Generate, Likelihood
from evomerge.engine.scoring import Scorer
from evomerge.engine.stopping import Stopper
from evomerge.engine.store import Store
from evomerge.errors import InputError, first_line
from evomerge.merge.library import Library
from evomerge.merge.terms import Layer, Model

TOLERANCE = 2e-3  # in a token's log-probability, in float32
_WINDOW, _LENGTH, _STEPS = 5, 12, 6


def find_fault(library: Library, plan: MemoryPlan, stopper: Stopper, use_graphs: bool = True) -> str | None:
    """Compares the two in float32, and says how they differ. What does not fit the GPU is compared on the CPU."""
    model = layers_of_each_kind(library)
    plan = replace(plan, live=model.size * torch.float32.itemsize)
    if plan.device.type == "cuda" and 2 * plan.live + plan.working <= plan.total:  # transformers may copy it to load it
        with suppress(torch.OutOfMemoryError):
            return _compare(library, model, plan, stopper, use_graphs)
        gc.collect()
    return _compare(library, model, replace(plan, device=torch.device("cpu")), stopper, use_graphs)


def layers_of_each_kind(library: Library) -> Model:
    """Returns a short model of real weights: the first two layers, and the first of every other kind."""
    whole = library.models[library.like]
    kinds: dict[object, Layer] = {layer.origin: layer for layer in whole.layers[:2]}
    for layer in whole.layers:
        if all(layer.traits != chosen.traits for chosen in kinds.values()):
            kinds[layer.traits] = layer
    return Model(whole.ends, tuple(kinds.values()))


def _compare(library: Library, model: Model, plan: MemoryPlan, stopper: Stopper, use_graphs: bool) -> str | None:
    model = model._replace(layers=tuple(layer._replace(origin=index) for index, layer in enumerate(model.layers)))
    config = restacked(library.config, [layer.traits for layer in model.layers])
    config |= {key: _WINDOW for key in ("sliding_window", "attention_chunk_size") if config.get(key)}

    store = Store(
        replace(plan, dtype=torch.float32, resident=0, sources=0, host=0, cache=0, sequences=2), library.dtype
    )
    naming = library.template.naming
    # Branching sequences, longer than the window: any mixing between neighbours in the pack shows.
    rng = np.random.default_rng(0)
    stem, *branches = rng.integers(min(library.config.get("vocab_size", 256), 256), size=(4, _LENGTH)).tolist()
    requests = [Likelihood((*stem[:3], *branch[:end]), 1) for branch in branches for end in range(1, _LENGTH)]
    tensors = {naming.name(key): store.tensor(term) for key, term in model.items()}
    # Long enough for a GPU to capture its decoding step, and to replay it.
    prompts = [Generate((*stem[:3], *branches[0][:2]), _STEPS, (), (("do_sample", False),))] * bool(plan.cache)
    stopper = Stopper(stopper.tokenizer, {})
    try:
        reference = stock.load_stock(config, tensors, torch.float32, device_map=plan.device)
        expected, _ = stock.score(reference, requests, 1024)
        expected_texts = stock.generate(reference, prompts, stopper, 1024)
        del tensors, reference
        # The Triton kernel has a trial of its own, in the dtype that it will run in.
        weights = LiveWeights(Decoder(config, naming, plan.device, torch.float32, may_use_kernel=False), store)
        weights.load(model)
        scorer = Scorer([requests], plan)
        found, _ = scorer.collect(scorer.launch(weights, [model]), 0)
        if Generator(weights, stopper, use_graphs).begin(model, prompts)() != expected_texts:
            return "it does not generate the stock model's text"
    except (InputError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # an unfamiliar architecture can fail in any way
        return f"{type(error).__name__}: {first_line(error)}"
    if np.allclose(found, expected, rtol=0, atol=TOLERANCE, equal_nan=True):
        return None
    return f"its log-probabilities are up to {np.abs(found - expected).max():.2g} from the stock forward's"
