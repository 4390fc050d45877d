"""Held-out documents that the winner and its best rival answered differently."""

from dataclasses import dataclass

import numpy as np

from evomerge.fitness.document import Document
from evomerge.fitness.references import target_text
from evomerge.fitness.results import TaskResult

_SHOWN, _LONGEST = 5, 1500


@dataclass(frozen=True)
class Example:
    prompt: str
    expected: str | None
    answers: tuple[str | None, str | None]  # the winner's and the rival's
    scores: tuple[float, float]


@dataclass(frozen=True)
class Comparison:
    wins: int
    losses: int
    won: list[Example]
    lost: list[Example]


def compare_documents(winner: TaskResult, rival: TaskResult) -> Comparison:
    ours, theirs = winner.by_document, rival.by_document
    with np.errstate(invalid="ignore"):
        leads = np.nan_to_num(winner.batch.task.sign * (ours - theirs))

    def widest(gaps: np.ndarray) -> list[Example]:
        examples = []
        for index in np.argsort(-gaps, kind="stable")[: min(_SHOWN, (gaps > 0).sum())]:
            document = winner.batch.documents[index]
            answers = _answer(winner, index), _answer(rival, index)
            scores = float(ours[index]), float(theirs[index])
            examples.append(Example(shortened(document.prompt), expected_answer(document), answers, scores))
        return examples

    return Comparison(int((leads > 0).sum()), int((leads < 0).sum()), widest(leads), widest(-leads))


def expected_answer(document: Document) -> str | None:
    """As it is shown. A text that is scored whole has none."""
    target = None if document.lm_task.output_type == "loglikelihood_rolling" else target_text(document)
    return target and shortened(target)


def shortened(text: str) -> str:
    return text if len(text) <= _LONGEST else f"{text[: _LONGEST // 3]} […] {text[-2 * _LONGEST // 3 :]}"


def _answer(task_result: TaskResult, index: int) -> str | None:
    document, responses = task_result.batch.documents[index], task_result.responses[index]
    if responses and document.lm_task.output_type == "generate_until":
        return shortened(responses[0][0])
    if responses and document.lm_task.output_type == "multiple_choice":
        choices = document.lm_task.task.doc_to_choice(document.row)
        lengths = [max(1, len(choice)) if document.lm_task.evens_lengths else 1 for choice in choices]
        return shortened(choices[np.argmax([r[0][0] / n for r, n in zip(responses, lengths, strict=False)])])
    return None
