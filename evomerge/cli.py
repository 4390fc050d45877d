"""The commands. Each imports what it needs when it runs, so that --help is instant."""

import gc
import io
import logging
import os
import shlex
import sys
from contextlib import redirect_stdout
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from evomerge.api.options import Options
from evomerge.errors import InputError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

_QUIET_LIBRARIES = {
    "TRANSFORMERS_VERBOSITY": "error",
    "DATASETS_VERBOSITY": "error",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


def _bytes(text: str) -> int:
    from pydantic import ByteSize, TypeAdapter, ValidationError

    try:
        if text[-1:].isalpha() and (size := int(TypeAdapter(ByteSize).validate_python(text))):
            return size
    except ValidationError:
        pass
    raise typer.BadParameter(f"'{text}' is not a size with a unit, such as 24GB")


RecipeFile = Annotated[Path, Argument(metavar="RECIPE", help="The recipe, a YAML file.")]
Device = Annotated[str | None, Option(help="cpu, cuda or cuda:N. By default a GPU, if there is one.")]
MaxMemory = Annotated[
    int | None, Option(parser=_bytes, metavar="SIZE", help="The most to use on the device, such as 24GB.")
]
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
def search(
    recipe: RecipeFile,
    out: Annotated[Path | None, Option(help="The run folder.", show_default="runs/<recipe's name>")] = None,
    device: Device = None,
    max_memory: MaxMemory = None,
    allow_code_execution: AllowCode = False,
) -> None:
    """Search for the best merge, and write it with its verdict to a run folder. The same command resumes."""
    from evomerge.recipe.recipe import Recipe

    settings, out = Recipe.read(recipe), out or Path("runs") / recipe.stem
    from evomerge.api import searching
    from evomerge.report.progress import showing_progress
    from evomerge.report.summary import print_summary

    try:
        with showing_progress() as progress:
            summary = searching.search(settings, out, Options(device, max_memory, allow_code_execution), progress)
    except KeyboardInterrupt:
        print("Stopped. The same command goes on from here.", file=sys.stderr)
        if (out / "merge.yaml").exists():
            print(
                f"For the best merge so far: evomerge apply {shlex.quote(str(out / 'merge.yaml'))} --out FOLDER",
                file=sys.stderr,
            )
        raise
    print_summary(summary)
    print(f"The model is in {out / 'model'}; `evomerge apply` rebuilds it from {out / 'merge.yaml'}.")


@app.command()
def apply(
    merge: Annotated[Path, Argument(help="A merge.yaml, or the run folder that holds one.")],
    out: Annotated[Path, Option(help="A new folder for the checkpoint.")],
    source: Annotated[list[str] | None, Option(metavar="NAME=FOLDER", help="Where a source lies now.")] = None,
    device: Device = None,
) -> None:
    """Rebuild a saved merge as a checkpoint. It needs no task, no GPU and little memory."""
    if not all("=" in pair for pair in source or []):
        raise typer.BadParameter("write it as NAME=FOLDER", param_hint="--source")
    from evomerge.api import applying

    moved = {name: Path(folder) for name, _, folder in (pair.partition("=") for pair in source or [])}
    applying.apply(merge, out, device, moved)
    print(f"The model is in {out}.")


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
    allow_code_execution: AllowCode = False,
) -> None:
    """Score models on every document of the recipe's tasks that is not held out."""
    from evomerge.recipe.recipe import Recipe

    settings = Recipe.read(recipe)
    from evomerge.api import evaluating
    from evomerge.evolve.run_folder import to_json
    from evomerge.report.summary import print_scores

    with redirect_stdout(sys.stderr):  # a task's own code may print
        scores = evaluating.evaluate(settings, models, Options(device, max_memory, allow_code_execution), holdout)
    if as_json:
        print(to_json(scores))
    else:
        print_scores(scores)


@app.command()
def check(
    recipe: RecipeFile, device: Device = None, max_memory: MaxMemory = None, allow_code_execution: AllowCode = False
) -> None:
    """Check a recipe without loading weights; print it with its defaults, and the memory and disk that it needs."""
    from evomerge.recipe.recipe import Recipe

    settings = Recipe.read(recipe)
    from evomerge.api import searching

    with redirect_stdout(sys.stderr):
        report = searching.check(settings, Options(device, max_memory, allow_code_execution))
    print(report, end="")


class _ToStderr(logging.Handler):
    """Looks the stream up each time, because a progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        print(record.getMessage(), file=sys.stderr, flush=True)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the locale lacks must not cost the result
    os.environ.update(_QUIET_LIBRARIES | os.environ.copy())
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    log = logging.getLogger("evomerge")
    log.handlers, log.propagate = [_ToStderr()], False
    log.setLevel(logging.INFO)
    # torch and transformers create a million lasting objects, which the collector would walk again and again.
    gc.set_threshold(100_000)
    try:
        app(prog_name="evomerge")
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        raise SystemExit(1) from None
    finally:
        gc.freeze()  # nor need it walk them on the way out
