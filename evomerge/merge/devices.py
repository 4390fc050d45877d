"""Which device to work on, and moving arrays there."""

import os

import numpy as np
import torch

from evomerge.errors import InputError, blaming


def choose_device(name: str | None) -> torch.device:
    # Without this, memory that streamed tensors of many sizes have freed lies in pieces too small to use.
    if not {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys():
        os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"
    with blaming("--device", RuntimeError):
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise InputError(f"--device must be cpu, cuda or cuda:N, not {name}")
    if (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"there is no device {name}: torch sees {torch.cuda.device_count()} GPUs")
    torch.cuda.set_device(device.index or 0)
    return torch.device("cuda", device.index or 0)


def enforce_limit(device: torch.device, usable_bytes: int) -> None:
    if device.type == "cuda":
        torch.cuda.set_per_process_memory_fraction(usable_bytes / torch.cuda.mem_get_info(device)[1], device)


def upload(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """To the device, without waiting for the work queued there."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
