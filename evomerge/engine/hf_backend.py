"""Implements the transformers backend, which runs whole models. It is slow, but supports any causal model."""

import time
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, GenerationConfig

from evomerge.checkpoint.architecture import hf_config, needs_eager_attention
from evomerge.checkpoint.source import Source
from evomerge.engine.memory_plan import GPU_CONTEXT_BYTES, MemoryPlan
from evomerge.engine.requests import (
    Completion,
    GenerateRequest,
    Gradient,
    GradientRequest,
    LoglikelihoodRequest,
    ModelOutput,
    RequestsByKind,
    Response,
    Shards,
    Tokens,
    as_loglikelihoods,
)
from evomerge.engine.stop_checker import StopChecker
from evomerge.engine.vlm_runner import VLMRunner
from evomerge.engine.weight_cache import WeightCache
from evomerge.errors import InputError
from evomerge.merge.lazy import LazyModel
from evomerge.merge.sources import Sources


class TransformersBackend:
    """Loads each model whole, as transformers would from its files, and runs it with transformers' own code."""

    supports_gradients = False

    def __init__(self, sources: Sources, tokenizer: Any, weight_cache: WeightCache) -> None:
        self._sources, self._weight_cache = sources, weight_cache
        # Keyed by the source whose tokenizer a model uses; None stands for the merged model's tokenizer.
        self._stop_checkers: dict[str | None, StopChecker] = {
            None: StopChecker(tokenizer, sources.template.generation_config)
        }

    def supports(self, models: Sequence[LazyModel], shards: Shards) -> bool:
        """Returns True, because this backend is the fallback for everything."""
        return True

    @torch.no_grad()
    def run(self, models: Sequence[LazyModel], shards: Shards) -> Iterator[ModelOutput]:
        """Yields each model's output in turn."""
        for model in models:
            began = time.perf_counter()
            yield ModelOutput(self._respond(model, RequestsByKind(shards)), time.perf_counter() - began)

    def gradient(self, model: LazyModel, request: GradientRequest, saves_memory: bool) -> Gradient:
        """Raises `NotImplementedError`, because this backend does not support gradients."""
        raise NotImplementedError

    def release(self) -> None:
        """Does nothing, because no model is kept between calls."""

    def _respond(self, model: LazyModel, requests: RequestsByKind) -> list[Response]:
        template, batch_tokens = self._sources.template_for(model), self._weight_cache.plan.chunk_tokens // 2
        if model.owner not in self._stop_checkers:
            self._stop_checkers[model.owner] = StopChecker(template.tokenizer(), template.generation_config)
        prompts = requests.shards_of(GenerateRequest)
        has_images = any(request.multimodal for shard in prompts for request in shard)
        loaded = self._load(model, template if has_images else template._replace(vlm=None))
        vlm_runner = VLMRunner(loaded, template.aux_files) if has_images else None
        completions: list[Completion | None] = []
        for shard in prompts:
            with_images, texts = ([each for each in shard if bool(each.multimodal) == kind] for kind in (True, False))
            by_request = dict(
                zip(texts, generate(loaded, texts, self._stop_checkers[model.owner], batch_tokens), strict=True)
            )
            by_request |= zip(with_images, vlm_runner.answer(with_images) if vlm_runner else [], strict=True)
            completions += [by_request[request] for request in shard]
        scored = (
            as_loglikelihoods(*score(loaded, shard, batch_tokens)) for shard in requests.shards_of(LoglikelihoodRequest)
        )
        return requests.in_order({LoglikelihoodRequest: [*chain.from_iterable(scored)], GenerateRequest: completions})

    def _load(self, model: LazyModel, template: Source) -> Any:
        plan = self._weight_cache.plan
        is_spread = plan.device.type == "cuda" and (plan.spread or model.size * plan.dtype.itemsize > plan.live)
        placement = spread_placement(plan) if is_spread else {"device_map": plan.device}
        load_device = torch.device("cpu") if is_spread else plan.device
        folded = dict(self._sources.folded(model).items())
        config, named = template.whole(folded)
        tensors = {name: self._weight_cache.tensor(lazy).to(load_device) for name, lazy in named.items()}
        return load_hf_model(config, tensors, plan.dtype, **placement)


def model_class(config: Any) -> Any:
    """Returns the transformers class for a config: a vision-language model, or else a causal language model."""
    for mapping in (MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING):
        if type(config) in mapping and (mapping is MODEL_FOR_CAUSAL_LM_MAPPING or hasattr(config, "text_config")):
            return mapping[type(config)]
    raise InputError(f"a {config.model_type} model is not a causal language model")


def load_hf_model(config: dict[str, Any], tensors: dict[str, Tensor], dtype: torch.dtype, **placement: Any) -> Any:
    """Returns a transformers model loaded from a config and a state dict. Raises if a weight is missing."""
    model_config = hf_config(config)
    if needs_eager_attention(model_config):
        placement["attn_implementation"] = "eager"
    # On a GPU, transformers would otherwise download kernels from the Hub and run them.
    model, report = model_class(model_config).from_pretrained(
        None,
        config=model_config,
        state_dict=tensors,
        dtype=dtype,
        output_loading_info=True,
        use_kernels=False,
        **placement,
    )
    if report["missing_keys"]:
        missing = min(report["missing_keys"])
        raise InputError(f"the checkpoints lack {missing}, which a {model_config.model_type} model needs")
    return model


def spread_placement(plan: MemoryPlan) -> dict[str, Any]:
    """Returns the `from_pretrained` arguments with which accelerate spreads a model over GPUs and the host.

    Each GPU is filled to three quarters, which leaves room for activations, and the rest is offloaded to the host.
    """
    free = {index: torch.cuda.mem_get_info(index)[0] - GPU_CONTEXT_BYTES for index in range(torch.cuda.device_count())}
    free[plan.device.index] = plan.total - torch.cuda.memory_allocated(plan.device)
    limits = {index: size * 3 // 4 for index, size in free.items() if plan.spread or index == plan.device.index}
    return {"device_map": "auto", "max_memory": {**limits, "cpu": 1 << 60}}


def score(model: Any, requests: Sequence[LoglikelihoodRequest], batch_tokens: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns each request's log-likelihood and whether its scored tokens are all greedy, using padded batches."""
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


def generate(
    model: Any, requests: Sequence[GenerateRequest], stop_checker: StopChecker, batch_tokens: int
) -> list[Completion | None]:
    """Returns each request's completion from `model.generate`, or None for a batch whose logits had a NaN."""
    model.generation_config = GenerationConfig.from_dict(stop_checker.generation_config | {"max_length": None})
    texts: list[Completion | None] = [None] * len(requests)

    def kind(index: int) -> str:
        return repr(requests[index]._replace(prompt=(), seed=0))

    for _, indices in groupby(sorted(range(len(requests)), key=kind), kind):
        lengths = {index: len(requests[index].prompt) + requests[index].max_tokens for index in indices}
        for batch in _batches(lengths, 8 * batch_tokens):
            for index, text in zip(
                batch, _generate_batch(model, [requests[i] for i in batch], stop_checker), strict=True
            ):
                texts[index] = text
    return texts


def _generate_batch(model: Any, requests: list[GenerateRequest], stop_checker: StopChecker) -> list[Completion | None]:
    prompts, mask = _padded([request.prompt for request in requests], "left", model.device)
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


def _batches(lengths: dict[int, int], batch_tokens: int) -> Iterator[list[int]]:
    order = sorted(lengths, key=lambda index: -lengths[index])
    while order:
        count = max(1, batch_tokens // lengths[order[0]])
        yield order[:count]
        del order[:count]


def _padded(sequences: list[Tokens], side: str, device: torch.device) -> tuple[Tensor, Tensor]:
    tokens = torch.nn.utils.rnn.pad_sequence([torch.tensor(s) for s in sequences], True, -1, side).to(device)
    return tokens.clamp_min(0), (tokens >= 0).long()
