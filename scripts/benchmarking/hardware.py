"""What this machine can do at best, and the least time that some work can therefore take."""

import os
import platform
import subprocess
import sys
import time
from functools import cache
from pathlib import Path

import torch

from evomerge.commands.prepare import prepare
from evomerge.engine.prefix_tree import common_prefix_lengths
from evomerge.engine.requests import GenerateRequest
from evomerge.merge.lazy import numel
from evomerge.recipe.loading import open_recipe
from evomerge.runtime.options import Options


@cache
def describe(device):
    if device == "cuda":
        # In a process of its own, or this one would keep some of the GPU's memory.
        command = [sys.executable, "-c", "import torch; print(torch.cuda.get_device_name())"]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    info = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    names = [line.partition(":")[2].strip() for line in info.splitlines() if line.startswith("model name")]
    return f"{names[0] if names else platform.processor()}, {os.cpu_count()} cores"


def fastest_dtype(device):
    """A CPU without instructions for bfloat16 is several times faster in float32."""
    return torch.bfloat16 if device == "cuda" or torch.cpu._is_avx512_bf16_supported() else torch.float32


def timed(work, device, repeats):
    """The quickest of a few runs."""
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        work()
        if device == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    return min(times)


def ceilings(device, is_rough=False):
    """Bytes moved and floating-point operations, per second."""
    side = 256 if is_rough else 8192 if device == "cuda" else 1536
    matrix = torch.randn(side, side, device=device, dtype=fastest_dtype(device))
    source, target = torch.ones(2, 1 << (20 if is_rough else 28), device=device, dtype=torch.bfloat16)
    copying, multiplying = timed(lambda: target.copy_(source), device, 5), timed(lambda: matrix @ matrix.T, device, 5)
    return 2 * source.nbytes / copying, 2 * side**3 / multiplying


def floors(recipe, bandwidth, flops):
    """For a merge, and for the scoring: one pass over the weights, and one over the distinct tokens.

    The latter is None where answers end at lengths that cannot be known beforehand.
    """
    prepared = prepare(open_recipe(recipe).validated(), Options(device="cpu"))
    sources = prepared.plan.sources
    model, config = sources.models[sources.like], sources.config
    merging = (len(sources.models) + 1) * 2 * model.size / bandwidth
    body = sum(numel(lazy) for key, lazy in model.items() if key.layer is not None)
    head = config["vocab_size"] * config["hidden_size"]
    requests = [r for task in prepared.plan.tasks for d in task.documents for each in d.requests() for r in each]
    generations = [request for request in requests if isinstance(request, GenerateRequest)]
    if any(dict(request.options)["do_sample"] for request in generations):
        return merging, None
    sequences = sorted(r.prompt[:-1] if isinstance(r, GenerateRequest) else r.tokens[:-1] for r in requests)
    seconds = 2 * body * (sum(map(len, sequences)) - sum(common_prefix_lengths(sequences))) / flops
    token_bytes = 4 * len(model.layers) * config["num_key_value_heads"] * config["head_dim"]
    for step in range(max((request.max_tokens for request in generations), default=0)):
        lengths = [len(request.prompt) + step for request in generations if step < request.max_tokens]
        seconds += 2 * (body + head) * max(len(lengths) / flops, 1 / bandwidth) + sum(lengths) * token_bytes / bandwidth
    return merging, seconds
