"""Starts the evaluator of a command that runs a few models once, on one device."""

from collections.abc import Mapping
from typing import Any

from evomerge.engine.engine import start_engine
from evomerge.engine.memory_plan import Workload
from evomerge.fitness.evaluator import Baseline, Evaluator
from evomerge.merge.sources import Sources
from evomerge.runtime.clock import WorkClock
from evomerge.runtime.codec import ModelCodec
from evomerge.runtime.executor import LocalExecutor
from evomerge.runtime.launch import local_plan
from evomerge.runtime.options import Options
from evomerge.runtime.result_cache import ResultCache
from evomerge.runtime.sqlite_cache import SqliteCache


def local_evaluator(
    sources: Sources, tokenizer: Any, workload: Workload, options: Options, teachers: Mapping[str, Baseline]
) -> Evaluator:
    """Returns an evaluator that compiles nothing, and keeps its results in memory."""
    plan, cache = local_plan(sources, workload, options), SqliteCache()
    executor = LocalExecutor(start_engine(sources, tokenizer, plan, bool(options.max_memory), may_compile=False))
    executor.prefer([])  # each tensor is needed only once
    return Evaluator(ResultCache(executor, ModelCodec(sources), cache, WorkClock(), may_shard=False), cache, teachers)
