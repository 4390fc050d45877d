"""Defines the command line. Each command imports what it needs when it runs, so that --help is instant."""

import gc
import io
import json
import logging
import os
import shlex
import signal
import sys
import threading
from contextlib import redirect_stdout
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from evomerge import api
from evomerge.errors import InputError
from evomerge.logs import logging_to_stderr
from evomerge.runtime.options import Options, in_bytes

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

_QUIET_LIBRARIES = {
    "TRANSFORMERS_VERBOSITY": "error",
    "DATASETS_VERBOSITY": "error",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}

RecipeFile = Annotated[Path, Argument(metavar="RECIPE", help="A recipe, or a mergekit-evolve config.")]
Device = Annotated[str | None, Option(help="cpu, cuda or cuda:N. By default the GPUs, if there are any.")]
MaxMemory = Annotated[str | None, Option(metavar="SIZE", help="The most to use on each device, such as 24GB.")]
Workers = Annotated[int | None, Option(help="Processes that score candidates.", show_default="one for each GPU")]
TaskPath = Annotated[Path | None, Option(help="A folder of lm-eval task files, in place of the recipe's.")]
AllowCode = Annotated[bool, Option("--allow-code-execution", help="Allow tasks that execute what the model writes.")]


def _print_version(asked: bool) -> None:
    if asked:
        print(f"evomerge {version('evomerge')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[bool, Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Search for the best merge of fine-tuned language models."""


@app.command()
def init(
    models: Annotated[list[str], Argument(metavar="MODEL...", help="Hub ids, checkpoint folders or LoRA adapters.")],
    data: Annotated[list[Path] | None, Option(help="A CSV, JSONL, Excel or Parquet file to make a task of.")] = None,
    out: Annotated[Path, Option(help="A new file for the recipe.")] = Path("recipe.yaml"),
) -> None:
    """Write a commented recipe for these models."""
    from evomerge.commands.init import write_recipe

    base = write_recipe(models, data or [], out)
    print(f"Wrote {out}, " + (f"with {base} as the base." if base else "with no base: the models name none in common."))
    print(f"Edit its tasks and their prompts, then run: evomerge check {shlex.quote(str(out))}")


@app.command()
def check(
    recipe: RecipeFile,
    device: Device = None,
    max_memory: MaxMemory = None,
    workers: Workers = None,
    task_path: TaskPath = None,
    allow_code_execution: AllowCode = False,
) -> None:
    """Find a recipe's faults without loading weights; print its defaults, a prompt of each task, and what it needs."""
    options = Options(device, in_bytes(max_memory), allow_code_execution, workers)
    from evomerge.recipe.loading import open_recipe

    validation = open_recipe(recipe, task_path)
    from evomerge.commands.check import check_recipe

    with redirect_stdout(sys.stderr):  # a task's own code may print
        text = check_recipe(validation, options)
    print(text, end="", flush=True)
    print(f"No faults. To start: evomerge search {shlex.quote(str(recipe))}", file=sys.stderr)


@app.command()
def search(
    recipe: RecipeFile,
    out: Annotated[Path | None, Option(help="The run folder.", show_default="runs/<recipe's name>")] = None,
    device: Device = None,
    max_memory: MaxMemory = None,
    workers: Workers = None,
    ray_address: Annotated[str | None, Option(metavar="HOST:PORT", help="A Ray cluster to join.")] = None,
    task_path: TaskPath = None,
    allow_code_execution: AllowCode = False,
) -> None:
    """Search for the best merge, and write it with its verdict to a run folder. The same command resumes."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        run = api.search(
            recipe, out, device=device, max_memory=max_memory, workers=workers, ray_address=ray_address,
            task_path=task_path, allow_code_execution=allow_code_execution,
        )  # fmt: skip
    except KeyboardInterrupt:
        print("Stopped. The same command goes on from here.", file=sys.stderr)
        if (best := api.run_folder(recipe, out) / "merge.yaml").exists():
            print(f"For the best merge so far: evomerge apply {shlex.quote(str(best))} --out FOLDER", file=sys.stderr)
        raise
    finally:
        signal.signal(signal.SIGTERM, before)
    from evomerge.run.terminal import print_summary

    print_summary(run.result)
    print(f"The model is in {run.model}, and the report in {run.report}.")


@app.command()
def apply(
    merge: Annotated[Path, Argument(help="A merge.yaml, the folder that holds one, or a mergekit config.")],
    out: Annotated[Path, Option(help="A new folder for the result.")],
    source: Annotated[list[str] | None, Option(metavar="NAME=FOLDER", help="Where a source lies now.")] = None,
    adapter: Annotated[bool, Option("--adapter", help="Write a PEFT adapter for the base.")] = False,
    rank: Annotated[int | None, Option(help="The adapter's highest rank.", show_default="exact, or else 32")] = None,
    max_error: Annotated[
        float, Option(help="The largest share of the merge's change that an adapter may miss.")
    ] = api.MAX_ERROR,
    device: Device = None,
) -> None:
    """Build a saved merge or a mergekit config. It needs no task, no GPU and little memory."""
    if not all("=" in pair for pair in source or []):
        raise typer.BadParameter("write it as NAME=FOLDER", param_hint="--source")
    moved = {name: folder for name, _, folder in (pair.partition("=") for pair in source or [])}
    applied = api.apply(merge, out, sources=moved, adapter=adapter, rank=rank, max_error=max_error, device=device)
    if applied.error and applied.worst_error:
        module, worst = applied.worst_error
        print(f"The adapter misses {applied.error:.1%} of the merge's change to the base, and {worst:.1%} in {module}.")
    print(f"The {'model' if not adapter else 'adapter' if applied.error else 'adapter, which is exact,'} is in {out}.")


@app.command("eval")
def evaluate(
    recipe: RecipeFile,
    models: Annotated[
        list[str], Argument(metavar="MODEL...", help="Folders, hub ids, saved merges or names in the recipe.")
    ],
    holdout: Annotated[bool, Option("--holdout", help="Score the held-out documents instead.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print {model: {task: score}} and nothing else.")] = False,
    device: Device = None,
    max_memory: MaxMemory = None,
    task_path: TaskPath = None,
    allow_code_execution: AllowCode = False,
) -> None:
    """Score models on every document of the recipe's tasks that is not held out."""
    options = Options(device, in_bytes(max_memory), allow_code_execution)
    from evomerge.recipe.loading import open_recipe

    settings = open_recipe(recipe, task_path).validated()
    from evomerge.commands.eval import score_models
    from evomerge.run.history import to_json
    from evomerge.run.terminal import print_scores

    with redirect_stdout(sys.stderr):
        scores = score_models(settings, models, options, holdout)
    if as_json:
        print(to_json(scores))
    else:
        print_scores(scores)


@app.command()
def report(folder: Annotated[Path, Argument(metavar="DIR", help="A run folder.")]) -> None:
    """Draw the report of a finished or running search."""
    from evomerge.run.report import write_report

    print(f"The report is in {write_report(folder)}.")


@app.command()
def schema() -> None:
    """Print the JSON Schema of a recipe, for editors."""
    from evomerge.recipe.recipe import recipe_schema

    print(json.dumps(recipe_schema(), indent=2))


def _is_a_reward_running() -> bool:
    name = getattr(sys.modules.get("evomerge.fitness.reward"), "CALL_THREAD", None)
    return any(thread.name == name for thread in threading.enumerate())


def main() -> None:
    """Runs the command line, and prints an `InputError` as a message with exit status 1 instead of a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # an unencodable name must not stop the result's printing
    os.environ.update(_QUIET_LIBRARIES | os.environ.copy())
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    # torch and transformers create a million long-lived objects, which the garbage collector would rescan often.
    gc.set_threshold(100_000)
    try:
        with logging_to_stderr():
            app(prog_name="evomerge")
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        raise SystemExit(1) from None
    finally:
        if isinstance(stop := sys.exception(), SystemExit) and stop.code and _is_a_reward_running():
            sys.stderr.flush()
            os._exit(int(stop.code))  # Python would wait for any thread pool that the reward function started
        if "triton" not in sys.modules:  # Triton would report the frozen objects as leaked
            gc.freeze()  # spares the garbage collector a scan of all objects at exit
