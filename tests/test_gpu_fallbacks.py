"""When the kernel, compiling or graph capture fails on a card, the same engine goes on, and says so once."""

import numpy as np
import pytest
import tiny
import torch
from parts import blend_of, engine_of, is_native, resolve, sources_of, take_fallbacks
from test_engine import assert_answers_as_stock, mixed_requests, requests
from test_methods import InMemory

from evomerge.engine.hf.loading import load_hf_model
from evomerge.engine.native.sampler import Sampler
from evomerge.engine.requests import GradientRequest
from evomerge.merge import kernels

pytest.importorskip("triton")
NO_KERNEL, NO_COMPILING, NO_GRAPHS = "without the Triton kernel", "Running uncompiled", "without CUDA graphs"


@pytest.fixture
def steps_down(planted, caplog):
    def check(*fallbacks):
        sources, asked = sources_of(planted, "a"), mixed_requests(6)
        engine = engine_of(sources, compiled=True)
        for output in engine.run([sources.models["a"]] * 2, [asked]):
            assert_answers_as_stock(output.responses, tiny.load(planted / "a"), asked)
        assert is_native(engine) and len(take_fallbacks()) == len(fallbacks)
        assert [caplog.text.count(fallback) for fallback in fallbacks] == [1] * len(fallbacks)

    return check


def test_with_no_c_compiler_graphs_still_run(simulate, steps_down):
    gpu = simulate(has_c_compiler=False)
    steps_down(NO_KERNEL, NO_COMPILING)
    assert gpu.counts["replays"] > 20


def test_without_capture_the_kernel_and_compiled_layers_still_run(simulate, steps_down):
    gpu = simulate(can_capture=False)
    steps_down(NO_GRAPHS)
    assert gpu.counts["triton_launches"] and gpu.counts["compiled_calls"] and gpu.counts["captures"] <= 2


def test_a_kernel_that_computes_wrongly_is_not_used(simulate, steps_down, monkeypatch):
    simulate()
    monkeypatch.setattr("simulated_gpu.compilers._attention", lambda output, **_: output.zero_())
    steps_down(NO_KERNEL)


def test_graphs_that_compute_wrongly_are_not_used(simulate, steps_down, monkeypatch):
    simulate()
    monkeypatch.setattr("simulated_gpu.graphs.Graph.replay", lambda _: None)
    steps_down(NO_GRAPHS)


def test_a_decoding_step_that_waits_for_the_gpu_runs_eagerly(simulate, steps_down, monkeypatch):
    gpu, sample = simulate(), Sampler.sample
    monkeypatch.setattr(
        Sampler, "sample", lambda self, logits, *rest: (logits.sum().item(), sample(self, logits, *rest))[1]
    )
    steps_down(NO_GRAPHS)
    assert not gpu.counts["captures"]


def test_a_gradient_that_runs_out_of_memory_frees_what_it_can_and_goes_on(planted, simulate):
    gpu, sources, asked = simulate(), sources_of(planted, "base", "a", "b"), requests(6)[0]
    model, grads = resolve(sources, blend_of("task_arithmetic", {"a": 0.7, "b": 0.2})), np.ones(len(asked))
    engine, request = engine_of(sources), GradientRequest(asked, lambda sums: (sums.sum(), grads))
    expected = engine.gradient(model, request)
    gpu.limit = int(0.8 * gpu.peak)
    found = engine.gradient(model, request)
    assert gpu.counts["out_of_memory"] and found.value == expected.value and np.allclose(found.scales, expected.scales)


def test_a_card_without_bfloat16_merges_in_pieces(simulate, monkeypatch):
    arrays, settings = np.random.default_rng(0).normal(size=(4, 1 << 18)), ("dare_ties", [0.7, 0.4, 1.2], [0.6] * 3)
    expected = InMemory(arrays, torch.bfloat16, torch.device("cpu")).merge(*settings)
    monkeypatch.setitem(kernels.WORTH_COMPILING, "cuda", 0)
    monkeypatch.setitem(kernels.CHUNK, "cuda", 1 << 12)
    gpu = simulate(capability=75)
    assert torch.equal(InMemory(arrays, torch.bfloat16).merge(*settings), expected)
    assert gpu.peak < 6 * expected.nbytes  # four operands, the result, and scratch memory for one piece
    assert len(take_fallbacks()) == 1


def test_a_function_that_the_real_compiler_skips_is_not_taken_for_compiled(monkeypatch):
    def skip(*_, **__):
        raise torch._dynamo.exc.SkipFrame("BF16 is not supported")

    arrays, compile_, sizes = np.random.default_rng(0).normal(size=(3, 1 << 18)), torch.compile, []
    blend = kernels.blend
    monkeypatch.setattr(torch, "compile", lambda function, **_: compile_(function, backend=skip))
    monkeypatch.setattr(kernels, "blend", lambda *given: (result := blend(*given), sizes.append(result.numel()))[0])
    monkeypatch.setitem(kernels.WORTH_COMPILING, "cpu", 0)
    try:
        InMemory(arrays, device=torch.device("cpu")).merge("dare_linear", [1, 2], [0.5, 0.5])
    finally:
        torch._dynamo.reset()  # or it would skip the function in later tests too
    assert max(sizes) == kernels.CHUNK["cpu"] and len(take_fallbacks()) == 1


def test_transformers_fetches_no_kernel_from_the_hub(planted, simulate, monkeypatch):
    simulate()
    model = tiny.load(planted / "a")
    loaded = load_hf_model(model.config.to_dict(), model.state_dict(), torch.float32, device_map="cuda:0")
    assert loaded.device.type == "cuda" and not loaded.use_kernels
