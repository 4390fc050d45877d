"""What a candidate takes of a GPU and its host: memory, launches, bytes and waits. None of it is timed."""

import json
import math
import shutil
from dataclasses import replace

import psutil
import pytest
import tiny
import torch
from accelerate import init_empty_weights
from parts import blend_of, engine_of, is_native, resolve, run_model, sources_of
from test_engine import assert_answers_as_stock, mixed_requests, requests
from transformers import AutoModelForCausalLM, MistralConfig

from evomerge.checkpoint import location
from evomerge.engine import memory_plan
from evomerge.engine.engine import Engine
from evomerge.engine.memory_plan import Workload, plan_memory
from evomerge.engine.offload import HostMemory, Uploader
from evomerge.merge import kernels
from evomerge.merge.devices import choose_device
from evomerge.merge.saved import Hop, LayerPath
from evomerge.runtime import sharding
from evomerge.runtime.pool import WorkerPool, WorkerResources


def blends(sources, method, count):
    weights = [{"a": 0.1 + 0.1 * number, "b": 0.4} for number in range(count)]
    return [resolve(sources, blend_of(method, each)) for each in weights]


def route(sources, path):
    return resolve(sources, LayerPath(name="route", ends="a", path=[Hop(*hop) for hop in path]))


def counted(gpu, work):
    before = gpu.counts.copy()
    work()
    return gpu.counts - before


@pytest.mark.parametrize("method", ["dare_ties", "ties"])
def test_a_merge_is_one_launch_a_tensor_and_one_pass_over_the_bytes(planted, simulate, monkeypatch, method):
    monkeypatch.setitem(kernels.WORTH_COMPILING, "cuda", 0)
    monkeypatch.setattr(kernels, "_MIN_TO_TUNE_ON", 2)
    gpu, sources = simulate(), sources_of(planted, "base", "a", "b")
    live, (first, second) = engine_of(sources).backends[0]._live, blends(sources, method, 2)
    live.load(first)
    counts, layers = counted(gpu, lambda: live.load(second)), second._replace(ends=())
    assert counts["launches"] == len(list(layers.items())) and not counts["waits"] and not counts["blocking_uploads"]
    assert counts["bytes_touched"] < 1.02 * (3 + 1) * layers.size * 4  # three operands read, and one result written


@pytest.mark.parametrize("method", ["dare_ties", "ties", "della"])
def test_the_gpu_always_has_the_next_candidate_queued(planted, simulate, method):
    gpu, sources, batch = simulate(), sources_of(planted, "base", "a", "b"), [requests()[0]]
    engine, (first, *others) = engine_of(sources), blends(sources, method, 7)
    list(engine.run([first], batch))
    counts = counted(gpu, lambda: list(engine.run(others, batch)))
    assert counts["drains"] == 1 and not counts["blocking_uploads"]
    assert counts["bytes_uploaded"] < 6 * 3000  # the coefficients


def test_memory_is_flat_over_paths_that_generate(planted, simulate):
    gpu, sources, batch = simulate(), sources_of(planted, "a", "b"), [requests(4)[1]]
    paths = [[("a", 0), ("b", 1, 1 + number / 50), ("ab"[number % 2], 2)] for number in range(12)]
    reserved = [gpu.reserved for _ in engine_of(sources).run([route(sources, path) for path in paths], batch)]
    assert gpu.counts["captures"] >= 12 and len(gpu.pools) <= 2 and max(reserved[4:]) <= max(reserved[:4])


@pytest.mark.parametrize("models", [1, 9, 12])
def test_cutting_for_several_gpus_costs_one_gpu_nothing(planted, simulate, models):
    gpu, sources, asked = simulate(), sources_of(planted, "a"), mixed_requests(12)
    engine = engine_of(sources, pass_tokens=64)
    cut = sharding.ShardPlan(models, asked, engine.plan).shards
    whole = [[request for shard in cut for request in shard]]
    for _ in range(2):  # the first time captures graphs
        costs = [
            counted(gpu, lambda each=each: list(engine.run([sources.models["a"]], each)))["launches"]
            for each in (cut, whole)
        ]
    assert len(cut) > 1 and costs[0] == costs[1]


def test_the_host_runs_only_so_far_ahead_of_streamed_tensors(simulate):
    gpu = simulate()
    pinned = torch.ones(100).pin_memory()
    upload = Uploader(choose_device(None), most_bytes=2 * pinned.nbytes)
    for _ in range(10):
        upload(pinned, lasting=False).sum()
    assert gpu.counts["waits"] >= 7 and not gpu.counts["drains"]


def test_max_memory_is_enforced_and_impossible_devices_are_refused(planted, simulate, cli):
    gpu, recipe = simulate(), tiny.write_recipe(planted, "ab", ["choice"])
    cli("eval", recipe, "a", "--max-memory", "2GiB")
    assert gpu.limit == (2 << 30) - memory_plan.GPU_CONTEXT_BYTES
    assert "too little memory" in cli("check", recipe, "--max-memory", "1MB", fails=True).err
    assert "torch sees 1 GPUs" in cli("check", recipe, "--device", "cuda:1", fails=True).err
    assert "needs as many GPUs" in cli("check", recipe, "--workers", 2, fails=True).err


def test_pinned_memory_stays_within_its_budget_and_is_nearly_all_used(simulate):
    gpu, budget = simulate(), 1 << 24
    host, tensor = HostMemory(budget, pins=True), torch.ones(68_000, dtype=torch.uint8)  # just over a power of two
    kept = list(iter(lambda: (found := host.keep(tensor)) is not None and [found], False))
    assert gpu.pinned <= budget and len(kept) * tensor.nbytes > 0.95 * budget
    assert all(each.is_pinned() and torch.equal(each, tensor) for (each,) in kept)


def test_workers_on_one_host_share_its_budget(planted, monkeypatch):
    plan = plan_memory(sources_of(planted, "a"), torch.device("cpu"), None, Workload())
    hosts = iter(["first", "first", "first", "second"])
    monkeypatch.setattr(WorkerPool, "_open", lambda *_: (plan, next(hosts)))
    monkeypatch.setattr(WorkerPool, "_start_engine", lambda *_: True)
    shared, _ = WorkerPool(WorkerResources(4, "cuda", 1, None), None).start()
    assert shared.host == plan.host // 3 and plan.host <= psutil.virtual_memory().total / 2


@pytest.fixture
def two_7b_models(tmp_path, monkeypatch):
    """Their files have real headers, and holes in place of the weights."""
    config = MistralConfig(dtype="bfloat16", head_dim=128)
    with init_empty_weights():
        shapes = {
            name: list(each.shape) for name, each in AutoModelForCausalLM.from_config(config).state_dict().items()
        }
    header, end = {}, 0
    for name, shape in shapes.items():
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [end, end := end + 2 * math.prod(shape)]}
    for name in "ab":
        config.save_pretrained(tmp_path / name)
        tiny.make_tokenizer().save_pretrained(tmp_path / name)
        with (tmp_path / name / "model.safetensors").open("wb") as file:
            text = json.dumps(header).encode()
            start = file.write(len(text).to_bytes(8, "little") + text)
            for place, entry in enumerate(header.values()):  # or they would be compared to their ends
                file.seek(start + entry["data_offsets"][0])
                file.write(f"{place}{name}".encode())
            file.truncate(start + end)
    monkeypatch.setattr(location, "fingerprint_files", lambda files: f"xxh3:{files[0].parent.name * 32}")
    yield sources_of(tmp_path, "a", "b")
    shutil.rmtree(tmp_path)


def test_the_papers_paths_are_planned_on_24_gb(two_7b_models, simulate):
    simulate(memory=24 << 30)
    plan = plan_memory(two_7b_models, choose_device(None), None, Workload([1200] * 200, path_layers=64))
    assert not plan.spread and 28e9 < plan.largest_path < 29e9
    assert plan.live + plan.kv_cache + plan.resident + plan.working + plan.states + plan.in_transit <= plan.total
    assert "streamed for every token" in plan.describe()


@pytest.mark.parametrize(
    ("lengths", "tasks", "offloads"), [([], 3, False), ([300] * 500, 3, False), ([300] * 500, 12, True)]
)
def test_a_fit_is_planned_on_24_gb(two_7b_models, simulate, lengths, tasks, offloads):
    simulate(memory=24 << 30)
    plan = plan_memory(two_7b_models, choose_device(None), None, Workload(lengths))
    fit = memory_plan.plan_fit(plan, two_7b_models.models["a"], tasks, tasks << 16)
    assert fit.offloads == offloads
    assert fit.size + plan.resident - fit.borrowed + plan.working + plan.in_transit <= plan.total


def test_a_path_larger_than_the_card_generates_within_the_plan(tmp_path, simulate, monkeypatch):
    sizes = {"hidden_size": 128, "intermediate_size": 512, "layers": 8}
    models = [tiny.save(tiny.make_model(seed=seed, **sizes), tmp_path / name) for seed, name in enumerate("ab")]
    sources, asked = sources_of(tmp_path, "a", "b"), [each._replace(max_tokens=4) for each in requests(3)[1]]
    total = int(1.65 * sources.models["a"].size * 4)  # as 24 GB are to a 7B model
    gpu = simulate()
    gpu.limit = total
    monkeypatch.setattr(memory_plan, "_usable_bytes", lambda *_: total)
    plan = plan_memory(sources, choose_device(None), None, Workload([60] * 4, path_layers=16))
    path = route(sources, [(name, layer) for name in "aba" for layer in range(8)])
    answers = run_model(Engine(sources, tiny.make_tokenizer(), plan), path, asked)
    expected, other = map(tiny.load, models)
    expected.model.layers.extend([*other.model.layers, *tiny.load(models[0]).model.layers])
    expected.config.num_hidden_layers, expected.generation_config.use_cache = 24, False
    assert_answers_as_stock(answers, expected, asked)
    assert plan.largest_path > total and not gpu.counts["out_of_memory"]


def test_a_start_up_check_that_does_not_fit_the_card_runs_on_the_cpu(planted, simulate):
    sources = sources_of(planted, "a")
    gpu = simulate()
    plan = plan_memory(sources, choose_device(None), None, Workload([96]))
    assert is_native(Engine(sources, tiny.make_tokenizer(), replace(plan, total=1000))) and gpu.peak < 1000
    gpu.limit = 1000  # as if another process had taken the memory since the plan was made
    assert is_native(Engine(sources, tiny.make_tokenizer(), plan)) and gpu.counts["out_of_memory"]
