"""The one attention function that stock layers call. What it attends to is set by whoever runs the layer."""

from contextvars import ContextVar
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AttentionInterface

from evomerge.engine.packing import BLOCK, KEY_STEP, View

IMPLEMENTATION = "evomerge"
_LONG_LIST = 256
_HAS_TRITON = find_spec("triton") is not None


class Attention(NamedTuple):
    view: View
    memory: Tensor | None  # keys and values, [2, rows, heads, width]; None if the tokens see only one another
    rows: slice | Tensor  # where these tokens' own keys and values go


# A context variable, because not every family's layers pass extra arguments on to their attention.
current_attention = ContextVar[Attention]("current_attention")


def _attend(query: Tensor, key: Tensor, value: Tensor, scale: float, window: int, softcap: float) -> Tensor:
    """Tensors are [tokens, heads, width]. A window or soft cap of 0 means none."""
    view, memory, rows = current_attention.get()
    if memory is not None:
        memory[0, rows], memory[1, rows] = key, value
        key, value = memory
    if query.is_cuda and _HAS_TRITON and memory is not None:
        from evomerge.engine.attention_kernel import attend_in_place

        return attend_in_place(view, query, key, value, scale, window, softcap)
    return _attend_gathered(view, query, key, value, scale, window, softcap)


# Opaque to the compiler, so that one compiled layer serves scoring, prefill and decoding, at any depth of any path.
_attend_op = torch.library.custom_op("evomerge::attend", _attend, mutates_args=())
_attend_op.register_fake(lambda query, *_: torch.empty_like(query))


def _stock_interface(
    module: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, None]:
    attend = _attend_op if torch.compiler.is_compiling() else _attend
    output = attend(
        query[0].transpose(0, 1).contiguous(),
        key[0].transpose(0, 1),
        value[0].transpose(0, 1),
        kwargs.get("scaling") or query.shape[-1] ** -0.5,
        kwargs.get("sliding_window") or 0,
        kwargs.get("softcap") or 0.0,
    )
    return output[None], None


AttentionInterface.register(IMPLEMENTATION, _stock_interface)


def _attend_gathered(
    view: View, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int, softcap: float
) -> Tensor:
    if window not in view.gathered:
        view.gathered[window] = _parts(view, window, query.dtype)
    queries = query.split([len(rows) * len(query) // len(view.rows) for rows, _ in view.gathered[window]])
    outputs = [
        _attend_part(rows, mask, part, key, value, scale, softcap)
        for (rows, mask), part in zip(view.gathered[window], queries, strict=True)
    ]
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def _parts(view: View, window: int, dtype: torch.dtype) -> list[tuple[Tensor, Tensor]]:
    """Rows and masks for runs of blocks. On a CPU, each run of long lists is cut to what it needs."""
    blocks, seen = view.rows.shape
    # Masked keys still enter the arithmetic, so row 0, which is always finite, stands in for those not yet written.
    rows = view.rows.where(torch.arange(seen, device=view.rows.device) < view.counts[:, None], 0)
    hidden = ~_visible(view, window)[:, None]
    mask = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)
    if rows.is_cuda or seen <= _LONG_LIST:
        return [(rows, mask)]
    step = 2 if view.ends is not None else 32
    runs = [slice(start, start + step) for start in range(0, blocks, step)]
    needs = [(run, -(-int(view.counts[run].max()) // KEY_STEP) * KEY_STEP) for run in runs]
    return [(rows[run, :need].contiguous(), mask[run, ..., :need].contiguous()) for run, need in needs]


def _attend_part(
    rows: Tensor, mask: Tensor, query: Tensor, key: Tensor, value: Tensor, scale: float, softcap: float
) -> Tensor:
    blocks, (_, key_heads, width) = len(rows), key.shape
    key, value = (t.index_select(0, rows.flatten()).unflatten(0, rows.shape).transpose(1, 2) for t in (key, value))
    # While decoding, the heads that share keys stand in for a block's tokens, so each key is read once.
    decoding = len(query) == blocks
    heads = query.view(blocks, key_heads, -1, width) if decoding else query.unflatten(0, (blocks, -1)).transpose(1, 2)
    if softcap or (query.is_cuda and query.requires_grad):  # a GPU's fused backward pass does not repeat exactly
        key, value = (t.repeat_interleave(heads.shape[1] // key_heads, 1) for t in (key, value))
        scores = (heads @ key.mT).float() * scale
        scores = (scores / softcap).tanh() * softcap if softcap else scores
        output = (scores + mask).softmax(-1).to(value.dtype) @ value
    else:
        output = torch.nn.functional.scaled_dot_product_attention(heads, key, value, mask, scale=scale, enable_gqa=True)
    return (output if decoding else output.transpose(1, 2)).reshape(query.shape).contiguous()


def _visible(view: View, window: int) -> Tensor:
    """[blocks, queries, keys]."""
    blocks, seen = view.rows.shape
    slots, counts = torch.arange(seen, device=view.rows.device), view.counts[:, None, None]
    visible = slots < counts
    if view.ends is None or view.positions is None:
        distance = counts - 1 - slots
    else:
        keys = view.rows[:, None]
        queries = torch.arange(view.first, view.first + blocks * BLOCK, device=keys.device).view(blocks, BLOCK, 1)
        visible = visible & (keys <= queries) & (queries < view.ends[keys])
        distance = view.positions[queries] - view.positions[keys] if window else visible
    return visible & (distance < window) if window else visible
