"""Each method against its formula, written out plainly in NumPy."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from evomerge.checkpoint.tensors import StoredTensor
from evomerge.merge import kernels, materializer, statistics
from evomerge.merge.blending import mask_key
from evomerge.merge.devices import choose_device
from evomerge.merge.lazy import MergedTensor
from evomerge.merge.methods import METHODS


class InMemory(materializer.Materializer):
    def __init__(self, arrays, dtype=torch.float32, device=None):
        device = device or choose_device(None)
        super().__init__(device, dtype)
        self.tensors = {
            StoredTensor("", str(index), array.shape, dtype): torch.tensor(array, dtype=dtype, device=device)
            for index, array in enumerate(arrays)
        }

    def operand(self, lazy):
        return self.tensors[lazy]

    def lazy(self, method, weights, densities, normalize=False, **further):
        base, *inputs = self.tensors
        keys = tuple(mask_key(0, each.name, "tensor") for each in inputs)
        given = {"weight": tuple(weights), "density": tuple(densities), "normalize": normalize} | further
        settings = tuple(
            (name, given.get(name, (each.default,) * len(inputs) if each.per_input else each.default))
            for name, each in METHODS[method].parameters.items()
        )
        return MergedTensor(method, None if METHODS[method].base == "unused" else base, tuple(inputs), settings, keys)

    def merge(self, *settings, **further):
        return self.build(self.lazy(*settings, **further)).cpu()


def dare_mask(source, density, size, tensor="tensor", seed=0):
    """Read off a merge of ones onto zeros."""
    probe = InMemory([np.zeros(size), np.ones(size)])
    lazy = probe.lazy("dare_linear", [1.0], [density])._replace(mask_keys=(mask_key(seed, source, tensor),))
    return probe.build(lazy).cpu().numpy() != 0


def formula(method, base, models, weights, densities, normalize):
    weights = np.array(weights)[:, None]
    if method == "linear":
        return (weights * models).sum(0) / (weights.sum() if normalize else 1)
    vectors = models - base
    for index, density in enumerate(densities):
        largest_first, kept = np.argsort(-np.abs(vectors[index])), int(density * base.size)
        if method == "ties":
            vectors[index, largest_first[max(1, kept) :]] = 0
        elif method.startswith("breadcrumbs"):
            outliers = min(int(0.01 * base.size), base.size - kept)
            vectors[index, np.r_[largest_first[:outliers], largest_first[outliers + kept :]]] = 0
        elif method.startswith("dare"):
            vectors[index] *= dare_mask(str(index + 1), density, base.size) / density
    parts = weights * vectors
    counted = np.sign(parts) == np.where(parts.sum(0) >= 0, 1, -1) if "ties" in method else np.ones_like(parts)
    divisor = (weights * counted).sum(0) if normalize else 1
    return base + (parts * counted).sum(0) / np.where(divisor == 0, 1, divisor)


@pytest.mark.parametrize(
    "method", ["linear", "task_arithmetic", "ties", "dare_linear", "dare_ties", "breadcrumbs", "breadcrumbs_ties"]
)
@given(
    genes=st.lists(st.tuples(st.floats(0.05, 2), st.integers(10, 1000) | st.floats(10, 1000)), min_size=1, max_size=4),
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


@pytest.mark.usefixtures("each_device")
@pytest.mark.parametrize(
    ("method", "normalize"), [("dare_ties", False), ("ties", True), ("task_arithmetic", False), ("della", True)]
)
def test_compiled_in_pieces_and_on_any_device_gives_the_same_bits(method, normalize, monkeypatch, caplog):
    arrays = np.random.default_rng(0).normal(size=(4, 200_000))
    settings = method, [0.713, 0.391, 1.27], [0.6, 0.35, 0.9], normalize
    monkeypatch.setitem(kernels.CHUNK, "cpu", 7001)
    expected = InMemory(arrays, device=torch.device("cpu")).merge(*settings)
    monkeypatch.setitem(kernels.WORTH_COMPILING, choose_device(None).type, 0)
    assert torch.equal(InMemory(arrays).merge(*settings), expected)
    assert "Running uncompiled" not in caplog.text


def test_runs_uncompiled_when_compiling_fails(monkeypatch):
    def no_compiler(*_, **__):
        raise RuntimeError("no C++ compiler")

    arrays, compile_ = np.random.default_rng(0).normal(size=(3, 70_000)), torch.compile
    expected = InMemory(arrays).merge("dare_linear", [1, 2], [0.5, 0.5])
    monkeypatch.setattr(torch, "compile", lambda function, **_: compile_(function, backend=no_compiler))
    monkeypatch.setitem(kernels.WORTH_COMPILING, choose_device(None).type, 0)
    assert torch.equal(InMemory(arrays).merge("dare_linear", [1, 2], [0.5, 0.5]), expected)


def test_ties_sorts_once_for_all_candidates(monkeypatch):
    calls, sort = [], statistics._order_statistics
    monkeypatch.setattr(statistics, "_order_statistics", lambda *arguments: calls.append(1) or sort(*arguments))
    merger = InMemory(np.random.default_rng(0).normal(size=(3, 50)))
    for density in (0.2, 0.5, 0.731):
        merger.merge("ties", [1, 1], [density, density])
    assert len(calls) == 2


def unit(vector):
    return vector / np.linalg.norm(vector, axis=-1, keepdims=True)


def slerp(first, second, t):
    angle = np.arccos((unit(first) * unit(second)).sum(-1, keepdims=True))
    return (np.sin((1 - t) * angle) * first + np.sin(t * angle) * second) / np.sin(angle)


def matrices(count, seed=0):
    """A base and its fine-tunes, whose task vectors have something in common."""
    base, common, *own = np.random.default_rng(seed).normal(size=(count + 2, 6, 40))
    return np.array(
        [base, *(base + 0.3 * common + 0.2 * (n + 1) * each for n, each in enumerate(own))], np.float32
    ).astype(float)


@given(t=st.floats(0, 1), seed=st.integers(0, 99))
def test_interpolations_match_their_formulas(t, seed):
    arrays = base, a, b = matrices(2, seed)
    weights, gap = [1 - t, t], b - a
    for method, further, expected in [
        ("slerp", {"t": t}, slerp(a.ravel(), b.ravel(), t).reshape(a.shape)),
        ("nuslerp", {}, base + slerp((a - base).ravel(), (b - base).ravel(), t).reshape(a.shape)),
        ("nuslerp", {"nuslerp_flatten": False}, base + slerp(a - base, b - base, t)),
        (
            "nuslerp",
            {"nuslerp_flatten": False, "nuslerp_row_wise": True},
            base + slerp((a - base).T, (b - base).T, t).T,
        ),
        ("nearswap", {"t": t}, a + np.clip(gap, -t, t)),
    ]:
        np.testing.assert_allclose(InMemory(arrays).merge(method, weights, [], **further), expected, atol=1e-5)


@given(weights=st.lists(st.floats(0.1, 2), min_size=2, max_size=4))
def test_means_on_the_sphere(weights):
    arrays, shares = matrices(len(weights)), np.array(weights) / sum(weights)
    models, vectors = arrays[1:].reshape(len(weights), -1), (arrays[1:] - arrays[0]).reshape(len(weights), -1)
    found = InMemory(arrays).merge("multislerp", weights, [], True).numpy() - arrays[0]
    np.testing.assert_allclose(
        found.ravel(), unit(shares @ unit(vectors)) * (shares @ np.linalg.norm(vectors, axis=1)), atol=1e-5
    )

    mean = InMemory(arrays).merge("karcher", weights, []).double().numpy().ravel()
    cosines = unit(models) @ unit(mean)
    pulls = (shares * np.arccos(cosines)) @ unit(unit(models) - np.outer(cosines, unit(mean)))
    assert np.linalg.norm(pulls) < 3e-5  # at the Karcher mean they cancel
    assert np.linalg.norm(mean) == pytest.approx(shares @ np.linalg.norm(models, axis=1))


@pytest.mark.parametrize("by_row", [False, True])
def test_model_stock_matches_its_formula(by_row):
    arrays = matrices(3)
    a, b, c = unit((arrays[1:] - arrays[0]).reshape(3, 6 if by_row else 1, -1))
    cosine = (a * b + a * c + b * c).sum(-1, keepdims=True) / 3
    t = 3 * cosine / (1 + 2 * cosine)
    found = InMemory(arrays).merge("model_stock", [], [], filter_wise=by_row)
    np.testing.assert_allclose(found, t * arrays[1:].mean(0) + (1 - t) * arrays[0], atol=1e-5)


@given(share=st.floats(0.05, 1))
def test_sce_matches_its_formula(share):
    arrays = matrices(3)
    vectors = arrays[1:] - arrays[0]
    variance = vectors.var(0)
    vectors *= variance >= np.sort(variance, None)[-int(share * variance.size)]
    energies = (vectors**2).sum((1, 2), keepdims=True)
    weights = energies / energies.sum() * (np.sign(vectors) == np.sign(vectors.sum(0)))
    expected = arrays[0] + (weights * vectors).sum(0) / weights.sum(0)
    np.testing.assert_allclose(InMemory(arrays).merge("sce", [], [], select_topk=share), expected, atol=1e-5)


def test_arcee_fusion_takes_the_outliers_in_importance():
    arrays = _, a, b = matrices(2)
    old, new = (np.exp(each) / np.exp(each).sum(1, keepdims=True) for each in (a, b))
    importance = np.abs(b - a) * (new * np.log(new / old)).sum(1, keepdims=True)
    low, median, high = np.sort(importance, None)[[59, 119, 179]]
    expected = np.where(importance >= median + 1.5 * (high - low), b, a)
    assert np.array_equal(InMemory(arrays).merge("arcee_fusion", [], []), expected) and 0 < (expected == b).mean() < 0.3


def test_della_keeps_larger_entries_more_often_and_restores_the_l1_norm():
    vector = np.random.default_rng(0).normal(size=(4000, 50)) * np.arange(1, 4001)[:, None]
    found = InMemory([0 * vector, vector]).merge("della_linear", [1.0], [0.6], epsilon=(0.3,)).numpy()
    chances = np.take_along_axis(found != 0, np.abs(vector).argsort(1), 1).mean(0)
    np.testing.assert_allclose(chances, np.linspace(0.3, 0.9, 50), atol=0.03)
    assert np.abs(found).sum(dtype=float) == pytest.approx(np.abs(vector).sum(), rel=1e-6)
