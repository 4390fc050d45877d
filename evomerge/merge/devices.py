"""Chooses the device, and copies arrays to and from it without blocking."""

import ctypes
import os
import platform
import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from evomerge.errors import InputError, error_context

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
FREED_BYTES_KEPT = 1 << 30


def choose_device(name: str | None) -> torch.device:
    """Returns the device that `--device` names and makes it current. The default is a GPU, if there is one."""
    # Without this, streaming tensors of many sizes fragments the CUDA allocator's memory.
    if not {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys():
        os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"
    with error_context("--device", RuntimeError):
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise InputError(f"--device must be cpu, cuda or cuda:N, not {name}")
    if (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"there is no device {name}: torch sees {torch.cuda.device_count()} GPUs")
    torch.cuda.set_device(device.index or 0)
    return torch.device("cuda", device.index or 0)


def limit_gpu_memory(device: torch.device, usable_bytes: int) -> None:
    """Caps the GPU memory that torch may allocate in this process. On a CPU it does nothing."""
    if device.type == "cuda":
        torch.cuda.set_per_process_memory_fraction(usable_bytes / torch.cuda.mem_get_info(device)[1], device)


def keep_freed_memory() -> None:
    """Has glibc reuse freed blocks, because mapping each activation anew can take longer than computing it."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 128 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, FREED_BYTES_KEPT)


def upload(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Copies an array to the device, without waiting for the work queued there. On a CPU it shares the memory."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


class Timestamp:
    """Marks the moment at which the device finishes the work queued so far, without waiting for it."""

    def __init__(self, device: torch.device) -> None:
        self._time, self._event = time.perf_counter(), None
        if device.type == "cuda":
            self._event = torch.cuda.current_stream(device).record_event(torch.cuda.Event(enable_timing=True))

    def wait(self) -> None:
        """Waits for that moment, and not for any work that was queued after it."""
        if self._event:
            self._event.synchronize()

    def seconds_since(self, earlier: "Timestamp") -> float:
        """Waits for that moment, and returns how long after the earlier one it came."""
        self.wait()
        if self._event and earlier._event:
            return float(earlier._event.elapsed_time(self._event)) / 1000
        return self._time - earlier._time


class HostCopy:
    """Copies a tensor to the host once the work queued so far is done, while more work may be queued."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._copy = tensor.to("cpu", non_blocking=True)
        self._arrival = Timestamp(tensor.device)

    def result(self) -> torch.Tensor:
        """Waits for the copy, and returns it."""
        self._arrival.wait()
        return self._copy


@contextmanager
def deterministic() -> Iterator[None]:
    """Enables deterministic algorithms, because a GPU otherwise sums the gradients of shared rows in any order."""
    before = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    torch._C._set_deterministic_algorithms(torch.cuda.is_initialized(), warn_only=True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(before[0], warn_only=before[1])
