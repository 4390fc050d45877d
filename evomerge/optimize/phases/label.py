"""The labelling phase: finding a reference answer for each document, so that likelihood can guide the search."""

import logging
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from evomerge.engine.requests import Completion
from evomerge.fitness.baselines import evaluate_baselines
from evomerge.fitness.document import Document
from evomerge.fitness.evaluator import Baseline, Evaluator
from evomerge.fitness.references import generated_reference, target_text
from evomerge.fitness.results import DocumentBatch, TaskResult
from evomerge.fitness.task import Task
from evomerge.optimize.callbacks import Callback
from evomerge.optimize.phases.base import Phase
from evomerge.optimize.stage import Stage
from evomerge.optimize.state import StageState

log = logging.getLogger(__name__)

_MAX_ANSWERED, _PROBED, _MIN_REFERENCES = 512, 16, 8


class Label(Phase):
    """Sets the state's `labelled`. Where a task has no reference answers, the sources' best are pseudo-labels."""

    def __init__(
        self, stage: Stage, evaluator: Evaluator, callback: Callback, device: str, baselines: Mapping[str, Baseline]
    ) -> None:
        super().__init__(stage, evaluator, callback, device)
        self._baselines = baselines

    def applies(self, state: StageState) -> bool:
        return super().applies(state) and bool(self.stage.warm_start or self.stage.rank_by != "metric")

    def __call__(self, state: StageState) -> StageState:
        labelled = []
        for pool in state.search_documents:
            if batch := self._labelled(pool, [each.of(pool.task) for each in state.baselines.values()]):
                labelled.append(batch._replace(by="likelihood"))
            else:
                log.info("%s has too few reference answers, so only its metric guides the search.", pool.task.name)
        return replace(state, labelled=labelled)

    def _labelled(self, pool: DocumentBatch, baselines: Sequence[TaskResult]) -> DocumentBatch | None:
        """Returns the documents that can be ranked by likelihood, if there are enough."""
        task, probed = pool.task, pool.documents[:_PROBED]
        if task.has_images:
            return None
        if task.settings.is_prompts_only:
            self.evaluator.ask_teacher(answered := pool.take(slice(_MAX_ANSWERED)))
            return answered
        if probed[0].lm_task.output_type != "generate_until":
            return pool if any(map(task.reference, probed)) else None
        are_bare = task.settings.think_end is not None or _targets_skip_the_working(baselines)
        if not are_bare and _targets_are_answers(task, probed):
            return pool
        asked = pool.take(slice(_MAX_ANSWERED))
        evaluations = evaluate_baselines(self.evaluator, self._baselines, [asked])
        good = _good_answers([each.of(task) for each in evaluations.values()])
        log.info(
            "%s has no answers to follow; the sources answered %d of %d documents well.",
            task.name,
            len(good),
            len(asked.documents),
        )
        pseudo_labels = {
            document: generated_reference(document, answer.text, answer.cut_off) for document, answer in good.items()
        }
        return DocumentBatch(task, tuple(good), pseudo_labels=pseudo_labels) if len(good) >= _MIN_REFERENCES else None


def _targets_are_answers(task: Task, documents: Sequence[Document]) -> bool:
    """Returns whether most targets score better than an empty answer, which a dummy such as IFEval's 0 does not."""
    gains = []
    for document in filter(target_text, documents):
        responses = [[[text] * each.repeats for each in document.instances] for text in (target_text(document), "")]
        values = document.lm_task.grade([document.instances] * 2, responses)
        target, silence = (task.score([document], [value]) for value in values)
        gains.append(task.sign * (target - silence) > 0)
    return 2 * sum(gains) > len(documents)


def _targets_skip_the_working(baselines: Sequence[TaskResult]) -> bool:
    """Returns whether good answers are far longer than the targets, as when a number ends a line of reasoning."""
    good = _good_answers(baselines)
    excess = [len(answer.text) - 3 * len(target_text(document) or "") for document, answer in good.items()]
    return bool(excess) and statistics.median(excess) > 16


def _good_answers(results: Sequence[TaskResult]) -> dict[Document, Completion]:
    """Returns each document's best answer, where that is in the better half and beats the worst answer seen."""
    task, documents, *_ = results[0].batch
    scores = task.sign * np.array([each.by_document for each in results])
    if not np.isfinite(scores).any():
        return {}
    worst = scores[np.isfinite(scores)].min()
    scores = np.where(np.isfinite(scores), scores, worst)
    best = scores.max(0)
    texts = [results[source].written[index] for index, source in enumerate(scores.argmax(0))]
    is_good = (best >= np.median(best)) & ((best > worst) | (worst >= 1))
    return {
        document: text
        for document, text, good in zip(documents, texts, is_good, strict=True)
        if good and text and text.text
    }
