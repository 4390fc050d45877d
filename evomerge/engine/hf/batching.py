"""Groups sequences of similar lengths into padded batches."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from evomerge.engine.requests import Tokens


def batches(lengths: dict[int, int], batch_tokens: int, threshold: float) -> Iterator[list[int]]:
    """Yields the keys of `lengths`, longest first, in batches of at most so many tokens with their padding.

    A sequence that is longer than `threshold` runs alone.
    """
    order = sorted(lengths, key=lambda index: -lengths[index])
    while order:
        count = 1 if lengths[order[0]] > threshold else max(1, batch_tokens // lengths[order[0]])
        yield order[:count]
        del order[:count]


def padded(sequences: Sequence[Tokens], side: str, device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns the input ids and the attention mask of a batch that is padded on the given side."""
    tokens = torch.nn.utils.rnn.pad_sequence([torch.tensor(s) for s in sequences], True, -1, side).to(device)
    return tokens.clamp_min(0), (tokens >= 0).long()
