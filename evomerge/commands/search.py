"""Implements `evomerge search`, which turns a recipe into a finished run folder."""

import json
import logging
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from evomerge.checkpoint.writing import check_disk_space
from evomerge.commands.prepare import PreparedSearch, disk_needed, prepare
from evomerge.config.validation import Validation
from evomerge.fitness.evaluator import Evaluator
from evomerge.fitness.settings import OWN_PROMPTS
from evomerge.fitness.verdict import Outcome, Verdict
from evomerge.merge.export import check_embeddings_finite, export
from evomerge.optimize.callbacks import Callback, CallbackList
from evomerge.optimize.pipeline import Pipeline, SearchResult
from evomerge.optimize.plan import SearchPlan
from evomerge.recipe.recipe import Recipe
from evomerge.results import Generation, Run
from evomerge.run.fingerprints import fingerprints
from evomerge.run.folder import RESULT, SEARCHED, RunFolder
from evomerge.run.history import to_json
from evomerge.run.logger import RunLogger
from evomerge.run.model_card import model_card_files
from evomerge.run.report import REPORT, write_report
from evomerge.run.result import front_file, searched, summarise
from evomerge.run.time_estimate import TimeEstimate
from evomerge.runtime.clock import WorkClock
from evomerge.runtime.codec import ModelCodec
from evomerge.runtime.launch import check_options, launch
from evomerge.runtime.options import Options
from evomerge.runtime.result_cache import ResultCache

log = logging.getLogger(__name__)


def search(
    validation: Validation[Recipe],
    out: Path,
    options: Options,
    progress: Callback,
    on_generation: Callable[[Generation], object] | None,
) -> Run:
    """Runs or resumes the recipe's search in `out`. If it has already finished there, returns the saved result.

    To resume, the search runs again from its seed, and `ResultCache` supplies what was computed before.
    """
    began, recipe, folder = time.monotonic(), validation.validated(), RunFolder(out)
    check_options(options)
    folder.check()
    progress.on_phase_begin("reading the models and tasks")
    with validation.collect_errors():
        prepared = prepare(recipe, options, folder.began)
    if not folder.model.exists():  # before the folder is made
        check_disk_space(out, disk_needed(prepared.plan))
    for note in prepared.notes:
        log.warning("%s", note)

    with folder.locked(recipe.with_defaults(), fingerprints(recipe, prepared.plan)):
        if (summary := folder.finished_result()) is None:
            summary = _run(prepared, folder, options, CallbackList(RunLogger(folder, on_generation), progress), began)
        else:
            log.info("This search has finished before, so %s is left as it is.", out)
            if summary["format"] == 1:
                log.warning(
                    "It has format 1, whose tasks cannot be compared with today's. To search anew, change --out."
                )
            if not (out / REPORT).exists():
                write_report(out)
    scores = summary["holdout"]["winner"]["scores"] if summary["holdout"] else {}
    return Run(
        out, folder.model, out / "merge.yaml", out / REPORT, summary["verdict"], summary["summary"], scores, summary
    )


def _run(
    prepared: PreparedSearch, folder: RunFolder, options: Options, callback: Callback, began: float
) -> dict[str, Any]:
    """Searches, writes the model and the results, and returns what result.json holds."""
    plan = prepared.plan
    check_disk_space(folder.path, disk_needed(plan))
    check_embeddings_finite(plan.sources)
    with folder.running() as cache:
        plan = plan.starting_from(folder.start) if folder.start else plan
        write_report(folder.path)
        with launch(plan.sources, prepared.tokenizer, plan.workload(), options) as executor:
            clock = WorkClock()
            evaluator = Evaluator(ResultCache(executor, ModelCodec(plan.sources), cache, clock), cache, plan.baselines)
            if plan.chat_task:
                callback.on_phase_begin(f"{plan.chat_task.teacher} writes prompts, so that the result keeps its chat")
            plan = plan.with_chat_task(evaluator)
            estimate = TimeEstimate(Pipeline(plan, evaluator, executor, callback).planned_work(), began)
            result = Pipeline(plan, evaluator, executor, CallbackList(callback, estimate)).run(clock)

    callback.on_phase_begin("writing the model")
    result = _after_format_1(result, plan) if folder.start else result
    graph, text = result.graph, to_json(summarise(result, plan, time.monotonic() - began), indent=2) + "\n"
    files, summary = graph.to_saved().files() | {RESULT: text.encode(errors="backslashreplace")}, dict(json.loads(text))
    files[SEARCHED] = to_json(searched(plan)).encode()
    for stage, front in result.fronts.items():
        for place, merge in enumerate(front):
            files |= merge.files(front_file(stage, place))
    card = model_card_files(graph, summary)
    folder.finish(files, lambda path: export(graph.sources, graph.result, executor.materializer, path, card))
    write_report(folder.path)
    return summary


def _after_format_1(result: SearchResult, plan: SearchPlan) -> SearchResult:
    """Withholds a favourable verdict if the earlier run divided a file otherwise, and so saw some of the holdout."""
    divided = [task for task in plan.tasks if task.holdout and task.holdout[0].lm_task is task.documents[0].lm_task]
    if result.verdict is None or not any(task.settings.data not in (None, OWN_PROMPTS) for task in divided):
        return result
    doubt = (
        "The holdout is no clean test: this run went on from one of format 1, which divided your files otherwise. "
        "For a verdict, search again with another --out."
    )

    def doubted(verdict: Verdict) -> Verdict:
        word: Outcome = "worse" if verdict.word == "worse" else "inconclusive"
        return replace(verdict, word=word, sentence=f"{doubt} {verdict.sentence}")

    points = {name: [each and doubted(each) for each in own] for name, own in result.front_verdicts.items()}
    return replace(result, verdict=doubted(result.verdict), front_verdicts=points)
