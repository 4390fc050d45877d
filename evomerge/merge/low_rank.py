"""A merged matrix as its base plus two thin factors."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import torch

from evomerge.checkpoint.adapter import Adapted
from evomerge.checkpoint.adapter_writing import Factors
from evomerge.merge.builder import Builder
from evomerge.merge.methods import METHODS
from evomerge.merge.terms import Blended, Term

DEFAULT_RANK = 32


class Approximation(NamedTuple):
    factors: Factors
    change: float  # the squared size of the true change
    missed: float  # and of what the factors leave out


def factorise(
    term: Term, base: Term, builder: Builder, rank: int | None, check: Callable[[torch.Tensor], torch.Tensor]
) -> Approximation:
    """Exact where the term is a weighted sum of plain adapters on the base, and `rank` allows it.

    `check` refuses what is not finite, before a decomposition would fail on it.
    """
    shares = _shares(term, base)
    if shares is None:
        change = check(builder.build(term).float() - builder.operand(base))
        rank = min(rank or DEFAULT_RANK, *change.shape)
        with torch.random.fork_rng(devices=range(torch.cuda.device_count()) if change.is_cuda else []):
            torch.manual_seed(0)
            left, sizes, right = torch.svd_lowrank(change, min(2 * rank + 16, *change.shape), niter=6)
        factors = _balanced(left[:, :rank], sizes[:rank], right[:, :rank].T)
        return Approximation(factors, _energy(change), _energy(change.addmm_(*factors, alpha=-1)))

    ups, downs = [], []
    for adapter, share in shares.items():
        up, down = builder.operand(adapter.up).float(), builder.operand(adapter.down).float()
        up, down = (down.T, up.T) if adapter.transposed else (up, down)
        ups.append(up * (share * adapter.scale))
        downs.append(down)
    exact = Factors(check(torch.cat(ups, 1)), check(torch.cat(downs)))
    (outer, left), (inner, right) = torch.linalg.qr(exact.up), torch.linalg.qr(exact.down.T)
    left, sizes, right = torch.linalg.svd(left @ right.T, full_matrices=False)
    if rank is None or rank >= len(exact.down):
        return Approximation(exact, _energy(sizes), 0.0)
    factors = _balanced(outer @ left[:, :rank], sizes[:rank], right[:rank] @ inner.T)
    return Approximation(factors, _energy(sizes), _energy(sizes[rank:]))


def _shares(term: Term, base: Term) -> dict[Adapted, float] | None:
    if term == base:
        return {}
    if isinstance(term, Adapted):
        return {term: 1.0} if term.base == base and term.magnitude is None else None
    if not isinstance(term, Blended) or (shares_of := METHODS[term.method].shares) is None:
        return None
    shares = shares_of(dict(term.settings))
    parts = [*zip(term.inputs, shares, strict=True), *([(term.base, 1 - sum(shares))] if term.base else [])]
    if abs(sum(share for _, share in parts) - 1) > 1e-9:  # the base itself is scaled
        return None
    total = Counter[Adapted]()
    for part, share in parts:
        if (inner := _shares(part, base)) is None:
            return None
        total.update({adapter: share * each for adapter, each in inner.items()})
    return dict(total)


def _balanced(left: torch.Tensor, sizes: torch.Tensor, right: torch.Tensor) -> Factors:
    return Factors(left * sizes.sqrt(), sizes.sqrt()[:, None] * right)


def _energy(tensor: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor, dtype=torch.float64)) ** 2
