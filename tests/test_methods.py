"""Each method against its formula, written out plainly in NumPy."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from parts import DEVICE

from evomerge.checkpoint.tensors import Stored
from evomerge.merge import builder, kernels
from evomerge.merge.library import mask_key
from evomerge.merge.methods import METHODS
from evomerge.merge.terms import Blended


class InMemory(builder.Builder):
    def __init__(self, arrays, dtype=torch.float32, device=DEVICE):
        super().__init__(device, dtype)
        self.tensors = {
            Stored("", str(index), array.shape, dtype): torch.tensor(array, dtype=dtype, device=device)
            for index, array in enumerate(arrays)
        }

    def operand(self, term):
        return self.tensors[term]

    def term(self, method, weights, densities, normalize=False):
        base, *inputs = self.tensors
        keys = tuple(mask_key(0, each.name, "tensor") for each in inputs)
        return Blended(method, normalize, base, tuple(inputs), tuple(weights), tuple(densities), keys)

    def merge(self, *settings):
        return self.build(self.term(*settings)).cpu()


def dare_mask(source, density, size, tensor="tensor", seed=0):
    """Read off a merge of ones onto zeros."""
    probe = InMemory([np.zeros(size), np.ones(size)])
    term = probe.term("dare_linear", [1.0], [density])._replace(mask_keys=(mask_key(seed, source, tensor),))
    return probe.build(term).cpu().numpy() != 0


def formula(method, base, models, weights, densities, normalize):
    weights = np.array(weights)[:, None]
    if method == "linear":
        return (weights * models).sum(0) / (weights.sum() if normalize else 1)
    vectors = models - base
    for index, density in enumerate(densities):
        if method == "ties":
            kept = round(density * 1000) * base.size // 1000
            vectors[index, np.argsort(np.abs(vectors[index]))[: base.size - kept]] = 0
        elif method.startswith("dare"):
            vectors[index] *= dare_mask(str(index + 1), density, base.size) / density
    parts = weights * vectors
    counted = np.sign(parts) == np.where(parts.sum(0) >= 0, 1, -1) if "ties" in method else np.ones_like(parts)
    divisor = (weights * counted).sum(0) if normalize else 1
    return base + (parts * counted).sum(0) / np.where(divisor == 0, 1, divisor)


@pytest.mark.parametrize("method", METHODS)
@given(
    genes=st.lists(st.tuples(st.floats(0.05, 2), st.integers(10, 1000)), min_size=1, max_size=4),
    normalize=st.booleans(),
    size=st.integers(1, 300),
)
def test_method_matches_its_formula(method, genes, normalize, size):
    arrays = np.random.default_rng(size).normal(size=(len(genes) + 1, size)).astype(np.float32).astype(float)
    settings = [weight for weight, _ in genes], [permille / 1000 for _, permille in genes], normalize
    expected = formula(method, arrays[0], arrays[1:], *settings)
    np.testing.assert_allclose(InMemory(arrays).merge(method, *settings), expected, rtol=1e-4, atol=1e-5)


def test_masks_have_their_density_and_are_nested_and_independent():
    size = 400_000
    mask = dare_mask("a", 0.3, size)
    assert mask.mean() == pytest.approx(0.3, abs=0.004)
    assert dare_mask("a", 0.6, size)[mask].all()
    others = [dare_mask("b", 0.3, size), dare_mask("a", 0.3, size, tensor="other"), dare_mask("a", 0.3, size, seed=1)]
    for other in [*others, *(np.roll(mask, shift) for shift in (1, 2, 256, 4096))]:
        assert abs(np.corrcoef(mask, other)[0, 1]) < 0.008


@pytest.mark.parametrize(("method", "normalize"), [("dare_ties", False), ("ties", True), ("task_arithmetic", False)])
def test_compiled_in_pieces_and_on_any_device_gives_the_same_bits(method, normalize, monkeypatch, caplog):
    arrays = np.random.default_rng(0).normal(size=(4, 200_000))
    settings = method, [0.713, 0.391, 1.27], [0.6, 0.35, 0.9], normalize
    monkeypatch.setitem(kernels.PIECE, "cpu", 7001)
    expected = InMemory(arrays, device=torch.device("cpu")).merge(*settings)
    monkeypatch.setitem(kernels.WORTH_COMPILING, DEVICE.type, 0)
    assert torch.equal(InMemory(arrays).merge(*settings), expected)
    assert "Running uncompiled" not in caplog.text


def test_runs_uncompiled_when_compiling_fails(monkeypatch):
    def no_compiler(*_, **__):
        raise RuntimeError("no C++ compiler")

    arrays, compile_ = np.random.default_rng(0).normal(size=(3, 70_000)), torch.compile
    expected = InMemory(arrays).merge("dare_linear", [1, 2], [0.5, 0.5])
    monkeypatch.setattr(torch, "compile", lambda function, **_: compile_(function, backend=no_compiler))
    monkeypatch.setitem(kernels.WORTH_COMPILING, DEVICE.type, 0)
    assert torch.equal(InMemory(arrays).merge("dare_linear", [1, 2], [0.5, 0.5]), expected)


def test_ties_sorts_once_for_all_candidates(monkeypatch):
    calls, cuts = [], builder.magnitude_cuts
    monkeypatch.setattr(builder, "magnitude_cuts", lambda *tensors: calls.append(1) or cuts(*tensors))
    merger = InMemory(np.random.default_rng(0).normal(size=(3, 50)))
    for density in (0.2, 0.5, 0.731):
        merger.merge("ties", [1, 1], [density, density])
    assert len(calls) == 2
