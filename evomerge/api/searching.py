"""Running a search."""

import json
import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from evomerge.api.chronicle import Chronicle
from evomerge.api.fingerprints import fingerprints
from evomerge.api.options import Options
from evomerge.api.preparing import prepare
from evomerge.api.results import Generation, Run
from evomerge.api.staffing import check_options, staffed
from evomerge.checkpoint.writing import check_disk_space
from evomerge.engine.engine import Engine
from evomerge.engine.journal import Journal
from evomerge.evolve.forecast import Forecast
from evomerge.evolve.history import to_json
from evomerge.evolve.pipeline import Agenda, deepest_models, planned_work, run_search
from evomerge.evolve.run_folder import RunFolder
from evomerge.evolve.workbench import Progress, Workbench
from evomerge.fitness.evaluator import Evaluator
from evomerge.merge.builder import Builder
from evomerge.merge.export import bytes_needed, export
from evomerge.merge.finite import check_embeddings
from evomerge.merge.library import Library
from evomerge.recipe.recipe import Recipe
from evomerge.report.card import papers
from evomerge.report.page import PAGE, write_page
from evomerge.report.summary import front_file, summarise
from evomerge.settings.reading import Reading

log = logging.getLogger(__name__)


def search(
    reading: Reading[Recipe],
    out: Path,
    options: Options,
    progress: Progress,
    on_generation: Callable[[Generation], object] | None,
) -> Run:
    began, recipe, folder = time.monotonic(), reading.sound(), RunFolder(out)
    check_options(options)
    folder.check()
    progress.begin("reading the models and tasks")
    with reading.checking_further():
        prepared = prepare(recipe, options, folder.began)
    library, agenda = prepared.library, prepared.agenda
    if not folder.model.exists():
        check_disk_space(out, disk_needed(library, agenda))
    for note in prepared.notes:
        log.warning("%s", note)

    def run() -> dict[str, Any]:
        check_disk_space(out, disk_needed(library, agenda))
        check_embeddings(library)
        with folder.running() as memo:
            write_page(out)
            with staffed(prepared, options) as crew:
                forecast = Forecast(planned_work(agenda, len(prepared.baselines), crew.plan.device.type), began)
                evaluator, chronicle = Evaluator(Journal(crew, memo)), Chronicle(folder, on_generation)
                bench = Workbench(
                    library,
                    evaluator,
                    prepared.baselines,
                    list(recipe.models),
                    recipe.seed,
                    progress,
                    forecast,
                    chronicle,
                )
                findings = run_search(bench, agenda)
        progress.begin("writing the model")
        device = crew.plan.device if torch.cuda.is_available() else torch.device("cpu")
        builder = crew.store if isinstance(crew, Engine) else Builder(device, library.dtype)
        result = to_json(
            summarise(findings, agenda, findings.result.unchanged_source, time.monotonic() - began), indent=2
        )
        files, summary = (
            {"merge.yaml": findings.result.describe().to_yaml(), "result.json": result + "\n"},
            json.loads(result),
        )
        for stage, front in findings.fronts.items():
            files |= {front_file(stage, place): merge.to_yaml() for place, merge in enumerate(front)}
        folder.finish(files, lambda path: export(findings.result, builder, path, papers(findings.result, summary)))
        write_page(out)
        return dict(summary)

    with folder.claimed(recipe.filled(), fingerprints(recipe, prepared)):
        if (summary := folder.finished_result()) is None:
            summary = run()
        else:
            log.info("This search has finished before, so %s is left as it is.", out)
            if summary["format"] == 1:
                log.warning(
                    "It has format 1, whose tasks cannot be compared with today's. For a new search, change --out."
                )
            if not (out / PAGE).exists():
                write_page(out)
    scores = summary["holdout"]["winner"]["scores"] if summary["holdout"] else {}
    return Run(
        out, folder.model, out / "merge.yaml", out / PAGE, summary["verdict"], summary["summary"], scores, summary
    )


def disk_needed(library: Library, agenda: Agenda) -> int:
    """Returns the bytes of the deepest result that the stages allow."""
    return bytes_needed(library, deepest_models(library, agenda)[agenda.stages[-1].name])
