"""Computes log-likelihoods with a whole transformers model, in padded batches."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from evomerge.checkpoint.architecture import long_rope_threshold
from evomerge.engine.hf.batching import batches, padded
from evomerge.engine.requests import LoglikelihoodRequest, Tokens


class ScoringBatch(NamedTuple):
    """Holds the sequences of one forward pass, and for each scored token where its logits are and whose it is."""

    sequences: list[Tokens]
    places: np.ndarray  # row × longest length + position
    targets: np.ndarray
    owners: np.ndarray  # the index of the request

    def log_probabilities(self, model: Any) -> tuple[Tensor, Tensor]:
        """Returns each scored token's log-probability, and whether it is the most likely token."""
        # Padding on the right comes after every scored token, so it changes nothing even in a recurrent layer.
        tokens, mask = padded(self.sequences, "right", model.device)
        needed, rows = (torch.from_numpy(each).to(model.device) for each in np.unique(self.places, return_inverse=True))
        is_selected = False

        def select(_: Any, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            nonlocal is_selected
            if is_selected := arguments[0].shape[:-1] == tokens.shape:
                return (arguments[0].flatten(0, 1)[None, needed.to(arguments[0].device)], *arguments[1:])
            return arguments

        # Logits are computed only where they are read, if the model has an ordinary head.
        with (model.get_output_embeddings() or torch.nn.Identity()).register_forward_pre_hook(select):
            logits = model(input_ids=tokens, attention_mask=mask, use_cache=False).logits.flatten(0, 1)
        logits = (logits if is_selected else logits[needed]).float().log_softmax(-1)
        targets = torch.from_numpy(self.targets).to(logits.device)
        return logits[rows, targets], logits.argmax(-1)[rows] == targets


def scoring_batches(model: Any, requests: Sequence[LoglikelihoodRequest], batch_tokens: int) -> Iterator[ScoringBatch]:
    """Yields batches that score every request. A request whose input begins another's is read from that one's row."""
    inputs = {index: request.tokens[:-1] for index, request in enumerate(requests) if request.scored}
    readers: dict[int, list[int]] = {}
    longer, threshold = None, long_rope_threshold(model.config)
    for index in sorted(inputs, key=inputs.__getitem__, reverse=True):
        if longer is None or len(inputs[longer]) > threshold or inputs[longer][: len(inputs[index])] != inputs[index]:
            longer = index
        readers.setdefault(longer, []).append(index)
    for batch in batches({index: len(inputs[index]) for index in readers}, batch_tokens, threshold):
        scored = [
            (row * len(inputs[batch[0]]) + position, requests[reader].tokens[position + 1], reader)
            for row, index in enumerate(batch)
            for reader in readers[index]
            for position in range(len(inputs[reader]) - requests[reader].scored, len(inputs[reader]))
        ]
        yield ScoringBatch([inputs[index] for index in batch], *np.array(scored).T.copy())


def score(model: Any, requests: Sequence[LoglikelihoodRequest], batch_tokens: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns each request's log-likelihood, and whether its scored tokens are all greedy."""
    sums, greedy = np.zeros(len(requests)), np.ones(len(requests), bool)
    for batch in scoring_batches(model, requests, batch_tokens):
        values, is_greedy = batch.log_probabilities(model)
        np.add.at(sums, batch.owners, values.cpu().numpy())
        np.logical_and.at(greedy, batch.owners, is_greedy.cpu().numpy())
    return sums, greedy
