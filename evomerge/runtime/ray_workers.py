"""Workers as actors on a Ray cluster."""

import logging
import math
import os
import socket
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

import ray
import torch

from evomerge.errors import InputError, error_context
from evomerge.runtime.pool import WorkerResources
from evomerge.runtime.worker import Reply, Worker

_SECONDS_TO_CONNECT = 10


class _Actor(Worker):
    @ray.method(concurrency_group="heartbeat")
    def heartbeat(self) -> int:
        return super().heartbeat()


class RayWorker:
    """Starts a worker as an actor with so many CPUs and GPUs, and passes calls to it."""

    def __init__(self, cpus: float, gpus: int) -> None:
        options = {"scheduling_strategy": "SPREAD", "concurrency_groups": {"heartbeat": 1}}
        self._actor = ray.remote(num_cpus=cpus, num_gpus=gpus, **options)(_Actor).remote()
        self._beat: Future[int] | None = None

    def submit(self, method: str, *arguments: Any) -> Future[Reply]:
        """Starts a call, and returns at once. The future fails if the actor dies."""
        return self._actor.call.remote(method, *arguments).future()

    def heartbeat(self) -> int | None:
        """Returns the worker's latest heartbeat, or None if it has not yet answered."""
        self._beat = beat = self._beat or self._actor.heartbeat.remote().future()
        if not beat.done():
            return None
        self._beat = None
        return None if beat.exception() else beat.result()

    def kill(self) -> None:
        """Ends the actor."""
        ray.kill(self._actor)


@contextmanager
def cluster_resources(address: str, count: int | None, device: str | None) -> Iterator[WorkerResources]:
    """Joins a cluster, and yields by default a worker for each free GPU or, with no GPUs, for each node."""
    with error_context(f"cannot join Ray at {address}", OSError, ValueError, RuntimeError, ray.exceptions.RayError):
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
        cpus, gpus = (0, 1) if device == "cuda" else (min(threads, cores), 0)
        yield WorkerResources(count, device, threads, lambda _: RayWorker(cpus, gpus))
    finally:
        ray.shutdown()
