"""Extracts LoRA factors from a merged matrix, so that it can be written as its base plus an adapter."""

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from evomerge.checkpoint.lora import LoraTensor
from evomerge.checkpoint.lora_writing import LoraFactors
from evomerge.merge.factors import Correction
from evomerge.merge.lazy import LazyTensor, MergedTensor
from evomerge.merge.materializer import Materializer
from evomerge.merge.methods import METHODS

DEFAULT_RANK = 32


class Approximation(NamedTuple):
    """Holds the LoRA factors of one matrix, and how much of its difference from the base they miss."""

    factors: LoraFactors
    change: float  # the squared Frobenius norm of the true difference
    missed: float  # the squared Frobenius norm of what the factors leave out


def factorise(
    lazy: LazyTensor,
    base: LazyTensor,
    materializer: Materializer,
    rank: int | None,
    check: Callable[[torch.Tensor], torch.Tensor],
) -> Approximation:
    """Returns LoRA factors of `lazy` minus `base`, by truncated SVD where they cannot be exact.

    They are exact if `lazy` adds only LoRA adapters (without DoRA) and fits to the base, and `rank` allows it.
    `check` raises on values that are not finite, before a decomposition would fail on them.
    """
    shares = _adapter_coefficients(lazy, base)
    if shares is None:
        change = check(materializer.build(lazy).float() - materializer.operand(base))
        rank = min(rank or DEFAULT_RANK, *change.shape)
        with torch.random.fork_rng(devices=range(torch.cuda.device_count()) if change.is_cuda else []):
            torch.manual_seed(0)
            left, singular_values, right = torch.svd_lowrank(change, min(2 * rank + 16, *change.shape), niter=6)
        factors = _balanced_factors(left[:, :rank], singular_values[:rank], right[:, :rank].T)
        return Approximation(factors, _squared_norm(change), _squared_norm(change.addmm_(*factors, alpha=-1)))

    lora_Bs, lora_As = [], []
    for term, share in shares.items():
        if isinstance(term, Correction):
            lora_B, lora_A = term.load(materializer.operand)
        else:
            lora_B, lora_A = materializer.operand(term.lora_B).float(), materializer.operand(term.lora_A).float()
            lora_B, lora_A, share = *((lora_A.T, lora_B.T) if term.transposed else (lora_B, lora_A)), share * term.scale
        lora_Bs.append(lora_B * share)
        lora_As.append(lora_A)
    exact = LoraFactors(check(torch.cat(lora_Bs, 1)), check(torch.cat(lora_As)))
    (outer, left), (inner, right) = torch.linalg.qr(exact.lora_B), torch.linalg.qr(exact.lora_A.T)
    left, singular_values, right = torch.linalg.svd(left @ right.T, full_matrices=False)
    if rank is None or rank >= len(exact.lora_A):
        return Approximation(exact, _squared_norm(singular_values), 0.0)
    factors = _balanced_factors(outer @ left[:, :rank], singular_values[:rank], right[:rank] @ inner.T)
    return Approximation(factors, _squared_norm(singular_values), _squared_norm(singular_values[rank:]))


def _adapter_coefficients(lazy: LazyTensor, base: LazyTensor) -> dict[LoraTensor | Correction, float] | None:
    """Returns each adapter's coefficient if `lazy` is the base plus a weighted sum of low-rank terms, else None."""
    if lazy == base:
        return {}
    if isinstance(lazy, LoraTensor):
        return {lazy: 1.0} if lazy.base == base and lazy.magnitude is None else None
    if not isinstance(lazy, MergedTensor) or (shares_of := METHODS[lazy.method].shares) is None:
        return None
    shares = shares_of(dict(lazy.settings))
    parts = [*zip(lazy.inputs, shares, strict=True), *([(lazy.base, 1 - sum(shares))] if lazy.base else [])]
    if abs(sum(share for _, share in parts) - 1) > 1e-9:  # the base itself is scaled
        return None
    total: Counter[Any] = Counter([lazy.correction] if lazy.correction else [])
    for part, share in parts:
        if (inner := _adapter_coefficients(part, base)) is None:
            return None
        total.update({adapter: share * each for adapter, each in inner.items()})
    return dict(total)


def _balanced_factors(left: torch.Tensor, singular_values: torch.Tensor, right: torch.Tensor) -> LoraFactors:
    return LoraFactors(left * singular_values.sqrt(), singular_values.sqrt()[:, None] * right)


def _squared_norm(tensor: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor, dtype=torch.float64)) ** 2
