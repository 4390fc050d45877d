"""Checking a recipe without running it."""

import math
import textwrap
from collections.abc import Iterator, Sequence

from evomerge.api.options import Options
from evomerge.api.preparing import prepare
from evomerge.api.searching import disk_needed
from evomerge.api.staffing import check_options, local_plan, local_workers
from evomerge.evolve.examples import expected_answer, shortened
from evomerge.evolve.verdict import USUAL_DISAGREEMENT, detectable_gain
from evomerge.fitness.task import Task
from evomerge.recipe.recipe import Recipe
from evomerge.settings.reading import Reading
from evomerge.settings.yaml_file import to_yaml

_RIGHT_OR_WRONG = ("acc", "acc_norm", "acc_bytes", "exact_match")


def check(reading: Reading[Recipe], options: Options) -> str:
    """The recipe with its defaults filled in, and in comments what it will do and need."""
    check_options(options)
    with reading.checking_further() as recipe:
        prepared = prepare(recipe, options)
    library, agenda, plan = prepared.library, prepared.agenda, local_plan(prepared, options)
    notes = [line for task in agenda.every_task for line in ("", *_about(task))]
    notes += ["", *_sensitivity(agenda.tasks), plan.describe()]
    if (workers := local_workers(plan, options)) > 1:
        notes.append(f"That is for each of {workers} workers.")
    notes.append(f"Disk for the result: up to {disk_needed(library, agenda) / 1e9:.2f} GB.")
    speaker = library.output.tokenizer or library.like
    notes.append(f"The result takes its config from '{library.like}', and its tokenizer from '{speaker}'.")
    filled = to_yaml(recipe.filled())
    return filled + "".join(f"# {_printable(line)}".rstrip() + "\n" for note in notes for line in note.split("\n"))


def _about(task: Task) -> Iterator[str]:
    document, origin = task.documents[0], task.documents[0].subject.origin
    yield (
        f"{task.name}: {task.metric} ({'higher' if task.sign > 0 else 'lower'} is better) on {origin}, "
        f"{len(task.documents)} documents to search on and {len(task.holdout)} held out. One of them:"
    )
    yield textwrap.indent(shortened(document.prompt), "  | ", lambda _: True)
    if expected := expected_answer(document):
        yield textwrap.indent(expected, "  expected: ", lambda _: True)


def _sensitivity(tasks: Sequence[Task]) -> Iterator[str]:
    if not all(task.holdout for task in tasks):
        yield "Nothing is held out, so there will be no verdict."
        return
    is_accuracy = all(task.metric in _RIGHT_OR_WRONG for task in tasks)
    spread = math.sqrt(USUAL_DISAGREEMENT) if is_accuracy else 1.0
    by_task = ", ".join(f"{spread * detectable_gain([task]):.2f} on {task.name} alone" for task in tasks)
    unit = (
        f"That assumes that two models differ on {USUAL_DISAGREEMENT:.0%} of the documents."
        if is_accuracy
        else "That is in standard deviations of the difference between two models on one document."
    )
    overall = f"The holdout can detect a gain of about {spread * detectable_gain(tasks):.2f}"
    yield f"{overall} ({by_task})." if len(tasks) > 1 else f"{overall}."
    yield f"{unit} Four times the documents would halve it."


def _printable(line: str) -> str:
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in line)
