"""Computes attention in plain torch, by gathering the listed keys into a dense tensor and masking it."""

import torch
from torch import Tensor

from evomerge.engine.prefix_tree import BLOCK, KEY_STEP, AttentionMetadata

_LONG_LIST = 256
# On a CPU, where the lists of keys are long. From three blocks on, torch's attention works in larger tiles.
_BLOCKS_JOINED, _DECODED_TOGETHER = 3, 32
# On a GPU, the most keys gathered at once. A block of prefill needs far more memory for each than a decoded token.
_MAX_KEYS = {"prefill": 1 << 14, "decode": 1 << 16}


def attend_gathered(
    metadata: AttentionMetadata,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    window: int,
    softcap: float,
    sinks: Tensor | None = None,
) -> Tensor:
    """Returns the attention output, on any device and differentiably. Tensors are [tokens, heads, head_dim]."""
    if window not in metadata.gathered:
        metadata.gathered[window] = _parts(metadata, window, query.dtype)
    queries = query.split([len(mask) * mask.shape[2] for _, mask in metadata.gathered[window]])
    outputs = [
        _attend_part(rows, mask, part, key, value, scale, softcap, sinks)
        for (rows, mask), part in zip(metadata.gathered[window], queries, strict=True)
    ]
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def _parts(metadata: AttentionMetadata, window: int, dtype: torch.dtype) -> list[tuple[Tensor, Tensor]]:
    """Returns key rows and masks for groups of blocks.

    On a GPU the groups bound the memory in use. On a CPU each group is trimmed to the keys that it needs.
    """
    blocks, seen = metadata.rows.shape
    if metadata.rows.is_cpu and seen > _LONG_LIST and metadata.ends is not None:
        sizes = {start: min(_BLOCKS_JOINED, blocks - start) * BLOCK for start in range(0, blocks, _BLOCKS_JOINED)}
        return [_rows_and_mask(_joined(metadata, start, size), window, dtype, size) for start, size in sizes.items()]
    rows, mask = _rows_and_mask(metadata, window, dtype, BLOCK)
    if rows.is_cuda:
        step = max(1, _MAX_KEYS["decode" if metadata.ends is None else "prefill"] // seen)
        return list(zip(rows.split(step), mask.split(step), strict=True))
    if seen <= _LONG_LIST:
        return [(rows, mask)]
    runs = [slice(start, start + _DECODED_TOGETHER) for start in range(0, blocks, _DECODED_TOGETHER)]
    needs = [(run, -(-int(metadata.counts[run].max()) // KEY_STEP) * KEY_STEP) for run in runs]
    return [(rows[run, :need].contiguous(), mask[run, ..., :need].contiguous()) for run, need in needs]


def _joined(metadata: AttentionMetadata, block: int, size: int) -> AttentionMetadata:
    """Returns `size` queries from this block on as one block, so that their ancestors are gathered only once."""
    first = metadata.first + block * BLOCK
    ancestors = metadata.rows[block, : int(metadata.counts[block]) - BLOCK]
    rows = torch.cat([ancestors, torch.arange(first, first + size, dtype=ancestors.dtype)])
    padded = torch.nn.functional.pad(rows, (0, -len(rows) % KEY_STEP))
    return AttentionMetadata(padded[None], torch.tensor([len(rows)]), first, metadata.ends, metadata.positions)


def _rows_and_mask(metadata: AttentionMetadata, window: int, dtype: torch.dtype, size: int) -> tuple[Tensor, Tensor]:
    # Masked keys still enter the arithmetic, so row 0, which is always finite, stands in for those not yet written.
    slots = torch.arange(metadata.rows.shape[1], device=metadata.rows.device)
    masked = ~visible_keys(metadata, window, size)[:, None]
    mask = torch.zeros_like(masked, dtype=dtype).masked_fill_(masked, -torch.inf)
    return metadata.rows.where(slots < metadata.counts[:, None], 0), mask


def _attend_part(
    rows: Tensor,
    mask: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    softcap: float,
    sinks: Tensor | None,
) -> Tensor:
    blocks, (_, key_heads, width) = len(rows), key.shape
    key, value = (t.index_select(0, rows.flatten()).unflatten(0, rows.shape).transpose(1, 2) for t in (key, value))
    if mask.shape[2] > BLOCK:  # each key is then read often enough to pay for a copy in order
        key, value = key.contiguous(), value.contiguous()
    # In decode, the query heads that share a KV head take the place of a block's tokens, so each key is read once.
    decoding = len(query) == blocks
    heads = query.view(blocks, key_heads, -1, width) if decoding else query.unflatten(0, (blocks, -1)).transpose(1, 2)
    # The fused backward pass is nondeterministic on a GPU.
    if softcap or sinks is not None or (query.is_cuda and query.requires_grad):
        key, value = (t.repeat_interleave(heads.shape[1] // key_heads, 1) for t in (key, value))
        scores = (heads @ key.mT).float() * scale
        scores = (scores / softcap).tanh() * softcap if softcap else scores
        output = probabilities(scores + mask, sinks).to(value.dtype) @ value
    else:
        output = torch.nn.functional.scaled_dot_product_attention(heads, key, value, mask, scale=scale, enable_gqa=True)
    return (output if decoding else output.transpose(1, 2)).reshape(query.shape).contiguous()


def probabilities(scores: Tensor, sinks: Tensor | None) -> Tensor:
    """Returns the softmax over the keys of [blocks, heads, queries, keys], less the share of each head's sink."""
    if sinks is None:
        return scores.softmax(-1)
    return torch.cat([scores, sinks.view(scores.shape[1], -1, 1).expand(*scores.shape[:3], 1)], -1).softmax(-1)[
        ..., :-1
    ]


def visible_keys(metadata: AttentionMetadata, window: int, size: int = BLOCK) -> Tensor:
    """Returns the boolean attention mask, [blocks, queries, keys]. In prefill, a block has `size` queries."""
    blocks, seen = metadata.rows.shape
    slots, counts = torch.arange(seen, device=metadata.rows.device), metadata.counts[:, None, None]
    visible = slots < counts
    if metadata.ends is None or metadata.positions is None:
        distance = counts - 1 - slots
    else:
        keys = metadata.rows[:, None]
        queries = metadata.first + torch.arange(blocks * size, device=keys.device).view(blocks, size, 1)
        visible = visible & (keys <= queries) & (queries < metadata.ends[keys])
        distance = metadata.positions[queries] - metadata.positions[keys] if window else visible
    return visible & (distance < window) if window else visible
