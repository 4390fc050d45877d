"""Computes a decode step's attention on a CPU with sparse products, which read keys and values where they lie."""

import warnings

import torch
from torch import Tensor

from evomerge.engine.native.attention_gathered import probabilities, visible_keys
from evomerge.engine.prefix_tree import AttentionMetadata


def can_attend_sparse(metadata: AttentionMetadata, key: Tensor) -> bool:
    """Returns whether this is a decode step that torch has the sparse kernels for."""
    return metadata.ends is None and key.is_cpu and key.dtype == torch.float32 and key.is_contiguous()


def attend_sparse(
    metadata: AttentionMetadata,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    window: int,
    softcap: float,
    sinks: Tensor | None = None,
) -> Tensor:
    """Returns the attention output. Tensors are [tokens, heads, head_dim]."""
    (tokens, heads, width), kind = query.shape, (window, query.shape[1], key.shape[1])
    if kind not in metadata.gathered:
        metadata.gathered[kind] = _pattern(metadata, *kind, rows=len(key))
    pattern, places = metadata.gathered[kind]
    products = torch.sparse.sampled_addmm(pattern, query.view(-1, width), key.view(-1, width).T, alpha=scale).values()
    if softcap:
        products = (products / softcap).tanh() * softcap
    scores = torch.full((tokens, heads, 1, metadata.rows.shape[1]), -torch.inf).put_(places, products)
    weights = probabilities(scores, sinks).take(places)
    return torch.nn.functional.embedding_bag(
        pattern.col_indices(), value.view(-1, width), pattern.crow_indices(), mode="sum",
        per_sample_weights=weights, include_last_offset=True,
    ).view_as(query)  # fmt: skip


def _pattern(metadata: AttentionMetadata, window: int, heads: int, key_heads: int, rows: int) -> tuple[Tensor, Tensor]:
    """Returns which keys each query head sees as a sparse matrix, and its entries' places among the listed keys."""
    visible = visible_keys(metadata, window).expand(-1, heads, -1)
    places = visible.flatten().nonzero()[:, 0]
    columns = metadata.rows[:, None].long() * key_heads + torch.arange(heads)[:, None] // (heads // key_heads)
    starts = torch.nn.functional.pad(visible.sum(2).flatten().cumsum(0), (1, 0))
    with warnings.catch_warnings(action="ignore"):  # torch warns that this layout is in beta
        size = len(starts) - 1, rows * key_heads
        return torch.sparse_csr_tensor(starts, columns.take(places), torch.zeros(len(places)), size), places
