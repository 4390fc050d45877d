"""Defines the command line. Each command imports what it needs when it runs, so that --help is instant."""

import gc
import io
import json
import os
import shlex
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from evomerge import api
from evomerge.errors import InputError
from evomerge.logs import logging_to_stderr, quiet_libraries
from evomerge.runtime.options import Options, in_bytes

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

RecipeFile = Annotated[Path, Argument(metavar="RECIPE", help="A recipe, or a mergekit-evolve config.")]
Device = Annotated[str | None, Option(help="cpu, cuda or cuda:N. By default the GPUs, if there are any.")]
MaxMemory = Annotated[str | None, Option(metavar="SIZE", help="The most to use on each device, such as 24GB.")]
Workers = Annotated[int | None, Option(help="Processes that score candidates.", show_default="one for each GPU")]
TaskPath = Annotated[Path | None, Option(help="A folder of lm-eval task files, in place of the recipe's.")]
SavedMerge = Annotated[Path, Argument(help="A merge.yaml, the folder that holds one, or a mergekit config.")]
Moved = Annotated[list[str] | None, Option(metavar="NAME=FOLDER", help="Where a source lies now.")]
Scale = Annotated[list[str] | None, Option(metavar="NAME=FACTOR", help="Multiply a source's merge weights.")]
AllowCode = Annotated[bool, Option("--allow-code-execution", help="Allow tasks that execute what the model writes.")]


def _by_name[T](pairs: list[str] | None, parse: Callable[[str], T], option: str, form: str) -> dict[str, T]:
    try:
        return {name: parse(value) for name, value in (pair.split("=", 1) for pair in pairs or [])}
    except ValueError:
        raise typer.BadParameter(f"write it as NAME={form}", param_hint=option) from None


def _folders(pairs: list[str] | None) -> dict[str, Path]:
    return _by_name(pairs, Path, "--source", "FOLDER")


def _factors(pairs: list[str] | None) -> dict[str, float]:
    return _by_name(pairs, float, "--scale", "FACTOR, such as maths=1.2")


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
    merge: SavedMerge,
    out: Annotated[Path, Option(help="A new folder for the result.")],
    source: Moved = None,
    scale: Scale = None,
    adapter: Annotated[bool, Option("--adapter", help="Write a PEFT adapter for the base.")] = False,
    rank: Annotated[int | None, Option(help="The adapter's highest rank.", show_default="exact, or else 32")] = None,
    max_error: Annotated[
        float, Option(help="The largest share of the merge's change that an adapter may miss.")
    ] = api.MAX_ERROR,
    device: Device = None,
) -> None:
    """Build a saved merge or a mergekit config. It needs no task, no GPU and little memory."""
    applied = api.apply(
        merge, out, sources=_folders(source), scale=_factors(scale), adapter=adapter, rank=rank, max_error=max_error,
        device=device,
    )  # fmt: skip
    if applied.error and applied.worst_error:
        module, worst = applied.worst_error
        print(f"The adapter misses {applied.error:.1%} of the merge's change to the base, and {worst:.1%} in {module}.")
    print(f"The {'model' if not adapter else 'adapter' if applied.error else 'adapter, which is exact,'} is in {out}.")


@app.command()
def ask(
    merge: SavedMerge,
    prompts: Annotated[list[str] | None, Argument(metavar="PROMPT...")] = None,
    file: Annotated[Path | None, Option(help="Prompts: one a line, or a table's column `prompt`.")] = None,
    task: Annotated[str | None, Option(metavar="NAME", help="Word each prompt as this task of the run does.")] = None,
    chat: Annotated[bool | None, Option(help="Use the chat template.", show_default="if there is one")] = None,
    max_tokens: Annotated[int | None, Option(min=1, help="The longest answer.", show_default="128")] = None,
    until: Annotated[list[str] | None, Option(metavar="TEXT", help="End an answer at this text.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print [{prompt, answers}] and nothing else.")] = False,
    source: Moved = None,
    scale: Scale = None,
    device: Device = None,
    max_memory: MaxMemory = None,
) -> None:
    """Print the answers of a merge, its sources and their base, side by side."""
    options, moved, factors = Options(device, in_bytes(max_memory)), _folders(source), _factors(scale)
    from evomerge.commands import ask as command
    from evomerge.run.terminal import print_answers

    if not (prompts := [*(prompts or []), *(command.read_prompts(file) if file else [])]):
        raise InputError("give a prompt, or a --file that has some")
    question = command.Question(prompts, chat, max_tokens, [each for each in until or [] if each])
    if task is not None:
        if chat is not None:
            raise InputError("--task decides whether the chat template is used, so leave out --chat and --no-chat")
        question = command.worded_as_task(question, merge, task)
    answered = list(zip(question.prompts, command.ask(merge, question, moved, factors, options), strict=True))
    if as_json:
        return print(json.dumps([{"prompt": prompt, "answers": answers} for prompt, answers in answered]))
    for prompt, answers in answered:
        print_answers(prompt, answers)


@app.command("eval")
def evaluate(
    recipe: RecipeFile,
    models: Annotated[
        list[str], Argument(metavar="MODEL...", help="Folders, hub ids, saved merges or names in the recipe.")
    ],
    holdout: Annotated[bool, Option("--holdout", help="Score the held-out documents instead.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print {model: {task: score}} and nothing else.")] = False,
    scale: Scale = None,
    device: Device = None,
    max_memory: MaxMemory = None,
    task_path: TaskPath = None,
    allow_code_execution: AllowCode = False,
) -> None:
    """Score and compare models, on every document of the recipe's tasks that is not held out."""
    options, factors = Options(device, in_bytes(max_memory), allow_code_execution), _factors(scale)
    from evomerge.recipe.loading import open_recipe

    settings = open_recipe(recipe, task_path).validated()
    from evomerge.commands.eval import paired, score_models
    from evomerge.fitness.verdict import compare_models
    from evomerge.run.history import to_json
    from evomerge.run.terminal import print_comparison

    with redirect_stdout(sys.stderr):
        evaluations = score_models(settings, models, options, holdout, factors)
    if as_json:
        return print(to_json({model: each.scores for model, each in evaluations.items()}))
    batches = [result.batch for result in evaluations[models[0]].tasks]
    print_comparison(
        json.loads(to_json([*map(asdict, compare_models(paired(evaluations)))])),
        {batch.task.name: batch.task.metric for batch in batches},
        {batch.task.name: len(batch.documents) for batch in batches},
    )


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
    quiet_libraries()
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
