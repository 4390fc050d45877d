"""Plans how device and host memory are divided, from checkpoint headers alone, before any weights are loaded."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import psutil
import torch

from evomerge.checkpoint.architecture import hf_config, key_shape
from evomerge.checkpoint.lora import LoraTensor
from evomerge.checkpoint.remapped_rows import RemappedRows
from evomerge.engine.prefix_tree import BLOCK
from evomerge.errors import InputError
from evomerge.merge.lazy import LazyModel, leaves, numel
from evomerge.merge.sources import Sources

GPU_CONTEXT_BYTES = 700 << 20
# Larger batches gain nothing: a GPU is already saturated, and on a CPU they no longer fit its caches.
CHUNK_TOKENS = {"cpu": 1024, "cuda": 8192}
LOGIT_ENTRIES = {"cpu": 1 << 24, "cuda": 1 << 26}
WORTH_PACKING = 24  # decode steps
PASS_TOKENS = 1 << 15
MAX_SEQUENCES = {"cpu": 256, "cuda": 512}
ACTIVATIONS_KEPT = 40  # for a layer's backward pass, as a multiple of its hidden states
MIN_CACHE_SHARE = 1 / 32  # of the device's memory; with a smaller KV cache, generation is too slow to be useful


class Workload(NamedTuple):
    """Describes what a run will ask of the engine, as far as that affects memory."""

    sequence_lengths: Sequence[int] = ()  # the maximum length, prompt included, of each generation request
    path_layers: int = 0  # the most distinct layers that a data-flow candidate can have
    statistic_bytes: float = 0  # bytes of merge statistics per model parameter
    model: LazyModel | None = None  # the one model to be run; without it, candidates are as large as the largest source
    longest_answer: int = 0  # in tokens


@dataclass(frozen=True)
class MemoryPlan:
    """Holds one worker's memory budgets, in bytes, and the batch sizes that follow from them."""

    device: torch.device
    dtype: torch.dtype  # the compute dtype
    total: int
    live: int  # the weights of one whole candidate; 0 if candidates are merged and scored a layer at a time
    largest_path: int  # a data-flow candidate's distinct layers; beyond `live`, it borrows from other budgets
    kv_cache: int  # the KV cache
    states: int  # hidden states of the candidates that are scored together
    working: int  # activations, logits, and one layer's keys and values during prefill
    in_transit: int  # streamed tensors that are being uploaded
    resident: int  # the weight cache: sources, their statistics and the best models of earlier stages
    sources: int  # the size of all sources and their statistics
    host: int  # this worker's host memory for tensors that are not resident
    expand_adapters: bool  # whether LoRA adapters are cached as full weights
    spread: bool  # generation is needed, and one candidate does not fit the device
    chunk_tokens: int  # the most tokens in one forward call of a layer
    pass_tokens: int  # the most tokens in one prefix tree
    logit_rows: int  # the most positions whose logits are computed at once
    sequences: int  # the most sequences in a decode batch
    packed: int = 0  # on a CPU, a second copy of the candidate, laid out for decoding
    longest_answer: int = 0  # in tokens

    @property
    def streamed(self) -> int:
        """Returns how many bytes of the sources do not fit on the device and are streamed from the host."""
        return max(0, self.sources - self.resident)

    @property
    def used(self) -> int:
        """Returns the sum of the budgets that a search fills."""
        candidate = self.live + self.packed + self.kv_cache
        return self.sources - self.streamed + candidate + self.working + self.states + self.in_transit

    def kv_cache_beside(self, weights: int) -> int:
        """Returns the KV cache's size next to `weights` bytes of weights, shrunk if that lets them fit."""
        left = self.live + self.kv_cache + self.resident - weights
        return (
            min(self.kv_cache, left) if weights > self.live and left >= self.total * MIN_CACHE_SHARE else self.kv_cache
        )

    def tightened(self) -> "MemoryPlan":
        """Returns the plan to try after running out of memory, with smaller caches and batches."""
        return replace(
            self,
            kv_cache=self.kv_cache * 3 // 4,
            states=self.states // 2,
            resident=min(self.resident, self.sources) * 3 // 4,
            chunk_tokens=max(BLOCK, self.chunk_tokens // 2),
            pass_tokens=max(BLOCK, self.pass_tokens // 2),
            logit_rows=max(8, self.logit_rows // 2),
            sequences=max(1, self.sequences // 2),
        )

    def describe(self) -> str:
        """Returns a summary of the plan for the log, with a warning if a layer path may not fit on the device."""
        parts = [f"sources {_size(self.sources - self.streamed)} resident"]
        if self.streamed:
            parts.append(f"{_size(self.streamed)} streamed from the host")
        if self.spread:
            parts.append("each candidate spread over all GPUs and the host, on the slower transformers backend")
        else:
            parts.append(f"one candidate {_size(self.live)}" if self.live else "candidates scored layer by layer")
        if self.packed:
            parts.append(f"{_size(self.packed)} packed for decoding")
        if self.kv_cache:
            parts.append(f"KV cache {_size(self.kv_cache)}")
        parts.append(f"working space {_size(self.working + self.states + self.in_transit)}")
        summary = f"Memory on {self.device} ({_size(self.total)}): {', '.join(parts)}."
        room = self.live + self.resident + self.kv_cache - self.kv_cache_beside(self.largest_path)
        if self.kv_cache and self.largest_path > room:
            return (
                f"{summary} A path may have {_size(self.largest_path)} of layers, and {_size(room)} fit. "
                "The rest is then streamed for every token, which is slow; `max_layers` limits it."
            )
        return summary


def plan_memory(sources: Sources, device: torch.device, limit: int | None, workload: Workload) -> MemoryPlan:
    """Returns a plan that divides the device's memory, and half of the host's free memory, for one worker."""
    total, dtype = _usable_bytes(device, limit), _arithmetic_dtype(sources.dtype, device)
    config = hf_config(sources.config)
    model = workload.model or max(sources.models.values(), key=lambda model: model.size)
    lazy_tensors = {lazy for source in sources.models.values() for _, lazy in source.items()}
    source_bytes = sum(
        numel(leaf) * leaf.dtype.itemsize for leaf in {leaf for lazy in lazy_tensors for leaf in leaves(lazy)}
    )
    source_bytes += sum(numel(lazy) * sources.dtype.itemsize for lazy in lazy_tensors if isinstance(lazy, RemappedRows))
    source_bytes += int(workload.statistic_bytes * model.size)
    expansions = sum(numel(lazy) * sources.dtype.itemsize for lazy in lazy_tensors if isinstance(lazy, LoraTensor))

    heads, width = key_shape(config)
    key_bytes, state_bytes = 2 * heads * width * dtype.itemsize, config.hidden_size * dtype.itemsize
    activation_bytes = 20 * state_bytes
    chunk_tokens = max(BLOCK, min(CHUNK_TOKENS[device.type], total // 32 // activation_bytes))
    logit_rows = max(8, min(LOGIT_ENTRIES[device.type], total // 512) // config.vocab_size)
    pass_tokens = max(BLOCK, min(PASS_TOKENS, total // 64 // state_bytes))
    largest_part = max(sum(numel(lazy) for _, lazy in part) for part in (model.ends, model.layers[0].lazy_tensors))
    largest_part *= dtype.itemsize
    working = max(chunk_tokens * activation_bytes, logit_rows * config.vocab_size * 10) + pass_tokens * key_bytes
    states = 2 * pass_tokens * state_bytes

    live = model.size * dtype.itemsize
    largest_path = LazyModel(model.ends, model.layers[:1] * workload.path_layers).size * dtype.itemsize
    in_flight = sorted(workload.sequence_lengths, reverse=True)[: MAX_SEQUENCES[device.type]]
    if device.type == "cuda":  # the CUDA graphs of the decode step have their own memory pool
        working += len(in_flight) * (activation_bytes + config.vocab_size * 10)
    kv_cache = (sum(in_flight) + BLOCK) * key_bytes * len(model.layers) if in_flight else 0
    room, in_transit = total - working - states, 0
    if live + kv_cache + source_bytes > room:
        in_transit = 2 * largest_part
        if not kv_cache:
            # Score layer by layer, so that each streamed layer is uploaded once for the whole population.
            live, in_transit, states = 0, (2 * len(sources.aligned) + 1) * largest_part, 4 * states
        room = total - working - states - in_transit
    spread = bool(kv_cache) and device.type == "cuda" and room - live < min(kv_cache, total * MIN_CACHE_SHARE)
    kv_cache = 0 if spread else min(kv_cache, max(room - live, int(total * MIN_CACHE_SHARE)))
    has_room_to_pack = 2 * live + kv_cache + source_bytes + expansions <= room
    packed = live if device.type == "cpu" and workload.longest_answer >= WORTH_PACKING and has_room_to_pack else 0
    resident = 0 if spread else max(0, room - live - kv_cache - packed)
    expand = source_bytes + expansions <= resident
    return MemoryPlan(
        device, dtype, total, live, largest_path, kv_cache, states, working, in_transit, resident,
        source_bytes + (expansions if expand else 0), psutil.virtual_memory().available // 2, expand, spread,
        chunk_tokens, pass_tokens, logit_rows, MAX_SEQUENCES[device.type], packed, workload.longest_answer,
    )  # fmt: skip


class FitPlan(NamedTuple):
    """Holds the memory that a least-squares fit needs on the device, and how it is found."""

    size: int
    borrowed: int  # from the weight cache
    offloads: bool  # each task's Gram matrices wait on the host


def plan_fit(plan: MemoryPlan, model: LazyModel, tasks: int, tokens: int, holds_the_model: bool = False) -> FitPlan:
    """Returns the memory of a fit: the hidden states of all its tokens, and the statistics of one input."""
    shapes = [lazy.shape for key, lazy in model.items() if key.layer is not None and len(lazy.shape) == 2]
    # Of a layer's widest matrix, one side is the hidden size and the other the widest input.
    width, widest = sorted(max(shapes, key=math.prod, default=(0, 0)))
    gram, layer = 4 * widest**2, LazyModel((), model.layers[:1]).size * plan.dtype.itemsize
    least = tokens * width * plan.dtype.itemsize + layer + 4 * width * widest * (tasks + 2) + 4 * gram
    free = plan.kv_cache + plan.states + (0 if holds_the_model else plan.live)
    offloads = least + 2 * (tasks - 1) * gram > free + plan.resident
    size = least + (0 if offloads else 2 * (tasks - 1) * gram)
    return FitPlan(size, min(plan.resident, max(0, size - free)), offloads)


def _usable_bytes(device: torch.device, limit: int | None) -> int:
    if device.type == "cpu":
        # Total rather than free memory, because batch sizes depend on it and results depend on batch sizes.
        return limit or int(psutil.virtual_memory().total * 0.7)
    free = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    free = free // (256 << 20) * (256 << 20)
    usable = min(free, limit or free) - GPU_CONTEXT_BYTES
    if usable <= 0:
        raise InputError(f"{device} has too little memory to work in: {_size(min(free, limit or free))}")
    return usable


def _arithmetic_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """Returns the compute dtype: float32 on a CPU without instructions for `dtype`, where it is many times faster."""
    is_supported = device.type == "cuda" or (dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported())
    return dtype if is_supported else torch.float32


def _size(count: int) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.0f} MB"
