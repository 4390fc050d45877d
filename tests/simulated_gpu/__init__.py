"""A GPU simulated on the CPU, with real values, so that the CUDA path runs where there is no GPU.

Device tensors are CPU tensors whose storage is marked. The simulator catches tensors of two devices in one operator,
waits during a capture, graphs replayed on freed memory, streams that do not wait for each other, and downloads that are
read too early. It counts memory, launches, bytes and waits. It says nothing about speed or a GPU's rounding.
"""

import json
import os
import threading
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from functools import partial, partialmethod
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch._dynamo  # it notes torch.cuda's classes when it is imported, and must see the real ones
from torch.utils import checkpoint

from simulated_gpu.compilers import compile_function, launch_triton
from simulated_gpu.device import SHARED_MEMORY, Card, Event, Gpu, GpuFault, Stream, allocation_of
from simulated_gpu.graphs import Graph
from simulated_gpu.modes import Placement, modes

__all__ = ["SHARED_MEMORY", "Card", "GpuFault", "environment", "simulated_gpu"]


@contextmanager
def simulated_gpu(card=None):
    """Within this block, torch sees the card in this thread and in those that it starts."""
    gpu = Gpu(card or Card())
    start_thread, backward, fork_rng = (
        threading.Thread._bootstrap_inner,
        torch.autograd._engine_run_backward,
        torch.random.fork_rng,
    )

    def start_thread_with_modes(thread):
        with modes(gpu):
            start_thread(thread)

    def backward_with_modes(*args, **kwargs):  # checkpointing runs the forward pass again in here
        with Placement(gpu):
            return backward(*args, **kwargs)

    def from_numpy_on_the_host(array, from_numpy=torch.from_numpy):  # even within a backward pass on the device
        with gpu.setting(creates_on_device=False):
            return from_numpy(array)

    def record_stream(tensor, stream):
        allocation_of(tensor).recorded_streams.add(stream)

    with ExitStack() as stack:
        stack.enter_context(patch.object(torch.Tensor, "record_stream", record_stream))
        stack.enter_context(patch.multiple(torch.cuda, **_cuda_module(gpu)))
        # A CUDA build would otherwise have its optimisers ask the driver whether a graph is being captured.
        stack.enter_context(patch.object(torch.accelerator, "current_accelerator", lambda *_, **__: None))
        stack.enter_context(patch.object(torch, "from_numpy", from_numpy_on_the_host))
        stack.enter_context(patch.object(torch, "compile", partial(compile_function, gpu)))
        stack.enter_context(patch.object(torch.compiler, "is_compiling", lambda: gpu.thread.is_compiled))
        stack.enter_context(patch.object(torch.random, "fork_rng", lambda *_, **__: fork_rng(devices=[])))
        stack.enter_context(patch.object(torch.autograd, "_engine_run_backward", backward_with_modes))
        stack.enter_context(
            patch.dict(checkpoint._allowed_determinism_checks_to_fns, default=lambda saved: saved.shape)
        )
        stack.enter_context(patch.object(threading.Thread, "_bootstrap_inner", start_thread_with_modes))
        if find_spec("triton"):
            launch = partialmethod(lambda kernel, *args, **kwargs: launch_triton(gpu, kernel, *args, **kwargs))
            stack.enter_context(patch("triton.runtime.jit.JITFunction.run", launch))
        stack.enter_context(modes(gpu))
        yield gpu


def environment(card=None):
    """The variables that give the card to each Python process that inherits them, once it imports torch."""
    folder = Path(__file__).parent
    paths = [str(folder / "startup"), str(folder.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {"SIMULATED_GPU": json.dumps(asdict(card or Card())), "PYTHONPATH": os.pathsep.join(paths)}


def _cuda_module(gpu):
    card, entered = gpu.card, []
    capability = divmod(card.capability, 10)
    name = f"simulated sm_{card.capability}"

    def class_on_this_gpu(kind):  # libraries use these in annotations, so they must be classes
        return type(kind.__name__, (kind,), {"__init__": partialmethod(kind.__init__, gpu)})

    def set_device(_):
        if not gpu.thread.has_modes:  # a thread that Python did not start, such as one of Ray's
            entered.append(modes(gpu))
            entered[-1].__enter__()

    def set_fraction(fraction, device=None):
        gpu.limit = round(fraction * card.memory)

    def set_sync_debug_mode(mode):
        gpu.forbids_waiting = mode == "error"

    return {
        "is_available": lambda: True,
        "device_count": lambda: card.count,
        "current_device": lambda: 0,
        "set_device": set_device,
        "get_device_name": lambda device=None: name,
        "get_device_capability": lambda device=None: capability,
        "get_device_properties": lambda device=None: SimpleNamespace(
            name=name,
            major=capability[0],
            minor=capability[1],
            total_memory=card.memory,
            memory_clock_rate=10_000_000,
            memory_bus_width=384,
        ),
        "mem_get_info": lambda device=None: (card.memory - gpu.reserved, card.memory),
        "memory_reserved": lambda device=None: gpu.reserved,
        "memory_allocated": lambda device=None: gpu.allocated,
        "set_per_process_memory_fraction": set_fraction,
        "empty_cache": gpu.empty_cache,
        "Stream": class_on_this_gpu(Stream),
        "Event": class_on_this_gpu(Event),
        "current_stream": lambda device=None: gpu.thread.stream,
        "stream": lambda stream: gpu.setting(stream=stream),
        "synchronize": lambda device=None: gpu.wait(),
        "set_sync_debug_mode": set_sync_debug_mode,
        "CUDAGraph": class_on_this_gpu(Graph),
        "graph_pool_handle": object,
        "is_current_stream_capturing": lambda: gpu.thread.capture is not None,
    }
