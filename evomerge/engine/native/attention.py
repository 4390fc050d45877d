"""Registers the attention function that transformers' layers call. `current_attention` sets what it attends to."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface

from evomerge.engine.native.attention_gathered import attend_gathered
from evomerge.engine.native.attention_sparse import attend_sparse, can_attend_sparse
from evomerge.engine.prefix_tree import BLOCK, AttentionMetadata, PrefixTree
from evomerge.logs import announce_fallback
from evomerge.merge.devices import upload

IMPLEMENTATION = "evomerge"
_KERNEL_TOLERANCE = 0.05  # on values of about 1: rounding to bfloat16 stays well below it, and a wrong kernel does not


class AttentionContext(NamedTuple):
    """Tells a layer's attention which keys each token attends to, and where keys and values are stored."""

    metadata: AttentionMetadata
    memory: Tensor | None  # keys and values, [2, rows, heads, head_dim]; None if tokens attend only to each other
    rows: slice | Tensor  # where these tokens' own keys and values go
    may_use_kernel: bool = True


# A context variable, because not every architecture's layers pass extra arguments on to their attention.
current_attention = ContextVar[AttentionContext]("current_attention")


def _attend(
    query: Tensor, key: Tensor, value: Tensor, scale: float, window: int, softcap: float, sinks: Tensor | None
) -> Tensor:
    """Stores the new keys and values if there is memory for them, and returns the attention output.

    Tensors are [tokens, heads, head_dim]. A sliding window or soft cap of 0 means none. `sinks` has a logit for each
    head, which takes a share of the softmax and has no value.
    """
    metadata, memory, rows, may_use_kernel = current_attention.get()
    attend: Callable[..., Tensor] = attend_gathered
    if memory is not None:
        if memory.shape[2:] != key.shape[1:]:  # a row has room for the keys of the widest layer
            memory = memory.flatten(2)[..., : key.shape[1] * key.shape[2]].unflatten(2, key.shape[1:])
        memory[0, rows], memory[1, rows] = key, value
        key, value = memory
        if can_attend_sparse(metadata, key):
            attend = attend_sparse
        elif query.is_cuda and may_use_kernel:
            shape = query.shape[1], *key.shape[1:]
            is_tree, has_sinks = metadata.ends is not None, sinks is not None
            attend = _gpu_attention(query.device, query.dtype, shape, is_tree, window, softcap, has_sinks)
    return attend(metadata, query, key, value, scale, window, softcap, sinks)


# Opaque to the compiler, so that one compiled layer serves scoring, prefill and decode, at any depth of any model.
_attend_op = torch.library.custom_op("evomerge::attend", _attend, mutates_args=())
_attend_op.register_fake(lambda query, *_: torch.empty_like(query))


def _attention_forward(
    module: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, None]:
    attend = _attend_op if torch.compiler.is_compiling() else _attend
    value_width = value.shape[-1]
    if value_width < key.shape[-1]:  # as in latent attention
        value = torch.nn.functional.pad(value, (0, key.shape[-1] - value_width))
    output = attend(
        query[0].transpose(0, 1).contiguous(),
        key[0].transpose(0, 1),
        value[0].transpose(0, 1),
        kwargs.get("scaling") or query.shape[-1] ** -0.5,
        kwargs.get("sliding_window") or 0,
        kwargs.get("softcap") or 0.0,
        kwargs.get("s_aux"),
    )
    return output[None, ..., :value_width], None


AttentionInterface.register(IMPLEMENTATION, _attention_forward)


@cache
def _gpu_attention(
    device: torch.device,
    dtype: torch.dtype,
    shape: tuple[int, int, int],
    is_tree: bool,
    window: int,
    softcap: float,
    has_sinks: bool = False,
) -> Callable[..., Tensor]:
    """Returns the Triton kernel if it runs on this GPU and passes a test, and else the plain torch attention.

    `shape` is (query heads, KV heads, head_dim).
    """
    (heads, key_heads, width), rng = shape, np.random.default_rng(0)
    if is_tree:
        (chunk,) = PrefixTree([(0,) * 80, (0,) * 9 + (1,) * 30]).chunks(2 * BLOCK, device)
        metadata, tokens = chunk.metadata, len(chunk.tokens)
    else:
        rows, counts = rng.integers(2 * BLOCK, size=(2, 80), dtype=np.int32), np.array([80, 3], np.int32)
        metadata, tokens = AttentionMetadata(upload(rows, device), upload(counts, device)), 2
    query, key, value = (
        upload(rng.standard_normal((*size, width), np.float32), device).to(dtype)
        for size in ((tokens, heads), (2 * BLOCK, key_heads), (2 * BLOCK, key_heads))
    )
    sinks = upload(np.linspace(0, 5, heads, dtype=np.float32), device).to(dtype) if has_sinks else None
    trial = metadata, query, key, value, width**-0.5, window, softcap, sinks
    try:
        from evomerge.engine.native import attention_kernel

        kernel = partial(attention_kernel.attend_triton, attention_kernel.largest_tiles_that_fit(*trial))
        if torch.allclose(kernel(*trial), attend_gathered(*trial), rtol=_KERNEL_TOLERANCE, atol=_KERNEL_TOLERANCE):
            return kernel
        cause: BaseException | str = "its results are wrong on this card"
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton may be missing, or lack a C compiler, or not know the card
        cause = error
    announce_fallback("Computing attention without the Triton kernel, which is slower", cause)
    return attend_gathered
