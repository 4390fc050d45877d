"""References for tasks that have none worth following: the sources' own answers, where those score well."""

import logging
import statistics
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from evomerge.engine.requests import Completion
from evomerge.fitness.document import Document
from evomerge.fitness.marks import Marks, Result, Sample
from evomerge.fitness.references import target_text, written_reference
from evomerge.fitness.task import Task

log = logging.getLogger(__name__)

_MOST_ANSWERED, _PROBED, _LEAST_REFERENCES = 512, 16, 8


def documents_with_references(
    search: Sample, baselines: Sequence[Marks], ask_sources: Callable[[Sequence[Sample]], Mapping[str, Result]]
) -> tuple[Document, ...]:
    """The search documents that can be ranked by likelihood, if there are enough. `baselines` are the sources'."""
    task, documents = search.task, search.documents
    if task.has_images:
        return ()
    if documents[0].subject.output_type != "generate_until":
        return documents if any(task.reference(document) for document in documents[:_PROBED]) else ()
    is_bare = task.settings.think_end is not None or _targets_skip_the_working(baselines)
    if not is_bare and _targets_are_answers(task, documents[:_PROBED]):
        return documents
    asked = search.take(slice(_MOST_ANSWERED))
    good = _good_answers([result.marks[0] for result in ask_sources([asked]).values()])
    task.references |= {document: written_reference(document, *answer) for document, answer in good.items()}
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
    for document in filter(target_text, documents):
        responses = [[[text] * each.repeats for each in document.instances] for text in (target_text(document), "")]
        values = document.subject.grade([document.instances] * 2, responses)
        target, silence = (task.score([document], [value]) for value in values)
        gains.append(task.sign * (target - silence) > 0)
    return 2 * sum(gains) > len(documents)


def _targets_skip_the_working(baselines: Sequence[Marks]) -> bool:
    """Whether the sources' good answers are far longer than the targets, as when a number ends a line of reasoning."""
    good = _good_answers(baselines)
    excess = [len(answer.text) - 3 * len(target_text(document) or "") for document, answer in good.items()]
    return bool(excess) and statistics.median(excess) > 16


def _good_answers(marks: Sequence[Marks]) -> dict[Document, Completion]:
    """Each document's best answer, where that is in the better half and beats the worst answer seen."""
    task, documents, _ = marks[0].sample
    merit = task.sign * np.array([each.by_document for each in marks])
    if not np.isfinite(merit).any():
        return {}
    worst = merit[np.isfinite(merit)].min()
    merit = np.where(np.isfinite(merit), merit, worst)
    best = merit.max(0)
    texts = [marks[source].written[index] for index, source in enumerate(merit.argmax(0))]
    is_good = (best >= np.median(best)) & ((best > worst) | (worst >= 1))
    return {
        document: text
        for document, text, good in zip(documents, texts, is_good, strict=True)
        if good and text and text.text
    }
