# mypy: disable-error-code="no-untyped-def"
"""Attention on a GPU: a Triton kernel that reads the listed keys where they lie, with no copy and no mask in memory."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from evomerge.engine.packing import BLOCK, View


def attend_in_place(
    view: View, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int, softcap: float
) -> Tensor:
    output = torch.empty_like(query)
    _, heads, width = query.shape
    key_heads, tree = key.shape[1], view.ends is not None
    padded_width = max(16, triton.next_power_of_2(width))
    # A program takes a block of tokens for one head or, while decoding, one token for all heads that share keys.
    _attend[(heads if tree else key_heads) * len(view.rows),](
        query, key, value, output, view.rows, view.counts, view.ends, view.positions,
        view.rows.stride(0), view.first, scale,
        TREE=tree, WINDOW=window, SOFTCAP=softcap, HEADS=heads, KEY_HEADS=key_heads, WIDTH=width,
        PADDED_WIDTH=padded_width,
        QUERIES=BLOCK if tree else max(16, triton.next_power_of_2(heads // key_heads)),
        KEYS=64 if padded_width * query.dtype.itemsize <= 256 else 16,
        num_warps=4, num_stages=3,
    )  # fmt: skip
    return output


@triton.jit(do_not_specialize=["rows_stride", "first"])
def _attend(
    query, key, value, output, rows, counts, ends, positions, rows_stride, first, scale,
    TREE: tl.constexpr, WINDOW: tl.constexpr, SOFTCAP: tl.constexpr, HEADS: tl.constexpr, KEY_HEADS: tl.constexpr,
    WIDTH: tl.constexpr, PADDED_WIDTH: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    group: tl.constexpr = HEADS // KEY_HEADS
    lanes, columns = tl.arange(0, QUERIES), tl.arange(0, PADDED_WIDTH)
    in_width = (columns < WIDTH)[None, :]
    if TREE:
        block, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
        key_head = head // group
        nodes = first + block * QUERIES + lanes
        query_rows, is_query = (block * QUERIES + lanes) * HEADS + head, lanes >= 0
    else:
        block, key_head = tl.program_id(0) // KEY_HEADS, tl.program_id(0) % KEY_HEADS
        query_rows, is_query = block * HEADS + key_head * group + lanes, lanes < group
    place = query_rows.to(tl.int64)[:, None] * WIDTH + columns[None, :]
    q = tl.load(query + place, mask=is_query[:, None] & in_width, other=0.0)
    count = tl.load(counts + block)

    # Softmax in one sweep over the keys: the running maximum, and the sums that are relative to it.
    peak = tl.full([QUERIES], -1e30, tl.float32)
    total = tl.zeros([QUERIES], tl.float32)
    mixed = tl.zeros([QUERIES, PADDED_WIDTH], tl.float32)
    for start in range(0, count, KEYS):
        slots = start + tl.arange(0, KEYS)
        listed = slots < count
        seen = tl.load(rows + block * rows_stride + slots, mask=listed, other=0)
        where = (seen.to(tl.int64) * KEY_HEADS + key_head)[:, None] * WIDTH + columns[None, :]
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
