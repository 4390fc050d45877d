"""Running a search, and checking a recipe without running it."""

import logging
import time
from pathlib import Path
from typing import Any

import xxhash
import yaml

from evomerge.api.options import Options
from evomerge.api.preparing import Prepared, own_encoders, prepare, start_engine
from evomerge.checkpoint.writing import check_disk_space
from evomerge.engine.journal import Journal
from evomerge.errors import blaming
from evomerge.evolve.forecast import Forecast
from evomerge.evolve.pipeline import planned_work, run_search
from evomerge.evolve.run_folder import RunFolder, to_json
from evomerge.evolve.workbench import Progress, Workbench
from evomerge.fitness.evaluator import Evaluator
from evomerge.merge.export import export
from evomerge.merge.library import Library
from evomerge.recipe.recipe import Recipe
from evomerge.report.progress import Meter
from evomerge.report.summary import front_file, summarise

log = logging.getLogger(__name__)

_PARAMETERS_WORTH_COMPILING = 10**9


def search(recipe: Recipe, out: Path, options: Options, progress: Progress | None = None) -> dict[str, Any]:
    """Writes the run folder, and returns what `result.json` holds."""
    began, folder, progress = time.monotonic(), RunFolder(out), progress or Meter()
    folder.check(recipe.filled())
    progress.begin("reading the models and tasks")
    prepared = prepare(recipe, options)
    library, plan, agenda = prepared.library, prepared.plan, prepared.agenda
    check_disk_space(out, _model_bytes(library))
    log.info("%s", plan.describe())
    compiled = plan.device.type == "cuda" and library.result.size >= _PARAMETERS_WORTH_COMPILING
    engine = start_engine(library, prepared.tokenizer, plan, options, compiled)

    with folder.claimed(recipe.filled(), _pins(prepared)) as memo:
        forecast = Forecast(planned_work(agenda, len(recipe.models), plan.device.type), began)
        evaluator, sources = Evaluator(Journal(engine, memo)), own_encoders(prepared, recipe.models)
        bench = Workbench(library, evaluator, sources, recipe.base_name, recipe.seed, progress, forecast, folder)
        findings = run_search(bench, agenda)
        progress.begin("writing the model")
        with blaming(f"cannot write to {out}", OSError):
            folder.write("merge.yaml", library.describe().to_yaml())
            for stage, front in findings.fronts.items():
                for place, merge in enumerate(front):
                    folder.write(front_file(stage, place), merge.to_yaml())
            summary = summarise(findings, time.monotonic() - began)
            folder.write("result.json", to_json(summary, indent=2) + "\n")
            folder.replace_model(lambda path: export(library, engine.store, path))
    return summary


def check(recipe: Recipe, options: Options) -> str:
    """The recipe with its defaults filled in, and in comments what it needs."""
    prepared = prepare(recipe, options)
    notes = [
        f"{task.name}: {task.metric} ({'higher' if task.sign > 0 else 'lower'} is better), "
        f"{len(task.documents)} documents to search on and {len(task.holdout)} held out."
        for task in prepared.agenda.tasks
    ]
    notes += [prepared.plan.describe(), f"Disk for the result: {_model_bytes(prepared.library) / 1e9:.2f} GB."]
    notes.append(f"The result takes its config and tokenizer from '{prepared.library.output.like}'.")
    filled = yaml.safe_dump(recipe.filled(), sort_keys=False, allow_unicode=True)
    return filled + "".join(f"# {line}\n" for note in notes for line in note.splitlines())


def _pins(prepared: Prepared) -> dict[str, Any]:
    sources = prepared.library.sources
    contents = {task.name: sorted(d.ties for d in task.documents + task.holdout) for task in prepared.agenda.every_task}
    return {
        "models": {
            name: source.location.model_dump(mode="json", exclude_none=True) for name, source in sources.items()
        },
        "tasks": {name: xxhash.xxh3_128_hexdigest(repr(ties).encode()) for name, ties in contents.items()},
    }


def _model_bytes(library: Library) -> int:
    return max(model.size for model in library.models.values()) * library.dtype.itemsize
