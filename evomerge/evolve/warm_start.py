"""Gradient ascent on the likelihood of reference answers. Only a merge's coefficients are learnt."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from evomerge.evolve.documents import Deck
from evomerge.evolve.forecast import GRADIENT_COST
from evomerge.evolve.settings import Stage
from evomerge.evolve.space import Space
from evomerge.evolve.workbench import Clock, Workbench
from evomerge.fitness.marks import Sample
from evomerge.fitness.objective import Objective
from evomerge.fitness.references import Reference
from evomerge.fitness.task import Task

DOCUMENTS_PER_STEP = 36
_EPOCHS, _STEP_RANGE = 9, (30, 150)
_SHARE_FOR_SCALES = 1 / 4  # a path's scales are few, and settle soon
_MOST_TOKENS = 4096
_FLOOR_CHECK_EVERY, _FLOOR_DOCUMENTS = 10, 128
_FLOOR_MARGIN = 0.05  # scores on the documents being learnt from run high


def count_steps(stage: Stage, pools: Sequence[Sample]) -> int:
    if not isinstance(stage.warm_start, bool):
        return stage.warm_start
    documents = sum(len(pool.documents) for pool in pools)
    steps = np.clip(_EPOCHS * documents / DOCUMENTS_PER_STEP, *_STEP_RANGE)
    return stage.warm_start * round(steps * (_SHARE_FOR_SCALES if stage.space == "data_flow" else 1))


def climb(
    bench: Workbench,
    space: Space,
    start: np.ndarray,
    deck: Deck,
    objective: Objective,
    steps: int,
    clock: Clock,
    stage: str,
) -> np.ndarray:
    differentiate = bench.evaluator.journal.differentiator(steps)
    # Adam's steps have about the same size for every gene, so it moves genes measured in their own rates.
    moved = torch.zeros(len(start), dtype=torch.float64)
    adam = torch.optim.Adam([moved], betas=(0.8, 0.95), maximize=True)
    weights = {pool.task: pool.task.settings.weight for pool in deck.pools}
    pulls = {task: max(weights.values()) or 1.0 for task in objective.floors if task in weights}
    genes, recent = start, list[float]()
    for step in range(steps):
        if (progress := max(step / steps, clock.share_used)) >= 1:
            break
        began = bench.evaluator.journal.seconds
        model = bench.library.resolve(space.decode(genes))
        if pulls and step % _FLOOR_CHECK_EVERY == _FLOOR_CHECK_EVERY - 1:
            floored = [Sample(p.task, p.documents[:_FLOOR_DOCUMENTS]) for p in deck.pools if p.task in pulls]
            for marks in next(bench.evaluator.run([model], floored)).marks:
                pulls[marks.sample.task] *= 1.4 if objective.margin(marks) < _FLOOR_MARGIN else 1 / 1.4
        batch = _batch(deck, {task: weight + pulls.get(task, 0) for task, weight in weights.items()})
        requests = [request for answer, _ in batch for request in answer.requests]
        if requests:
            gradient = differentiate(model, requests, partial(_measure, batch))
            if np.isfinite(slopes := space.pull_back(genes, gradient)).all():
                moved.grad, adam.param_groups[0]["lr"] = torch.from_numpy(slopes), 1 - progress
                adam.step()
                genes = space.clip(start + space.rates * moved.numpy())
                moved.copy_(torch.from_numpy((genes - start) / np.where(space.rates, space.rates, 1)))
                recent = [*recent[-9:], gradient.value]
                bench.keeper.record_step(
                    {"stage": stage, "step": step, "likelihood": gradient.value, "elapsed": bench.elapsed}
                )
            if step:  # the first one compiles
                bench.forecast.observe(bench.evaluator.journal.seconds - began, DOCUMENTS_PER_STEP * GRADIENT_COST)
        bench.keep_best(space.decode(genes))
        bench.progress.advance(float(np.mean(recent)) if recent else None)
    return genes


def _batch(deck: Deck, weights: dict[Task, float]) -> list[tuple[Reference, float]]:
    """References with their shares of the objective; as many as fit, and at least one a task."""
    batch = []
    for sample in deck.deal(max(2, DOCUMENTS_PER_STEP // len(deck.pools))):
        answers, tokens = list[Reference](), 0
        for answer in filter(None, map(sample.task.reference, sample.documents)):
            tokens += len(answer.requests[0].tokens) + sum(request.scored for request in answer.requests[1:])
            if answers and tokens > _MOST_TOKENS / len(deck.pools):
                break
            answers.append(answer)
        batch += [(answer, weights[sample.task] / sum(weights.values()) / len(answers)) for answer in answers]
    return batch


def _measure(batch: list[tuple[Reference, float]], log_likelihoods: np.ndarray) -> tuple[float, np.ndarray]:
    parts = np.split(log_likelihoods, np.cumsum([len(answer.requests) for answer, _ in batch])[:-1])
    with np.errstate(invalid="ignore"):
        measured = [(share, *answer.measure(part)) for (answer, share), part in zip(batch, parts, strict=True)]
    return sum(share * value for share, value, _ in measured), np.concatenate([share * s for share, _, s in measured])
