"""Capturing queued work as a CUDA graph."""

from collections.abc import Callable
from typing import Any

import torch


def capture(work: Callable[[], object], stream: torch.cuda.Stream, pool: Any = None) -> torch.cuda.CUDAGraph:
    """Records the work without running it. `torch.cuda.graph` would also empty the allocator's cache each time."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        graph.capture_begin(pool)
        try:
            work()
        finally:
            graph.capture_end()
    return graph
