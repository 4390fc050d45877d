"""Running a search."""

import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import xxhash

from evomerge.api.baselines import baseline
from evomerge.api.chronicle import Chronicle
from evomerge.api.options import Options
from evomerge.api.preparing import Prepared, prepare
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
from evomerge.fitness.task import Task
from evomerge.merge.builder import Builder
from evomerge.merge.export import bytes_needed, export
from evomerge.merge.library import Library
from evomerge.recipe.recipe import Recipe
from evomerge.report.card import papers
from evomerge.report.page import PAGE, write_page
from evomerge.report.summary import front_file, summarise
from evomerge.settings.reading import Reading


def search(
    reading: Reading[Recipe],
    out: Path,
    options: Options,
    progress: Progress,
    on_generation: Callable[[Generation], object] | None,
) -> Run:
    began, recipe, folder = time.monotonic(), reading.sound(), RunFolder(out)
    check_options(options)
    folder.check(recipe.filled())
    progress.begin("reading the models and tasks")
    with reading.checking_further():
        prepared = prepare(recipe, options, folder.began)
    library, agenda = prepared.library, prepared.agenda
    check_disk_space(out, disk_needed(library, agenda))
    baselines = {name: baseline(prepared, name) for name in recipe.models}

    with folder.claimed(recipe.filled(), _pins(prepared)) as memo:
        write_page(out)
        with staffed(prepared, options) as crew:
            forecast = Forecast(planned_work(agenda, len(recipe.models), crew.plan.device.type), began)
            evaluator, chronicle = Evaluator(Journal(crew, memo)), Chronicle(folder, on_generation)
            findings = run_search(
                Workbench(library, evaluator, baselines, recipe.seed, progress, forecast, chronicle), agenda
            )
        progress.begin("writing the model")
        device = crew.plan.device if torch.cuda.is_available() else torch.device("cpu")
        builder = crew.store if isinstance(crew, Engine) else Builder(device, library.dtype)
        result = to_json(summarise(findings, agenda, time.monotonic() - began), indent=2) + "\n"
        files, summary = {"merge.yaml": library.describe().to_yaml(), "result.json": result}, json.loads(result)
        for stage, front in findings.fronts.items():
            files |= {front_file(stage, place): merge.to_yaml() for place, merge in enumerate(front)}
        folder.finish(files, lambda path: export(library, builder, path, papers(library, summary)))
        write_page(out)
    scores = summary["holdout"]["winner"]["scores"] if summary["holdout"] else {}
    return Run(
        out, folder.model, out / "merge.yaml", out / PAGE, summary["verdict"], summary["summary"], scores, summary
    )


def disk_needed(library: Library, agenda: Agenda) -> int:
    """Returns the bytes of the deepest result that the stages allow."""
    return bytes_needed(library, deepest_models(library, agenda)[agenda.stages[-1].name])


def _pins(prepared: Prepared) -> dict[str, Any]:
    locations = prepared.library.locations
    contents = {task.name: sorted(d.ties for d in task.documents + task.holdout) for task in prepared.agenda.every_task}
    return {
        "models": {name: location.model_dump(mode="json", exclude_none=True) for name, location in locations.items()},
        "tasks": {name: xxhash.xxh3_128_hexdigest(repr(ties).encode()) for name, ties in contents.items()},
        "prompts": {task.name: _first_prompt(task) for task in prepared.agenda.every_task},
    }


def _first_prompt(task: Task) -> str:
    """It stands for the task's template."""
    return xxhash.xxh3_64_hexdigest(task.documents[0].prompt.encode(errors="replace"))
