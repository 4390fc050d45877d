"""The stock path: whole transformers models and their own `generate`. It is slow, and serves any causal model."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, GenerationConfig

from evomerge.checkpoint.layer_config import stock_config
from evomerge.engine.memory import GPU_CONTEXT_BYTES, MemoryPlan
from evomerge.engine.requests import Answers, Batch, Completion, Generate, Likelihood, Tokens
from evomerge.engine.stopping import Stopper
from evomerge.engine.vision import Looking
from evomerge.errors import InputError


def model_class(config: Any) -> Any:
    for mapping in (MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING):
        if type(config) in mapping and (mapping is MODEL_FOR_CAUSAL_LM_MAPPING or hasattr(config, "text_config")):
            return mapping[type(config)]
    raise InputError(f"a {config.model_type} model is not a causal language model")


def load_stock(config: dict[str, Any], tensors: dict[str, Tensor], dtype: torch.dtype, **placement: Any) -> Any:
    stock = stock_config(config)
    if getattr(stock, "attn_logit_softcapping", None):
        placement["attn_implementation"] = "eager"  # SDPA cannot cap
    # On a GPU, transformers would otherwise download kernels from the Hub and run them.
    model, report = model_class(stock).from_pretrained(
        None, config=stock, state_dict=tensors, dtype=dtype, output_loading_info=True, use_kernels=False, **placement
    )
    if report["missing_keys"]:
        raise InputError(f"the checkpoints lack {min(report['missing_keys'])}, which a {stock.model_type} model needs")
    return model


def spread_placement(plan: MemoryPlan) -> dict[str, Any]:
    """accelerate fills each GPU to three quarters, which leaves room to work in, and keeps the rest on the host."""
    free = {index: torch.cuda.mem_get_info(index)[0] - GPU_CONTEXT_BYTES for index in range(torch.cuda.device_count())}
    free[plan.device.index] = plan.total - torch.cuda.memory_allocated(plan.device)
    limits = {index: size * 3 // 4 for index, size in free.items() if plan.spread or index == plan.device.index}
    return {"device_map": "auto", "max_memory": {**limits, "cpu": 1 << 60}}


def answer(model: Any, batch: Batch, stopper: Stopper, plan: MemoryPlan, looking: Looking | None) -> Answers:
    scenes = [request for request in batch.generations if request.scene]
    texts = [request for request in batch.generations if not request.scene]
    written = dict(zip(texts, generate(model, texts, stopper, plan.chunk_tokens // 2), strict=True))
    written |= zip(scenes, looking.answer(scenes) if looking else [], strict=True)
    return Answers(*score(model, batch.likelihoods, plan.chunk_tokens // 2), [written[r] for r in batch.generations])


def score(model: Any, requests: Sequence[Likelihood], batch_tokens: int) -> tuple[np.ndarray, np.ndarray]:
    sums, greedy = np.zeros(len(requests)), np.ones(len(requests), bool)
    lengths = {index: len(request.tokens) for index, request in enumerate(requests) if request.scored}
    for batch in _batches(lengths, batch_tokens):
        tokens, mask = _padded([requests[index].tokens[:-1] for index in batch], "right", model.device)
        for index, logits in zip(batch, model(tokens, attention_mask=mask, use_cache=False).logits, strict=True):
            whole, scored = requests[index]
            logits = logits[len(whole) - 1 - scored : len(whole) - 1].float().log_softmax(-1)
            targets = torch.tensor(whole[-scored:], device=logits.device)
            sums[index] = logits.gather(1, targets[:, None]).sum().item()
            greedy[index] = torch.equal(logits.argmax(-1), targets)
    return sums, greedy


def generate(model: Any, requests: Sequence[Generate], stopper: Stopper, batch_tokens: int) -> list[Completion | None]:
    model.generation_config = GenerationConfig.from_dict(stopper.generation_config | {"max_length": None})
    texts: list[Completion | None] = [None] * len(requests)

    def kind(index: int) -> str:
        return repr(requests[index]._replace(prompt=(), seed=0))

    for _, indices in groupby(sorted(range(len(requests)), key=kind), kind):
        lengths = {index: len(requests[index].prompt) + requests[index].max_tokens for index in indices}
        for batch in _batches(lengths, 8 * batch_tokens):
            for index, text in zip(batch, _generate_batch(model, [requests[i] for i in batch], stopper), strict=True):
                texts[index] = text
    return texts


def _generate_batch(model: Any, requests: list[Generate], stopper: Stopper) -> list[Completion | None]:
    prompts, mask = _padded([request.prompt for request in requests], "left", model.device)
    first, start, sound = requests[0], prompts.shape[1], [True]

    def is_over(tokens: Tensor, *_: Any, **__: Any) -> Tensor:
        over = [stopper.length_if_over(first, answer, len(answer) - 1) for answer in tokens[:, start:].tolist()]
        return torch.tensor([length is not None for length in over], device=tokens.device)

    def watch(_: Tensor, scores: Tensor) -> Tensor:
        sound[0] &= not scores.isnan().any()
        return scores if sound[0] else torch.zeros_like(scores)

    criteria: list[Callable[..., Tensor]] = [is_over]
    with torch.random.fork_rng(devices=range(torch.cuda.device_count()) if prompts.is_cuda else []):
        torch.manual_seed(first.seed)
        settings = {"pad_token_id": stopper.tokenizer.eos_token_id, **dict(first.options)}
        output = model.generate(
            prompts, attention_mask=mask, max_new_tokens=first.max_tokens, stopping_criteria=criteria,
            logits_processor=[watch], **settings,
        )  # fmt: skip
    answers = output[:, start:].tolist()
    return [stopper.completion(first, a[: stopper.length_if_over(first, a, 0)]) if sound[0] else None for a in answers]


def _batches(lengths: dict[int, int], batch_tokens: int) -> Iterator[list[int]]:
    order = sorted(lengths, key=lambda index: -lengths[index])
    while order:
        count = max(1, batch_tokens // lengths[order[0]])
        yield order[:count]
        del order[:count]


def _padded(sequences: list[Tokens], side: str, device: torch.device) -> tuple[Tensor, Tensor]:
    tokens = torch.nn.utils.rnn.pad_sequence([torch.tensor(s) for s in sequences], True, -1, side).to(device)
    return tokens.clamp_min(0), (tokens >= 0).long()
