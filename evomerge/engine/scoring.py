"""Log-likelihoods, with logits computed only where they are read."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from evomerge.engine.decoder import Decoder, Parameters
from evomerge.engine.forward import run_tree
from evomerge.engine.live import Weights
from evomerge.engine.memory import MemoryPlan
from evomerge.engine.packing import Tree, in_passes
from evomerge.engine.requests import Likelihood
from evomerge.merge.devices import Download, upload
from evomerge.merge.terms import Model


class Reading(NamedTuple):
    """Nodes whose logits are computed together, and the tokens to look up in them."""

    nodes: Tensor
    rows: Tensor
    targets: Tensor


class ScoringPass:
    """Requests that share one tree, packed once for any number of candidates."""

    def __init__(
        self, requests: Sequence[Likelihood], chunk_tokens: int, logit_rows: int, device: torch.device
    ) -> None:
        """`requests` are sorted by all their tokens but the last."""
        tree = Tree([request.tokens[:-1] for request in requests])
        self.size, self.chunks = tree.padded_size, tree.chunks(chunk_tokens, device)
        nodes = np.concatenate([path[-request.scored :] for path, request in zip(tree.paths, requests, strict=True)])
        targets = np.concatenate([request.tokens[-request.scored :] for request in requests])
        owners = np.repeat(np.arange(len(requests)), [request.scored for request in requests])
        order = np.argsort(nodes, kind="stable")
        self.owners, targets = owners[order], targets[order]  # the request of each token read
        distinct, rows = np.unique(nodes[order], return_inverse=True)
        self.readings = []
        for first in range(0, len(distinct), logit_rows):
            taken, part = (
                slice(*np.searchsorted(rows, [first, first + logit_rows])),
                distinct[first : first + logit_rows],
            )
            part = np.pad(part, (0, -len(part) % 8))  # few shapes, so few kernels to prepare
            self.readings.append(Reading(*(upload(a, device) for a in (part, rows[taken] - first, targets[taken]))))

    def sum_by_request(self, values: Tensor) -> np.ndarray:
        return np.bincount(self.owners, values.detach().cpu().double().numpy())


def read(decoder: Decoder, exit_: Parameters, hidden: Tensor, reading: Reading) -> Tensor:
    """For each token read: its log-probability, and 1 if another token is more likely."""
    logits = decoder.leave(exit_, hidden[0].index_select(0, reading.nodes))
    # As floats, a CPU finds the maximum several times quicker; of equal logits, the first is the greedy one.
    log_probabilities = logits.log_softmax(-1, dtype=torch.float32)
    chosen = log_probabilities.view(-1).index_select(0, reading.rows * logits.shape[1] + reading.targets)
    return torch.stack([chosen, first_maximum(log_probabilities.detach())[reading.rows] != reading.targets])


def first_maximum(scores: Tensor) -> Tensor:
    return scores.argmax(-1) if scores.is_cuda else torch.from_numpy(scores.float().numpy().argmax(-1))


def sort_requests(requests: Sequence[Likelihood]) -> list[int]:
    """The indices of the requests that score any token, in the order that a pass takes them."""
    return sorted((i for i, request in enumerate(requests) if request.scored), key=lambda i: requests[i].tokens[:-1])


class Scorer:
    def __init__(self, pieces: Sequence[Sequence[Likelihood]], plan: MemoryPlan) -> None:
        """No pass holds requests of two pieces. Answers come in the order of the pieces."""
        self._count, self._passes = 0, list[tuple[np.ndarray, ScoringPass]]()
        for requests in pieces:
            order = sort_requests(requests)
            for part in in_passes([requests[i].tokens[:-1] for i in order], plan.pass_tokens):
                scoring = ScoringPass(
                    [requests[i] for i in order[part]], plan.chunk_tokens, plan.logit_rows, plan.device
                )
                self._passes.append((self._count + np.array(order[part]), scoring))
            self._count += len(requests)
        self.largest_pass = max((scoring.size for _, scoring in self._passes), default=0)

    def launch(self, weights: Weights, models: Sequence[Model]) -> list[list[Download]]:
        """Queues the work on the device, and returns what `collect` needs, by pass and model."""
        return [list(map(Download, self._launch_pass(weights, models, scoring))) for _, scoring in self._passes]

    def collect(self, launched: list[list[Download]], model: int) -> tuple[np.ndarray, np.ndarray]:
        sums, misses = np.zeros(self._count), np.zeros(self._count)
        for (indices, scoring), results in zip(self._passes, launched, strict=True):
            sums[indices], misses[indices] = map(scoring.sum_by_request, results[model].result())
        return sums, misses == 0

    @staticmethod
    def _launch_pass(weights: Weights, models: Sequence[Model], scoring: ScoringPass) -> Iterator[Tensor]:
        states = run_tree(weights, models, scoring.chunks)
        with weights.together():
            for model, chunks in zip(models, states, strict=True):
                exit_, hidden = weights.exit(model.ends), torch.cat(chunks, 1)
                yield torch.cat([read(weights.decoder, exit_, hidden, reading) for reading in scoring.readings], 1)
