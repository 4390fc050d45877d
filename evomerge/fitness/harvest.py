"""References for tasks that have none worth following: the sources' own answers, where those score well."""

import logging
import statistics
from collections.abc import Sequence

import numpy as np

from evomerge.fitness.evaluator import Evaluator, Marks, Sample, reference
from evomerge.fitness.references import target_text, written_reference
from evomerge.fitness.subject import Document
from evomerge.fitness.task import Task
from evomerge.merge.terms import Model

log = logging.getLogger(__name__)

_MOST_ANSWERED, _PROBED, _LEAST_REFERENCES = 512, 16, 8


def documents_with_references(
    search: Sample, baselines: Sequence[Marks], sources: Sequence[Model], evaluator: Evaluator
) -> tuple[Document, ...]:
    """The search documents that can be ranked by likelihood, if there are enough. `baselines` are the sources'."""
    task, documents = search.task, search.documents
    if documents[0].subject.output_type != "generate_until":
        return documents if any(reference(task, document) for document in documents[:_PROBED]) else ()
    if _targets_are_answers(task, documents[:_PROBED]) and not _targets_skip_the_working(baselines):
        return documents
    asked = search.take(slice(_MOST_ANSWERED))
    good = _good_answers([result.marks[0] for result in evaluator.recall(sources, [asked])])
    task.references |= {document: written_reference(document, text) for document, text in good.items()}
    log.info(
        "%s has no answers to follow; the sources answered %d of %d documents well.",
        task.name,
        len(good),
        len(asked.documents),
    )
    return tuple(good) if len(good) >= _LEAST_REFERENCES else ()


def _targets_are_answers(task: Task, documents: Sequence[Document]) -> bool:
    """A dummy target, such as IFEval's 0, earns little more than silence does."""
    gains = []
    for document in documents:
        responses = [
            [[text] * each.repeats for each in document.instances] for text in (target_text(document) or "", "")
        ]
        target, silence = (
            task.score([document], [value]) for value in document.subject.grade([document] * 2, responses)
        )
        gains.append(task.sign * (target - silence) > 0)
    return 2 * sum(gains) > len(gains)


def _targets_skip_the_working(baselines: Sequence[Marks]) -> bool:
    """Whether the sources' good answers are far longer than the targets, as when a number ends a line of reasoning."""
    good = _good_answers(baselines)
    excess = [len(text) - 3 * len(target_text(document) or "") for document, text in good.items()]
    return bool(excess) and statistics.median(excess) > 16


def _good_answers(marks: Sequence[Marks]) -> dict[Document, str]:
    """Each document's best answer, where that is in the better half and beats the worst answer seen."""
    task, documents, _ = marks[0].sample
    merit = np.array([[task.sign * each.take(slice(i, i + 1)).score for i in range(len(documents))] for each in marks])
    if not np.isfinite(merit).any():
        return {}
    worst = merit[np.isfinite(merit)].min()
    merit = np.where(np.isfinite(merit), merit, worst)
    best = merit.max(0)
    texts = [marks[source].texts[index] for index, source in enumerate(merit.argmax(0))]
    is_good = (best >= np.median(best)) & ((best > worst) | (worst >= 1))
    return {document: text for document, text, good in zip(documents, texts, is_good, strict=True) if good and text}
