"""Picks held-out documents on which the winning merge and its best rival scored differently, for the report."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from lm_eval.models.utils import postprocess_generated_text

from evomerge.engine.requests import Completion
from evomerge.fitness.document import Document
from evomerge.fitness.evaluator import Evaluator
from evomerge.fitness.references import chosen_index, target_text
from evomerge.fitness.results import DocumentBatch, TaskResult
from evomerge.merge.lazy import LazyModel

_MAX_EXAMPLES, _MAX_CHARS = 5, 1500


@dataclass(frozen=True)
class Example:
    """Holds one document as the report shows it: its prompt, the expected answer, and both models' results."""

    prompt: str
    expected: str | None
    answers: tuple[str | None, str | None]  # the winner's and the rival's
    scores: tuple[float, float]


@dataclass(frozen=True)
class Comparison:
    """Holds how many documents the winner won and lost against a rival, with the clearest examples of each."""

    wins: int
    losses: int
    won: list[Example]
    lost: list[Example]


@dataclass(frozen=True)
class Sample:
    """Holds what the merge and its teacher wrote for one held-out prompt."""

    task: str
    prompt: str
    teacher: str
    teachers_answer: str
    answer: str | None  # None if the merge gave NaN


def sample_answers(evaluator: Evaluator, model: LazyModel, batches: Sequence[DocumentBatch]) -> list[Sample]:
    """Has the model answer the first few documents of each task of prompts alone, whose metric has it write nothing."""
    asked = [
        (batch.task, document, document.teachers_answer, document.requests()[0][0])
        for batch in batches
        for document in batch.documents[:_MAX_EXAMPLES]
        if document.teachers_answer
    ]

    def text(completion: Completion, request: Any) -> str:
        return shortened(postprocess_generated_text(completion.text, list(request.stops), None))

    answers = evaluator.generate(model, [request for *_, request in asked])
    return [
        Sample(
            task.name,
            shortened(document.prompt),
            str(task.settings.teacher),
            text(theirs, request),
            text(ours, request) if ours else None,
        )
        for (task, document, theirs, request), ours in zip(asked, answers, strict=True)
    ]


def compare_documents(winner: TaskResult, rival: TaskResult) -> Comparison:
    """Compares two models' results on the same batch, document by document."""
    winner_scores, rival_scores = winner.by_document, rival.by_document
    with np.errstate(invalid="ignore"):
        leads = np.nan_to_num(winner.batch.task.sign * (winner_scores - rival_scores))

    def widest(gaps: np.ndarray) -> list[Example]:
        examples = []
        for index in np.argsort(-gaps, kind="stable")[: min(_MAX_EXAMPLES, (gaps > 0).sum())]:
            document = winner.batch.documents[index]
            answers = _answer(winner, index), _answer(rival, index)
            scores = float(winner_scores[index]), float(rival_scores[index])
            examples.append(Example(shortened(document.prompt), expected_answer(document), answers, scores))
        return examples

    return Comparison(int((leads > 0).sum()), int((leads < 0).sum()), widest(leads), widest(-leads))


def expected_answer(document: Document) -> str | None:
    """Returns the document's target, shortened for display, or None if it has none, as in a perplexity task."""
    target = None if document.lm_task.output_type == "loglikelihood_rolling" else target_text(document)
    return target and shortened(target)


def shortened(text: str) -> str:
    """Returns the text for display, with its middle left out if it is long."""
    return text if len(text) <= _MAX_CHARS else f"{text[: _MAX_CHARS // 3]} […] {text[-2 * _MAX_CHARS // 3 :]}"


def _answer(task_result: TaskResult, index: int) -> str | None:
    document, responses = task_result.batch.documents[index], task_result.responses[index]
    if responses and document.lm_task.output_type == "generate_until":
        return shortened(responses[0][0])
    if responses and document.lm_task.output_type == "multiple_choice":
        return shortened(document.lm_task.task.doc_to_choice(document.row)[chosen_index(document, responses)])
    return None
