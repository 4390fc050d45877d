"""Faults that only a GPU would show are planted in the product, and the simulated GPU must catch each."""

import numpy as np
import pytest
import torch
from parts import engine_of, sources_of, take_fallbacks
from simulated_gpu import GpuFault
from test_engine import mixed_requests

from evomerge.engine import offload
from evomerge.engine.native import decode_runner, kv_cache
from evomerge.merge import devices


@pytest.fixture
def catches(planted, simulate):
    def check(fault, **plan):
        gpu, sources = simulate(), sources_of(planted, "a", "b")
        try:
            engine = engine_of(sources, **plan)
            engine.prefer([])
            list(engine.run(list(sources.models.values()), [mixed_requests(4)]))
        except GpuFault:
            pass
        assert any(fault in each for each in gpu.faults), gpu.faults
        gpu.faults.clear()
        take_fallbacks()

    return check


def test_a_tensor_left_on_the_host(catches, monkeypatch):
    monkeypatch.setattr(kv_cache, "upload", lambda array, _: torch.from_numpy(array))
    catches("same device")


def test_a_wait_under_capture(catches, monkeypatch):
    step = decode_runner.DecodeRunner._step

    def waiting(self, *arguments):
        step(self, *arguments)
        if torch.cuda.is_current_stream_capturing():
            self._is_finite.all().item()

    monkeypatch.setattr(decode_runner.DecodeRunner, "_step", waiting)
    catches("while a graph was being captured")


def test_a_graph_replayed_on_freed_weights(catches, monkeypatch):
    monkeypatch.setattr(decode_runner.BoundModel, "addresses", lambda _: "always the same")
    catches("memory that has been freed", resident=0)


def test_an_upload_that_the_computing_stream_does_not_wait_for(catches, monkeypatch):
    def hasty(self, pinned, lasting):
        with torch.cuda.stream(self._stream):
            return pinned.to(self._device, non_blocking=True)

    monkeypatch.setattr(offload.Uploader, "__call__", hasty)
    catches("another stream may still be writing", resident=0)


def test_a_download_read_too_early(catches, monkeypatch):
    monkeypatch.setattr(devices.HostCopy, "result", lambda self: self._copy)
    catches("without waiting for it")


def test_values_are_real_and_memory_is_counted(simulate):
    gpu = simulate(memory=1000)
    values = torch.arange(100.0, device="cuda")
    assert values.is_cuda and np.array_equal((values * 2).cpu().numpy(), np.arange(0, 200, 2))
    assert (gpu.allocated, gpu.peak) == (400, 800)
    with pytest.raises(torch.OutOfMemoryError):
        torch.zeros(200, device="cuda")
