"""Timing mergekit and lm-eval, warm and in memory, which is the best that either can do."""

import time
from functools import cache

import lm_eval
import torch
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from transformers import AutoConfig

from benchmarking.hardware import fastest_dtype, timed


def merge_seconds(config, device, repeats):
    import mergekit.plan
    from mergekit.architecture import get_architecture_info
    from mergekit.config import MergeConfiguration
    from mergekit.graph import Executor
    from mergekit.io.tasks import LoaderCache
    from mergekit.options import MergeOptions

    # mergekit 0.1.5 cannot plan in memory under current pydantic unless this class skips validation.
    mergekit.plan.ReturnTensor = getattr(mergekit.plan.ReturnTensor, "model_construct", mergekit.plan.ReturnTensor)
    config, options = MergeConfiguration.model_validate(config), MergeOptions(device=device, quiet=True, random_seed=0)
    LoaderCache().setup(options)
    architecture = get_architecture_info(config, options)
    model_config = AutoConfig.from_pretrained(config.models[0].model.model.path)

    def merge():
        tasks = mergekit.plan.MergePlanner(config, architecture, options, model_config).plan_in_memory()
        for _ in Executor(tasks, math_device=device, storage_device=device).run(quiet=True):
            pass

    return timed(merge, device, repeats)


def score_seconds(model, task_path, tasks, batch_size, device, repeats):
    scorer, manager = _model(model, device), TaskManager(include_path=str(task_path), include_defaults=False)
    scorer.batch_size_per_gpu = batch_size

    def score():
        lm_eval.simple_evaluate(scorer, tasks=tasks, task_manager=manager, log_samples=False, bootstrap_iters=0)

    began = time.perf_counter()
    seconds = timed(score, device, 1)
    is_slow = time.perf_counter() - began > 30  # then warming up is too small a part to be worth another run
    torch.cuda.empty_cache()
    return seconds if is_slow or repeats == 1 else min(seconds, timed(score, device, repeats - 1))


@cache
def _model(path, device):
    return HFLM(str(path), device=device, dtype=fastest_dtype(device))
