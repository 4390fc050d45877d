"""Starting or joining Ray, and deciding how many workers it gets."""

import logging
import math
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple
from unittest.mock import patch

import torch

from evomerge.errors import InputError, blaming

# The first makes Ray's servers listen on loopback alone.
_PRIVATE = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
_SECONDS_TO_CONNECT = 10
_OBJECT_STORE_BYTES = 512 << 20  # only tokens and scores pass through it


class Seats(NamedTuple):
    workers: int
    device: str
    threads: int  # of each worker
    cpus: float  # that Ray reserves for each


@contextmanager
def on_this_machine(count: int, device: str) -> Iterator[Seats]:
    import ray
    from ray._private import ray_constants

    threads = torch.get_num_threads()
    with patch.dict(os.environ, _PRIVATE), patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False):  # read at import
        if ray.is_initialized():
            raise InputError("this process is connected to Ray already; call ray.shutdown() first")
        try:
            ray.init(
                address="local", _node_ip_address="127.0.0.1", include_dashboard=False, num_cpus=0,
                num_gpus=count if device == "cuda" else 0, object_store_memory=_OBJECT_STORE_BYTES,
                logging_level=logging.ERROR, log_to_driver=False,
            )  # fmt: skip
            yield Seats(count, device, threads if "OMP_NUM_THREADS" in os.environ else max(1, threads // count), 0)
        finally:
            ray.shutdown()


@contextmanager
def on_a_cluster(address: str, count: int | None, device: str | None) -> Iterator[Seats]:
    """By default a worker for each GPU that is free, or with none, for each node."""
    import ray

    with blaming(f"cannot join Ray at {address}", OSError, ValueError, RuntimeError, ray.exceptions.RayError):
        if ":" in address and "://" not in address:  # Ray itself would keep trying for minutes
            host, _, port = address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), _SECONDS_TO_CONNECT).close()
        ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False)
    try:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
        device = device or ("cuda" if any(node.get("GPU") for node in nodes) else "cpu")
        nodes = [node for node in nodes if device == "cpu" or node.get("GPU")]
        free = int(ray.available_resources().get("GPU" if device == "cuda" else "CPU", 0))
        count = count or (free if device == "cuda" else len(nodes))
        if not 0 < count <= free:
            raise InputError(
                f"the cluster at {address} has {free} free {'GPUs' if device == 'cuda' else 'CPUs'}, too few"
            )
        cores = min(
            node["CPU"] / (node["GPU"] if device == "cuda" else math.ceil(count / len(nodes))) for node in nodes
        )
        threads = torch.get_num_threads() if "OMP_NUM_THREADS" in os.environ else max(1, int(cores))
        yield Seats(count, device, threads, 0 if device == "cuda" else min(threads, cores))
    finally:
        ray.shutdown()
