"""What a search found, as `result.json` holds it."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from evomerge.evolve.pipeline import Agenda, Findings
from evomerge.evolve.run_folder import FORMAT
from evomerge.evolve.stage import Finalist, StageOutcome
from evomerge.fitness.document import Document


def summarise(findings: Findings, agenda: Agenda, seconds: float) -> dict[str, Any]:
    verdict = findings.verdict
    sentences = [
        verdict.sentence if verdict else "Nothing was held out, so there is no telling whether the merge is better."
    ]
    for name, outcome in findings.stages.items():
        if not outcome.objective.standing(outcome.winner.result)[0]:
            sentences.append(f"No finalist of stage '{name}' met every floor; the closest trade-off was kept.")
    for task, share in verdict.winner.cut_off.items() if verdict else []:
        if share:
            sentences.append(f"On {task}, {share:.1%} of its answers were cut off at the token limit.")
    for floor in verdict.floors if verdict else []:
        sentences.append(
            f"The floor of {floor.floor:.3f} on {floor.task} {'holds' if floor.holds else 'is missed'}: "
            f"{floor.score:.3f} (95% interval {floor.low:.3f} to {floor.high:.3f})."
        )
    return {
        "format": FORMAT,
        "verdict": verdict.word if verdict else None,
        "summary": " ".join(sentences),
        "holdout": verdict and {k: v for k, v in asdict(verdict).items() if k not in ("word", "sentence")},
        "stages": [_stage(name, outcome) for name, outcome in findings.stages.items()],
        "tasks": [
            {
                "name": task.name,
                "metric": task.metric,
                "higher_is_better": task.sign > 0,
                "searched": len(task.documents),
                "origin": _origin(task.documents),
                "held_out": len(task.holdout),
                "holdout_origin": _origin(task.holdout),
            }
            for task in agenda.every_task
        ],
        "seconds": round(seconds, 1),
    }


def front_file(stage: str, place: int) -> str:
    return f"pareto/{stage}-{place + 1}.yaml"


def _origin(documents: Sequence[Document]) -> str:
    return " and ".join(sorted({subject.origin for subject in {document.subject for document in documents}}))


def _stage(name: str, outcome: StageOutcome) -> dict[str, Any]:
    def entry(finalist: Finalist) -> dict[str, Any]:
        meets_floors, fitness = outcome.objective.standing(finalist.result)
        return {
            "origin": finalist.origin,
            "fitness": fitness,
            "scores": finalist.result.scores,
            "layers": finalist.layers,
            "meets_floors": meets_floors,
        }

    return {
        "name": name,
        "candidates": outcome.candidates,
        "winner": entry(outcome.winner),
        "finalists": [entry(finalist) for finalist in outcome.finalists],
        "pareto": [entry(point) | {"merge": front_file(name, place)} for place, point in enumerate(outcome.front)],
    }
