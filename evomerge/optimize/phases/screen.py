"""The screening phase: which inputs are worth blending at all, and where the blend starts."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from evomerge.fitness.results import DocumentBatch, Evaluation
from evomerge.optimize.phases.base import Phase
from evomerge.optimize.racing import is_clearly_ahead
from evomerge.optimize.sampling import FIRST_SAMPLE
from evomerge.optimize.spaces.parameters import InputPrior, ParameterSpace
from evomerge.optimize.state import StageState

log = logging.getLogger(__name__)

# An input is tried beside the best one at these sizes, and its genes move in units of the first that does no harm.
_UNITS = (1.0, 0.2, 0.04)
_TRIAL_WEIGHT = 0.5
_HARM = 0.02
_CLEAR_LEAD = 0.1
_LARGER_STARTS = (1.5, 2.0)


class Screen(Phase):
    """Tries each input beside the best one, and sets the state's `space` and `start` by what helps."""

    def applies(self, state: StageState) -> bool:
        return bool(state.space.learning_rates.any()) and self.stage.screening and self.stage.start is None

    def __call__(self, state: StageState) -> StageState:
        self.callback.on_phase_begin(f"{self.stage.name}: choosing the start")
        assert isinstance(state.space, ParameterSpace)
        probe = [pool.take(slice(2 * FIRST_SAMPLE[self.device])) for pool in state.ranking_pools(self.stage.rank_by)]
        priors = self._priors(state, state.space.with_one_weight_each(), probe)
        for name in state.inputs:
            if name not in priors:
                log.warning("'%s' only harms the blend, so stage '%s' gives it no weight.", name, self.stage.name)
            elif not priors[name].helps:
                log.info("'%s' shows no clear gain beside '%s', so its weight starts at 0.", name, state.best_input)
        space = state.space.with_inputs({name: priors[name] for name in state.inputs if name in priors})
        state = replace(state, space=space, start=space.start)
        return replace(state, start=self._start(state, space, probe)) if space.has_genes else state

    def _priors(
        self, state: StageState, space: ParameterSpace, probe: Sequence[DocumentBatch]
    ) -> dict[str, InputPrior]:
        """Returns a prior for each input that does no harm at some weight."""
        objective, best = state.objective, state.best_input

        def beside_best(others: Sequence[dict[str, float]]) -> list[Evaluation]:
            mixtures = (dict.fromkeys(state.inputs, 0.0) | {best: _TRIAL_WEIGHT} | other for other in others)
            return self.evaluate(replace(state, space=space), map(space.mixture, mixtures), probe)

        proven = [best, state.graph.first_with_a_path(state.inputs) or best, *_specialists(state)]
        priors = dict.fromkeys(proven, InputPrior())
        for unit in _UNITS:
            if doubtful := [name for name in state.inputs if name not in priors]:
                alone, *trials = beside_best([{}, *({name: unit * _TRIAL_WEIGHT} for name in doubtful)])
                for name, trial in zip(doubtful, trials, strict=True):
                    if objective.fitness(trial) >= objective.fitness(alone) - _HARM:
                        priors[name] = InputPrior(unit, helps=is_clearly_ahead(objective, trial, alone))
        return priors

    def _start(self, state: StageState, space: ParameterSpace, probe: Sequence[DocumentBatch]) -> np.ndarray:
        def best_of(starts: Sequence[np.ndarray]) -> np.ndarray:
            fitness = [state.objective.fitness(each) for each in self.evaluate(state, starts, probe)]
            return starts[fitness.index(max(fitness))]

        alone = space.single_model_genes()[state.best_input]
        if best_of([space.start, alone]) is not alone:
            return space.start
        # Some skills appear only near their full weight, and no gradient leads there from one input alone.
        return best_of([alone, *(space.with_weights_times(space.start, factor) for factor in _LARGER_STARTS)])


def _specialists(state: StageState) -> Iterator[str]:
    """Yields the inputs that lead on some task. What they cost elsewhere is for the search to weigh."""
    for task in (pool.task for pool in state.search_documents):
        normalized_scores = {
            name: state.objective.normalized_score(each.of(task)) for name, each in state.inputs.items()
        }
        if max(normalized_scores.values()) > normalized_scores[state.best_input] + _CLEAR_LEAD:
            yield max(normalized_scores, key=normalized_scores.__getitem__)
