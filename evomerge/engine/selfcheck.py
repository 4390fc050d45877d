"""The start-up check: does the fast path give the stock forward's answers for this architecture?"""

from dataclasses import replace

import numpy as np
import torch

from evomerge.checkpoint.layer_config import restacked
from evomerge.engine import stock
from evomerge.engine.decoder import Decoder
from evomerge.engine.live import Weights
from evomerge.engine.memory import MemoryPlan
from evomerge.engine.requests import Likelihood
from evomerge.engine.scoring import Scorer
from evomerge.engine.store import Store
from evomerge.errors import InputError
from evomerge.merge.library import Library
from evomerge.merge.terms import Layer, Model

TOLERANCE = 2e-3  # in a token's log-probability, in float32
_WINDOW, _LENGTH = 5, 12


def find_fault(library: Library, plan: MemoryPlan) -> str | None:
    """Compares the two on real weights: the first two layers, and the first of every other kind."""
    whole = library.models[library.output.like]
    kinds: dict[object, Layer] = {layer.origin: layer for layer in whole.layers[:2]}
    for layer in whole.layers:
        if all(layer.traits != chosen.traits for chosen in kinds.values()):
            kinds[layer.traits] = layer
    model = Model(whole.ends, tuple(layer._replace(origin=index) for index, layer in enumerate(kinds.values())))
    config = restacked(library.config, [layer.traits for layer in model.layers])
    config |= {key: _WINDOW for key in ("sliding_window", "attention_chunk_size") if config.get(key)}

    store = Store(replace(plan, dtype=torch.float32, resident=0, sources=0), library.dtype)
    naming = library.template.naming
    # Branching sequences, longer than the window: any mixing between neighbours in the pack shows.
    rng = np.random.default_rng(0)
    stem, *branches = rng.integers(min(library.config.get("vocab_size", 256), 256), size=(4, _LENGTH)).tolist()
    requests = [Likelihood((*stem[:3], *branch[:end]), 1) for branch in branches for end in range(1, _LENGTH)]
    tensors = {naming.name(key): store.tensor(term) for key, term in model.items()}
    try:
        expected, _ = stock.score(
            stock.load_stock(config, tensors, torch.float32, device_map=plan.device), requests, 1024
        )
        del tensors
        scorer = Scorer(requests, plan.pass_tokens, plan.chunk_tokens, plan.logit_rows, plan.device)
        weights = Weights(Decoder(config, naming, plan.device, torch.float32), store)
        found, _ = scorer.collect(scorer.launch(weights, [model]), 0)
    except (InputError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # an unfamiliar architecture can fail in any way
        return f"{type(error).__name__}: {next(iter(str(error).splitlines()), '')}"
    if np.allclose(found, expected, rtol=0, atol=TOLERANCE, equal_nan=True):
        return None
    return f"its log-probabilities are up to {np.abs(found - expected).max():.2g} from the stock forward's"
