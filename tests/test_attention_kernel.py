"""The Triton kernel's values, on a GPU or in Triton's interpreter, and its size on each generation of cards."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from parts import take_fallbacks
from simulated_gpu import SHARED_MEMORY

from evomerge.engine.native import attention
from evomerge.engine.native.attention_gathered import attend_gathered
from evomerge.engine.prefix_tree import BLOCK, AttentionMetadata, PrefixTree
from evomerge.merge.devices import choose_device

triton = pytest.importorskip("triton")
from evomerge.engine.native import attention_kernel  # noqa: E402

TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
EVERY_TILING = sorted({tiles for row_bytes in (256, 512, 1024) for tiles in attention_kernel.tilings(row_bytes)})


CAN_RUN = torch.cuda.is_available() or "TRITON_INTERPRET" in os.environ


def views(device):
    """A tree whose first tokens are known and whose lists pass 256 keys, and a decoding step over scattered rows."""
    rng = np.random.default_rng(0)
    tree = PrefixTree([(0,) * 290, (0,) * 270 + (1,) * 50, (0,) * 3 + (2,) * 20], known=240)
    (chunk,) = tree.chunks(4 * BLOCK, device)
    rows, counts = rng.integers(tree.padded_size, size=(3, 304), dtype=np.int32), np.array([300, 1, 65], np.int32)
    decoding = AttentionMetadata(torch.tensor(rows, device=device), torch.tensor(counts, device=device))
    return {"tree": (chunk.metadata, len(chunk.tokens), tree.padded_size), "decoding": (decoding, 3, tree.padded_size)}


def plain_attention(metadata, query, key, value, scale, window, softcap, sinks):
    """One query at a time, in float64."""
    query, key, value = (tensor.cpu().double() for tensor in (query, key, value))
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
    outputs = []
    for index, own in enumerate(query):
        if metadata.ends is None:
            seen = metadata.rows[index, : metadata.counts[index]].tolist()
        else:
            node = metadata.first + index
            seen = [row for row, end in enumerate(metadata.ends.tolist()) if row <= node < end]
        seen = seen[-window:]
        scores = torch.einsum("hw,khw->hk", own, key[seen]) * scale
        scores = softcap * (scores / softcap).tanh() if softcap else scores
        total = scores.exp().sum(-1) + (0 if sinks is None else sinks.cpu().double().exp())
        outputs.append(torch.einsum("hk,khw->hw", scores.exp() / total[:, None], value[seen]))
    return torch.stack(outputs)


@pytest.mark.skipif(CAN_RUN, reason="the kernel runs in this process")
def test_the_kernel_in_the_interpreter():
    """The interpreter patches Triton for good, so it gets a process of its own."""
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "match_the_formula"]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout


@pytest.mark.gpu
@pytest.mark.skipif(not CAN_RUN, reason="it runs in the test above")
@pytest.mark.parametrize("kind", ["tree", "decoding"])
@pytest.mark.parametrize(
    ("tiles", "dtype", "width", "window", "softcap"),
    [(tiles, torch.float32, 16, 0, 0.0) for tiles in EVERY_TILING]
    + [(EVERY_TILING[-1], dtype, 24, 37, 3.0) for dtype in TOLERANCES],
)
def test_the_kernel_and_the_gathered_attention_match_the_formula(kind, tiles, dtype, width, window, softcap):
    device = choose_device(None)
    if dtype == torch.bfloat16 and not (device.type == "cuda" and torch.cuda.get_device_capability()[0] >= 8):
        pytest.skip("neither the interpreter nor an old card has bfloat16")
    (metadata, tokens, rows), generator = views(device)[kind], torch.Generator().manual_seed(0)
    query, key, value = (
        torch.randn(count, heads, width, generator=generator).to(device, dtype)
        for count, heads in ((tokens, 4), (rows, 2), (rows, 2))
    )
    sinks = None
    if window:  # these cases also have sinks, and rows that are wider than their keys
        sinks = torch.tensor([-1.0, 3.0, 0.5, 5.0]).to(device, dtype)
        key, value = (torch.cat([each, each + 1], 1)[:, :2] for each in (key, value))
    arguments = metadata, query, key, value, 0.3, window, softcap, sinks
    for found in (attention_kernel.attend_triton(tiles, *arguments), attend_gathered(*arguments)):
        torch.testing.assert_close(found.cpu().double(), plain_attention(*arguments), rtol=0, atol=TOLERANCES[dtype])


@pytest.mark.parametrize("seed", range(4))
def test_a_cpu_attends_over_long_branching_texts_as_the_formula_does(seed):
    rng, window = np.random.default_rng(seed), 100 * (seed % 2)
    sequences = sorted((0,) * rng.integers(200, 330) + (n,) * rng.integers(1, 120) for n in range(1, 5))
    tree = PrefixTree(sequences, known=int(rng.integers(90)))
    key, value, query = torch.randn(3, tree.padded_size, 2, 8, generator=torch.Generator().manual_seed(seed))
    for chunk in tree.chunks(7 * BLOCK, torch.device("cpu")):
        arguments = chunk.metadata, query[chunk.nodes], key[:, :1], value[:, :1], 0.3, window, 0.0, None
        torch.testing.assert_close(attend_gathered(*arguments).double(), plain_attention(*arguments), rtol=0, atol=1e-5)


def chosen_attention(dtype, width, is_tree):
    return attention._gpu_attention(choose_device(None), dtype, (8, 2, width), is_tree, 0, 0.0)


@pytest.mark.parametrize("width", [64, 96, 128, 256])
@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_the_kernel_builds_within_each_cards_shared_memory(simulate, capability, width):
    gpu = simulate(capability=capability, compiles_triton=True)
    for is_tree in (True, False):
        dtype = torch.bfloat16 if capability >= 80 else torch.float16
        assert chosen_attention(dtype, width, is_tree) is not attend_gathered
    assert gpu.counts["triton_builds"] >= 2


@pytest.mark.parametrize("capability", [75, 89])
def test_the_widest_heads_fit_in_float32_too(simulate, capability):
    simulate(capability=capability, compiles_triton=True)
    assert chosen_attention(torch.float32, 256, is_tree=True) is not attend_gathered


@pytest.mark.parametrize("is_tree", [True, False])
@pytest.mark.parametrize(("width", "has_sinks"), [(64, True), (512, False)], ids=["gpt-oss", "Gemma 4"])
def test_the_kernel_builds_for_sinks_and_for_global_heads(simulate, width, has_sinks, is_tree):
    simulate(capability=89, compiles_triton=True)
    chosen = attention._gpu_attention(choose_device(None), torch.bfloat16, (8, 2, width), is_tree, 0, 0.0, has_sinks)
    assert chosen is not attend_gathered


def test_a_kernel_too_large_for_an_rtx_4090_is_caught(simulate, monkeypatch, caplog):
    monkeypatch.setattr(attention_kernel, "tilings", lambda _: [attention_kernel.Tiles(BLOCK, 64, 4)])
    simulate(capability=89, compiles_triton=True)
    assert chosen_attention(torch.bfloat16, 256, is_tree=True) is attend_gathered
    assert take_fallbacks() and "shared memory" in caplog.text
