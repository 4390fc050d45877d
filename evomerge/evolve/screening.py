"""Where a blend starts, and which inputs are worth blending at all."""

import logging
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from evomerge.evolve.blend_space import BlendSpace, Trust
from evomerge.evolve.racing import is_clearly_ahead
from evomerge.evolve.settings import Stage
from evomerge.evolve.workbench import Workbench
from evomerge.fitness.marks import Result, Sample
from evomerge.fitness.objective import Objective

log = logging.getLogger(__name__)

# An input is tried beside the best one at these sizes, and its genes move in units of the first that does no harm.
_UNITS = (1.0, 0.2, 0.04)
_TRIAL = 0.5
_HARM = 0.02
_LARGER_STARTS = (1.5, 2.0)
_CLEAR_LEAD = 0.1


def screened_space(
    bench: Workbench,
    stage: Stage,
    alone: Mapping[str, Result],
    best: str,
    probe: Sequence[Sample],
    objective: Objective,
) -> BlendSpace:
    """`alone` holds each input's own result."""

    def space_of(trust: dict[str, Trust], settings: Stage = stage) -> BlendSpace:
        return BlendSpace(settings, bench.library, {n: trust[n] for n in alone if n in trust}, bench.seed)

    everyone = dict.fromkeys(alone, Trust())
    if not (space := space_of(everyone)).rates.any() or stage.start is not None or not stage.screening:
        return space
    trial_space = space_of(everyone, stage.model_copy(update={"bounds": (0.0, 1.0), "genes": "model"}))

    def beside_best(others: Sequence[dict[str, float]]) -> list[Result]:
        mixtures = (dict.fromkeys(alone, 0.0) | {best: _TRIAL} | other for other in others)
        return bench.try_out([trial_space.decode(trial_space.mixture(weights)) for weights in mixtures], probe)

    proven = [best, bench.library.first_routed(alone) or best, *_specialists(alone, best, objective)]
    trust = dict.fromkeys(proven, Trust())
    for unit in _UNITS:
        if doubtful := [name for name in alone if name not in trust]:
            baseline, *trials = beside_best([{}, *({name: unit * _TRIAL} for name in doubtful)])
            for name, trial in zip(doubtful, trials, strict=True):
                if objective.fitness(trial) >= objective.fitness(baseline) - _HARM:
                    trust[name] = Trust(unit, helps=is_clearly_ahead(objective, trial, baseline))
    for name in alone:
        if name not in trust:
            log.warning("'%s' only harms the blend, so stage '%s' gives it no weight.", name, stage.name)
        elif not trust[name].helps:
            log.info("'%s' shows no clear gain beside '%s', so its weight starts at 0.", name, best)

    space = space_of(trust)

    def best_of(starts: Sequence[np.ndarray]) -> np.ndarray:
        results = bench.try_out([space.decode(genes) for genes in starts], probe)
        return max(zip(starts, results, strict=True), key=lambda pair: objective.fitness(pair[1]))[0]

    if len(space.start) and best_of([space.start, corner := space.corners()[best]]) is corner:
        # Some skills appear only near their full weight, and no gradient leads there from one input alone.
        space.start = best_of([corner, *(space.with_weights_times(space.start, each) for each in _LARGER_STARTS)])
    return space


def _specialists(alone: Mapping[str, Result], best: str, objective: Objective) -> Iterator[str]:
    """Those that lead on some task. They need no trial: what they cost elsewhere is for the search to weigh."""
    for marks in alone[best].marks:
        merits = {name: objective.merit(result.of(marks.sample.task)) for name, result in alone.items()}
        if marks.sample.task.guides_search and max(merits.values()) > merits[best] + _CLEAR_LEAD:
            yield max(merits, key=merits.__getitem__)
