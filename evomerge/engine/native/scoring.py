"""Computes log-likelihoods, with logits only at the positions that are scored."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from evomerge.engine.memory_plan import MemoryPlan
from evomerge.engine.native.layerwise_model import LayerwiseModel, Parameters
from evomerge.engine.native.prefill import prefill
from evomerge.engine.native.weights import OnDemandWeights
from evomerge.engine.prefix_tree import PrefixTree, in_passes
from evomerge.engine.requests import LoglikelihoodRequest
from evomerge.merge.devices import HostCopy, upload
from evomerge.merge.lazy import LazyModel


class LogitLookup(NamedTuple):
    """Holds tree nodes whose logits are computed together, and the row and token id of each scored token."""

    nodes: Tensor
    rows: Tensor
    targets: Tensor


class ScoringPass:
    """Holds requests packed into one prefix tree, which any number of candidates can then be scored on."""

    def __init__(
        self, requests: Sequence[LoglikelihoodRequest], chunk_tokens: int, logit_rows: int, device: torch.device
    ) -> None:
        """Takes requests that are sorted by all their tokens but the last."""
        tree = PrefixTree([request.tokens[:-1] for request in requests])
        self.size, self.chunks = tree.padded_size, tree.chunks(chunk_tokens, device)
        nodes = np.concatenate([path[-request.scored :] for path, request in zip(tree.paths, requests, strict=True)])
        targets = np.concatenate([request.tokens[-request.scored :] for request in requests])
        owners = np.repeat(np.arange(len(requests)), [request.scored for request in requests])
        order = np.argsort(nodes, kind="stable")
        self.owners, targets = owners[order], targets[order]  # the request of each scored token
        distinct, rows = np.unique(nodes[order], return_inverse=True)
        self.lookups = []
        for first in range(0, len(distinct), logit_rows):
            taken, part = (
                slice(*np.searchsorted(rows, [first, first + logit_rows])),
                distinct[first : first + logit_rows],
            )
            part = np.pad(part, (0, -len(part) % 8))  # few shapes, so few kernels to prepare
            self.lookups.append(LogitLookup(*(upload(a, device) for a in (part, rows[taken] - first, targets[taken]))))

    def sum_by_request(self, values: Tensor) -> np.ndarray:
        """Returns each request's sum of `values`, which has one entry per scored token."""
        return np.bincount(self.owners, values.detach().cpu().double().numpy())


def gather_logprobs(layerwise: LayerwiseModel, exit_: Parameters, hidden: Tensor, lookup: LogitLookup) -> Tensor:
    """Returns [2, scored tokens]: each token's log-probability, and 1 where it is not the greedy token."""
    logits = layerwise.compute_logits(exit_, hidden[0].index_select(0, lookup.nodes))
    # A CPU finds the maximum several times faster in float32. Among equal logits, the first is the greedy token.
    log_probabilities = logits.log_softmax(-1, dtype=torch.float32)
    chosen = log_probabilities.view(-1).index_select(0, lookup.rows * logits.shape[1] + lookup.targets)
    return torch.stack([chosen, argmax(log_probabilities.detach())[lookup.rows] != lookup.targets])


def argmax(scores: Tensor) -> Tensor:
    """Returns the argmax over the last dimension, taking the first index in a tie."""
    return scores.argmax(-1) if scores.is_cuda else torch.from_numpy(scores.float().numpy().argmax(-1))


def sort_requests(requests: Sequence[LoglikelihoodRequest]) -> list[int]:
    """Returns the indices of the requests that score any token, in the order that `ScoringPass` needs."""
    return sorted((i for i, request in enumerate(requests) if request.scored), key=lambda i: requests[i].tokens[:-1])


class Scorer:
    """Packs shards of log-likelihood requests into prefix trees once, and scores models on them."""

    def __init__(self, shards: Sequence[Sequence[LoglikelihoodRequest]], plan: MemoryPlan) -> None:
        """Packs each shard in `shards` separately, so that no scoring pass holds requests of two shards."""
        self._count, self._passes = 0, list[tuple[np.ndarray, ScoringPass]]()
        for requests in shards:
            order = sort_requests(requests)
            for part in in_passes([requests[i].tokens[:-1] for i in order], plan.pass_tokens):
                scoring = ScoringPass(
                    [requests[i] for i in order[part]], plan.chunk_tokens, plan.logit_rows, plan.device
                )
                self._passes.append((self._count + np.array(order[part]), scoring))
            self._count += len(requests)
        self.largest_pass = max((scoring.size for _, scoring in self._passes), default=0)

    def launch(self, weights: OnDemandWeights, models: Sequence[LazyModel]) -> list[list[HostCopy]]:
        """Queues the scoring on the device, and returns the pending results for `collect`, by pass and model."""
        return [list(map(HostCopy, self._launch_pass(weights, models, scoring))) for _, scoring in self._passes]

    def collect(self, launched: list[list[HostCopy]], model: int) -> tuple[np.ndarray, np.ndarray]:
        """Waits for the model at this index, and returns each request's log-likelihood and non-greedy tokens."""
        sums, misses = np.zeros(self._count), np.zeros(self._count)
        for (indices, scoring), results in zip(self._passes, launched, strict=True):
            sums[indices], misses[indices] = map(scoring.sum_by_request, results[model].result())
        return sums, misses

    @staticmethod
    def _launch_pass(weights: OnDemandWeights, models: Sequence[LazyModel], scoring: ScoringPass) -> Iterator[Tensor]:
        states = prefill(weights, models, scoring.chunks)
        with weights.keep_streamed():
            for model, chunks in zip(models, states, strict=True):
                exit_, hidden = weights.exit(model.ends), torch.cat(chunks, 1)
                yield torch.cat(
                    [gather_logprobs(weights.layerwise, exit_, hidden, lookup) for lookup in scoring.lookups], 1
                )
