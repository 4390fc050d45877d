# mypy: disable-error-code="no-untyped-def"
"""Computes attention on a GPU with a Triton kernel that reads the listed keys in place, with no copy or mask tensor."""

from contextlib import suppress
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from evomerge.engine.prefix_tree import BLOCK, AttentionMetadata


class Tiles(NamedTuple):
    """Says how many queries and keys a Triton program works on at once, and how many key tiles it prefetches."""

    queries: int
    keys: int
    stages: int


def tilings(row_bytes: int) -> list[Tiles]:
    """Returns the tile sizes to try, from the fastest to the one that needs the least shared memory."""
    if row_bytes <= 256:
        return [Tiles(BLOCK, 64, 3), Tiles(BLOCK, 32, 2), Tiles(16, 16, 1)]
    return [Tiles(BLOCK if row_bytes <= 512 else 32, 16, 3), Tiles(16, 16, 1)]


def largest_tiles_that_fit(
    metadata: AttentionMetadata,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    window: int,
    softcap: float,
    sinks: Tensor | None,
) -> Tiles:
    """Returns the largest tiles that launch, found by trial because only the compiler knows their shared memory."""
    arguments = metadata, query, key, value, scale, window, softcap, sinks
    *larger, smallest = tilings(_padded(query.shape[2]) * query.dtype.itemsize)
    for tiles in larger:
        with suppress(triton.OutOfResources):
            attend_triton(tiles, *arguments)
            return tiles
    return smallest


def attend_triton(
    tiles: Tiles,
    metadata: AttentionMetadata,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    window: int,
    softcap: float,
    sinks: Tensor | None = None,
) -> Tensor:
    """Returns the attention output from the Triton kernel. Tensors are [tokens, heads, head_dim]."""
    output = torch.empty_like(query)
    tokens, heads, width = query.shape
    key_heads, tree = key.shape[1], metadata.ends is not None
    # A program takes a tile of tokens for one head or, in decode, one token for all heads that share a KV head.
    _attend[heads * tokens // tiles.queries if tree else key_heads * tokens,](
        query, key, value, output, metadata.rows, metadata.counts, metadata.ends, metadata.positions, sinks,
        metadata.rows.stride(0), metadata.first, scale,
        TREE=tree, WINDOW=window, SOFTCAP=softcap, HEADS=heads, KEY_HEADS=key_heads, WIDTH=width,
        PADDED_WIDTH=_padded(width), BLOCK=BLOCK, QUERIES=tiles.queries if tree else _padded(heads // key_heads),
        KEYS=tiles.keys, KEY_STRIDE=key.stride(0), SINKS=sinks is not None, num_warps=4, num_stages=tiles.stages,
    )  # fmt: skip
    return output


def _padded(size: int) -> int:
    return max(16, 1 << (size - 1).bit_length())


@triton.jit(do_not_specialize=["rows_stride", "first"])
def _attend(
    query, key, value, output, rows, counts, ends, positions, sinks, rows_stride, first, scale,
    TREE: tl.constexpr, WINDOW: tl.constexpr, SOFTCAP: tl.constexpr, HEADS: tl.constexpr, KEY_HEADS: tl.constexpr,
    WIDTH: tl.constexpr, PADDED_WIDTH: tl.constexpr, BLOCK: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
    KEY_STRIDE: tl.constexpr, SINKS: tl.constexpr,
):  # fmt: skip
    group: tl.constexpr = HEADS // KEY_HEADS
    lanes, columns = tl.arange(0, QUERIES), tl.arange(0, PADDED_WIDTH)
    in_width = (columns < WIDTH)[None, :]
    if TREE:
        tile, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
        block, key_head = tile * QUERIES // BLOCK, head // group
        nodes = first + tile * QUERIES + lanes
        query_rows, is_query = (tile * QUERIES + lanes) * HEADS + head, lanes >= 0
    else:
        block, key_head = tl.program_id(0) // KEY_HEADS, tl.program_id(0) % KEY_HEADS
        query_rows, is_query = block * HEADS + key_head * group + lanes, lanes < group
    place = query_rows.to(tl.int64)[:, None] * WIDTH + columns[None, :]
    q = tl.load(query + place, mask=is_query[:, None] & in_width, other=0.0)
    count = tl.load(counts + block)

    # Online softmax, as in FlashAttention: a running maximum, and sums that are relative to it.
    peak = tl.full([QUERIES], -1e30, tl.float32)
    total = tl.zeros([QUERIES], tl.float32)
    if SINKS:
        peak = tl.load(sinks + query_rows % HEADS).to(tl.float32)
        total += 1.0
    mixed = tl.zeros([QUERIES, PADDED_WIDTH], tl.float32)
    for start in range(0, count, KEYS):
        slots = start + tl.arange(0, KEYS)
        listed = slots < count
        seen = tl.load(rows + block * rows_stride + slots, mask=listed, other=0)
        where = (seen.to(tl.int64) * KEY_STRIDE + key_head * WIDTH)[:, None] + columns[None, :]
        k = tl.load(key + where, mask=listed[:, None] & in_width, other=0.0)
        v = tl.load(value + where, mask=listed[:, None] & in_width, other=0.0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        if SOFTCAP > 0:
            scores = SOFTCAP * (2 * tl.sigmoid(2 * scores / SOFTCAP) - 1)
        visible = listed[None, :] & (lanes >= 0)[:, None]
        if TREE:
            visible &= (seen[None, :] <= nodes[:, None]) & (nodes[:, None] < tl.load(ends + seen)[None, :])
            if WINDOW > 0:
                visible &= tl.load(positions + nodes)[:, None] - tl.load(positions + seen)[None, :] < WINDOW
        elif WINDOW > 0:
            visible &= (count - 1 - slots < WINDOW)[None, :]
        scores = tl.where(visible, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        total = total * fade + tl.sum(weights, 1)
        mixed = mixed * fade[:, None] + tl.dot(weights.to(v.dtype), v, input_precision="ieee")
        peak = new_peak
    tl.store(output + place, (mixed / total[:, None]).to(q.dtype), mask=is_query[:, None] & in_width)
