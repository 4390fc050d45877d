"""Choosing and starting the executor: this process, workers on this machine, or a Ray cluster."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from importlib.util import find_spec
from typing import Any

import psutil
import torch

from evomerge.engine.engine import start_engine
from evomerge.engine.memory_plan import MemoryPlan, Workload, plan_memory
from evomerge.errors import InputError
from evomerge.merge.devices import choose_device
from evomerge.merge.sources import Sources
from evomerge.runtime.executor import Executor, LocalExecutor
from evomerge.runtime.local_workers import local_resources
from evomerge.runtime.options import Options
from evomerge.runtime.pool_executor import PoolExecutor

log = logging.getLogger(__name__)


def check_options(options: Options) -> None:
    """Refuses options that ask for devices or workers that cannot be had."""
    is_shared = options.ray_address is not None or (options.workers or 1) > 1
    if options.workers is not None and options.workers < 1:
        raise InputError("--workers must be at least 1")
    if is_shared and options.device not in (None, "cpu", "cuda"):
        raise InputError("with several workers, --device must be cpu or cuda; CUDA_VISIBLE_DEVICES chooses the GPUs")
    if options.ray_address is not None and not find_spec("ray"):
        raise InputError("--ray-address needs Ray: run `pip install 'evomerge[ray]'`")
    uses_gpus = options.ray_address is None and choose_device(options.device).type == "cuda"
    if uses_gpus and (options.workers or 1) > torch.cuda.device_count():
        raise InputError(f"--workers {options.workers} needs as many GPUs, and torch sees {torch.cuda.device_count()}")


def local_plan(sources: Sources, workload: Workload, options: Options) -> MemoryPlan:
    """Returns the memory plan for one worker on this machine."""
    return plan_memory(sources, choose_device(options.device), options.max_memory, workload)


def count_local_workers(plan: MemoryPlan, options: Options) -> int:
    """Returns how many workers this machine gets: as many as asked for, or else one for each GPU."""
    if plan.device.type == "cuda":
        return options.workers or (
            torch.cuda.device_count() if options.device in (None, "cuda") and not plan.spread else 1
        )
    count = options.workers or 1
    needed, available = count * (plan.live + plan.working), psutil.virtual_memory().total
    if count > 1 and needed > available:
        raise InputError(f"{count} workers need {needed / 1e9:.0f} GB, and there are {available / 1e9:.0f}")
    return count


@contextmanager
def launch(sources: Sources, tokenizer: Any, workload: Workload, options: Options) -> Iterator[Executor]:
    """Yields the executor that the options ask for, and stops its workers afterwards."""
    with ExitStack() as stack:
        if options.ray_address is not None:
            from evomerge.runtime.ray_workers import cluster_resources  # Ray is optional

            resources = stack.enter_context(cluster_resources(options.ray_address, options.workers, options.device))
        elif (count := count_local_workers(plan := local_plan(sources, workload, options), options)) > 1:
            resources = local_resources(count, plan.device.type)
        else:
            log.info("%s", plan.describe())
            yield LocalExecutor(start_engine(sources, tokenizer, plan, is_limited=bool(options.max_memory)))
            return
        log.info("Starting %d workers on %s, with %d threads each.", *resources[:3])
        executor = stack.enter_context(closing(PoolExecutor(sources, resources, options.max_memory, workload)))
        executor.start()
        log.info("%s", executor.plan.describe())
        yield executor
