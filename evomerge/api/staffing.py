"""Who does a search's work: this process, workers on this machine, or a cluster."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib.util import find_spec

import psutil
import torch

from evomerge.api.options import Options
from evomerge.api.preparing import Prepared
from evomerge.engine.crew import Crew
from evomerge.engine.engine import start_engine
from evomerge.engine.memory import MemoryPlan, plan_memory
from evomerge.errors import InputError
from evomerge.merge.devices import choose_device
from evomerge.workers.cluster import Seats, on_a_cluster, on_this_machine

log = logging.getLogger(__name__)

_INSTALL = "run `pip install 'evomerge[ray]'`"


def check_options(options: Options) -> None:
    is_shared = options.ray_address is not None or (options.workers or 1) > 1
    if options.workers is not None and options.workers < 1:
        raise InputError("--workers must be at least 1")
    if is_shared and options.device not in (None, "cpu", "cuda"):
        raise InputError("with several workers, --device must be cpu or cuda; CUDA_VISIBLE_DEVICES chooses the GPUs")
    if is_shared and not find_spec("ray"):
        raise InputError(f"--workers and --ray-address need Ray: {_INSTALL}")
    uses_gpus = options.ray_address is None and choose_device(options.device).type == "cuda"
    if uses_gpus and (options.workers or 1) > torch.cuda.device_count():
        raise InputError(f"--workers {options.workers} needs as many GPUs, and torch sees {torch.cuda.device_count()}")


def local_plan(prepared: Prepared, options: Options) -> MemoryPlan:
    return plan_memory(prepared.library, choose_device(options.device), options.max_memory, prepared.workload())


def local_workers(plan: MemoryPlan, options: Options) -> int:
    if plan.device.type == "cpu":
        count, has = options.workers or 1, psutil.virtual_memory().total
        if count > 1 and count * (plan.live + plan.working) > has:
            raise InputError(
                f"{count} workers need {count * (plan.live + plan.working) / 1e9:.0f} GB, and there are {has / 1e9:.0f}"
            )
        return count
    count = options.workers or (
        torch.cuda.device_count() if options.device in (None, "cuda") and not plan.spread else 1
    )
    if count > 1 and not find_spec("ray"):
        log.warning("Using one of %d GPUs. For all of them, %s.", count, _INSTALL)
        return 1
    return count


@contextmanager
def staffed(prepared: Prepared, options: Options) -> Iterator[Crew]:
    seating: AbstractContextManager[Seats]
    if options.ray_address is not None:
        seating = on_a_cluster(options.ray_address, options.workers, options.device)
    elif (count := local_workers(plan := local_plan(prepared, options), options)) > 1:
        seating = on_this_machine(count, plan.device.type)
    else:
        log.info("%s", plan.describe())
        yield start_engine(prepared.library, prepared.tokenizer, plan, is_limited=bool(options.max_memory))
        return
    with seating as seats:
        from evomerge.workers.crew import hired  # it imports Ray, which is optional

        log.info("Starting %d workers on %s, with %d threads each.", seats.workers, seats.device, seats.threads)
        with hired(prepared.library, seats, options.max_memory, prepared.workload()) as crew:
            log.info("%s", crew.plan.describe())
            yield crew
