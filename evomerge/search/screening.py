"""Where a blend starts, and which inputs are worth blending at all."""

import logging
from collections.abc import Iterator, Mapping, Sequence

from evomerge.fitness.marks import Result, Sample
from evomerge.fitness.objective import Objective
from evomerge.search.blend_space import PAPER_START, BlendSpace
from evomerge.search.settings import Stage
from evomerge.search.workbench import Workbench

log = logging.getLogger(__name__)

# An input is tried beside the best one at these sizes, and its genes move in units of the first that does no harm.
_UNITS = (1.0, 0.2, 0.04)
_HARM = 0.02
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
    inputs = list(alone)

    def space_of(units: dict[str, float], settings: Stage = stage) -> BlendSpace:
        ordered = {name: units[name] for name in inputs if name in units}
        return BlendSpace(settings, bench.library, ordered, bench.base, bench.seed)

    def fitness(space: BlendSpace, mixtures: Sequence[dict[str, float]]) -> list[float]:
        steps = [space.decode(space.mixture(weights)) for weights in mixtures]
        return [objective.fitness(result) for result in bench.try_out(steps, probe)]

    everyone = dict.fromkeys(inputs, 1.0)
    if stage.start is not None or not len(space_of(everyone).start):
        return space_of(everyone)
    units = dict.fromkeys(
        [best, bench.library.first_routed(inputs) or best, *_specialists(alone, best, objective)], 1.0
    )
    trial_space = space_of(everyone, stage.model_copy(update={"bounds": (0.0, 1.0), "genes": "model"}))
    only_best = dict.fromkeys(inputs, 0.0) | {best: PAPER_START}
    (baseline,) = fitness(trial_space, [only_best])
    for unit in _UNITS:
        doubtful = [name for name in inputs if name not in units]
        trials = fitness(trial_space, [only_best | {name: unit * PAPER_START} for name in doubtful])
        units |= {name: unit for name, trial in zip(doubtful, trials, strict=True) if trial >= baseline - _HARM}
    for name in inputs:
        if name not in units:
            log.warning("'%s' only harms the blend, so stage '%s' gives it no weight.", name, stage.name)

    space = space_of(units)
    if len(space.start):
        starts = [space.start, space.mixture({best: 1.0})]
        results = bench.try_out([space.decode(genes) for genes in starts], probe)
        space.start = max(zip(starts, results, strict=True), key=lambda pair: objective.fitness(pair[1]))[0]
    return space


def _specialists(alone: Mapping[str, Result], best: str, objective: Objective) -> Iterator[str]:
    """Those that lead on some task. They need no trial: what they cost elsewhere is for the search to weigh."""
    for marks in alone[best].marks:
        merits = {name: objective.merit(result.of(marks.sample.task)) for name, result in alone.items()}
        if marks.sample.task.guides_search and max(merits.values()) > merits[best] + _CLEAR_LEAD:
            yield max(merits, key=merits.__getitem__)
