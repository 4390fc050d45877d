"""Telling the user when the token limit, and not the models, decides the scores."""

import logging
from collections.abc import Sequence

from evomerge.errors import InputError
from evomerge.fitness.marks import Result
from evomerge.fitness.task import Task

log = logging.getLogger(__name__)

_WORTH_A_WARNING = 0.2
_ADVICE = "raise it with `generation: {max_gen_toks: N}`"


def check_cut_off(task: Task, baselines: Sequence[Result]) -> None:
    """An answer that is cut off is still graded, but one that never left its thinking is no answer."""
    shares = [result.cut_off[task.name] for result in baselines if task.name in result.cut_off]
    settings = task.settings
    # The limit for a one-line answer from a user's file is already beyond the longest right one.
    is_ample = settings.data is not None and settings.is_one_line and not (settings.think_end or settings.generation)
    if is_ample or not shares or min(shares) < _WORTH_A_WARNING:
        return
    written = [each for result in baselines for each in result.of(task).written if each]
    end = settings.think_end
    if end and task.guides_search and all(each.cut_off and end not in each.text for each in written):
        raise InputError(
            f"on {task.name}, every answer of every source reached the token limit before '{end}'; {_ADVICE}"
        )
    log.warning(
        "On %s, %.0f%% or more of each source's answers reach the token limit; %s.",
        task.name,
        100 * min(shares),
        _ADVICE,
    )
