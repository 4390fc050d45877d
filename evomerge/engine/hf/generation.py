"""Generates text with a transformers model's own `generate`."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from evomerge.checkpoint.architecture import long_rope_threshold
from evomerge.engine.hf.batching import batches, padded
from evomerge.engine.requests import Completion, GenerateRequest
from evomerge.engine.stop_checker import StopChecker


def generate(
    model: Any, requests: Sequence[GenerateRequest], stop_checker: StopChecker, batch_tokens: int
) -> list[Completion | None]:
    """Returns each request's completion from `model.generate`, or None for a batch whose logits had a NaN."""
    model.generation_config = GenerationConfig.from_dict(stop_checker.generation_config | {"max_length": None})
    texts: list[Completion | None] = [None] * len(requests)

    def kind(index: int) -> str:
        return repr(requests[index]._replace(prompt=(), seed=0, draft=()))

    for _, indices in groupby(sorted(range(len(requests)), key=kind), kind):
        lengths = {index: requests[index].length for index in indices}
        for batch in batches(lengths, 8 * batch_tokens, long_rope_threshold(model.config)):
            for index, text in zip(
                batch, _generate_batch(model, [requests[i] for i in batch], stop_checker), strict=True
            ):
                texts[index] = text
    return texts


def _generate_batch(model: Any, requests: list[GenerateRequest], stop_checker: StopChecker) -> list[Completion | None]:
    prompts, mask = padded([request.prompt for request in requests], "left", model.device)
    first, start, has_nan = requests[0], prompts.shape[1], False

    def is_finished(tokens: Tensor, *_: Any, **__: Any) -> Tensor:
        lengths = [stop_checker.finished_length(first, ids, len(ids) - 1) for ids in tokens[:, start:].tolist()]
        return torch.tensor([length is not None for length in lengths], device=tokens.device)

    def replace_nan(_: Tensor, scores: Tensor) -> Tensor:
        nonlocal has_nan
        has_nan |= bool(scores.isnan().any())
        return torch.zeros_like(scores) if has_nan else scores

    criteria: list[Callable[..., Tensor]] = [is_finished]
    with torch.random.fork_rng(devices=range(torch.cuda.device_count()) if prompts.is_cuda else []):
        torch.manual_seed(first.seed)
        settings = {"pad_token_id": stop_checker.tokenizer.eos_token_id, **dict(first.options)}
        output = model.generate(
            prompts, attention_mask=mask, max_new_tokens=first.max_tokens, stopping_criteria=criteria,
            logits_processor=[replace_nan], **settings,
        )  # fmt: skip
    generated = output[:, start:].tolist()
    return [
        None if has_nan else stop_checker.completion(first, ids[: stop_checker.finished_length(first, ids, 0)])
        for ids in generated
    ]
