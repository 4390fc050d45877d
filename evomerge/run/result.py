"""Summarises what a search found for result.json."""

import re
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from evomerge.fitness.document import Document
from evomerge.fitness.verdict import Verdict
from evomerge.optimize.pipeline import SearchResult
from evomerge.optimize.plan import SearchPlan
from evomerge.optimize.state import Finalist, StageOutcome
from evomerge.run.folder import FORMAT


def summarise(search_result: SearchResult, plan: SearchPlan, seconds: float) -> dict[str, Any]:
    """Returns what result.json holds."""
    verdict, unchanged = search_result.verdict, search_result.graph.unchanged_source
    sentences = (
        [f"The search found no merge better than {unchanged} alone, so the result has its weights, unchanged."]
        if unchanged
        else []
    )
    judged = (
        verdict.sentence if verdict else "Nothing was held out, so there is no telling whether the merge is better."
    )
    sentences.append(re.sub(r"\b([Tt])he merge\b", r"\1he result", judged) if unchanged else judged)
    for name, outcome in search_result.stages.items():
        if not outcome.objective.rank_key(outcome.winner.evaluation)[0]:
            sentences.append(f"No finalist of stage '{name}' met every floor; the closest trade-off was kept.")
    for task, share in verdict.winner.cut_off.items() if verdict else []:
        if share:
            sentences.append(f"On {task}, {share:.1%} of its answers were cut off at the token limit.")
    for task, count in verdict.truncated.items() if verdict else []:
        if count:
            sentences.append(f"On {task}, {count} held-out prompts were too long for the model, and were truncated.")
    return {
        "format": FORMAT,
        "verdict": verdict.word if verdict else None,
        "summary": " ".join(sentences),
        "unchanged": unchanged,
        "holdout": verdict and _holdout(verdict),
        "samples": [*map(asdict, search_result.samples)],
        "stages": [
            _stage(name, outcome, search_result.front_verdicts[name]) for name, outcome in search_result.stages.items()
        ],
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
            for task in plan.every_task()
        ],
        "seconds": round(seconds, 1),
    }


def front_file(stage: str, place: int) -> str:
    """Returns the path, within the run folder, of the merge at index `place` on a stage's Pareto front."""
    return f"pareto/{stage}-{place + 1}.yaml"


def searched(plan: SearchPlan) -> dict[str, list[int]]:
    """Returns what searched.json holds: hashes by which `eval` knows a document that was not held out, or a copy."""
    return {"keys": sorted({key for task in plan.every_task() for each in task.documents for key in each.dedup_keys})}


def _origin(documents: Sequence[Document]) -> str:
    return " and ".join(sorted({lm_task.origin for lm_task in {document.lm_task for document in documents}}))


def _holdout(verdict: Verdict, *left_out: str) -> dict[str, Any]:
    return {key: value for key, value in asdict(verdict).items() if key not in ("word", "sentence", *left_out)}


def _judged(verdict: Verdict | None) -> dict[str, Any]:
    """Returns what a point of a front has for its own model card."""
    if verdict is None:
        return {}
    return {"verdict": verdict.word, "summary": verdict.sentence, "holdout": _holdout(verdict, "duels")}


def _stage(name: str, outcome: StageOutcome, verdicts: Sequence[Verdict | None]) -> dict[str, Any]:
    def entry(finalist: Finalist) -> dict[str, Any]:
        meets_floors, fitness = outcome.objective.rank_key(finalist.evaluation)
        return {
            "origin": finalist.origin,
            "fitness": fitness,
            "scores": finalist.evaluation.scores,
            "layers": finalist.layers,
            "parameters": finalist.parameters,
            "tokens_per_second": finalist.tokens_per_second,
            "meets_floors": meets_floors,
        }

    return {
        "name": name,
        "candidates": outcome.candidates,
        "winner": entry(outcome.winner),
        "finalists": [entry(finalist) for finalist in outcome.finalists],
        "pareto": [
            entry(point) | {"merge": front_file(name, place)} | _judged(verdict)
            for place, (point, verdict) in enumerate(zip(outcome.front, verdicts, strict=True))
        ],
        "sources": {source: each.scores for source, each in outcome.sources.items()},
        "floors": {task.name: floor for task, floor in outcome.objective.floors.items()},
    }
