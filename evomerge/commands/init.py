"""Implements `evomerge init`, which writes a starter recipe."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from evomerge.checkpoint.lineage import lineage
from evomerge.checkpoint.location import Location, short_names
from evomerge.commands.init_task import PROMPT_ADVICE, guess_task
from evomerge.errors import ErrorCollector, InputError, error_context
from evomerge.fitness.files.rows import SUFFIXES, read_rows, suffix_of
from evomerge.fitness.settings import PLACEHOLDER

_ROWS_TO_GUESS_FROM = 100_000


def write_recipe(models: Sequence[str], data: Sequence[Path], out: Path) -> str | None:
    """Writes a commented recipe for these models and data files, and returns their common base model, if any."""
    if out.exists():
        raise InputError(f"{out} already exists; choose another --out")
    # A shell turns `--data *.csv` into one option and further arguments.
    data_files = [model for model in models if suffix_of(model) in SUFFIXES and Path(model).is_file()]
    data, faults = [*data, *map(Path, data_files)], ErrorCollector()
    locations = list(dict.fromkeys(Location.parse(model, Path()) for model in models if model not in data_files))
    if not locations:
        raise InputError("name at least one model")
    lineages, tasks = [], list[str]()
    names = dict(zip(locations, short_names(locations, ["base", "merge"]), strict=True))
    for location in locations:
        with faults.at():
            lineages.append(lineage(location))
    for name, file in zip(
        short_names([Location(path=Path(str(file).removesuffix(".gz")).with_suffix("")) for file in data]),
        data,
        strict=True,
    ):
        with faults.at():
            tasks += _task(name, file, _relative(file, out), _namesake(name, [*names.values()]))
    faults.raise_any()
    # Hub ids are compared without their revisions, and a model is not its own base.
    ancestors = lineages[0][1:] if len(lineages) == 1 else lineages[0]
    shared = (each for each in ancestors if all(str(each) in map(str, chain) for chain in lineages))
    base = next(shared, None)
    tuned = [location for location in locations if location != base or len(locations) <= 2]

    def written(location: Location) -> str:
        return _scalar(_relative(location.path, out) if location.path else str(location.as_written()))

    text = [
        f"base: {written(base)}  # what the models say that they were tuned from"
        if base
        else "# base: owner/name  # what the models were tuned from, if you know it: merges are better with it",
        "models:",
        *(f"  {_scalar(names[each])}: {written(each)}" for each in tuned),
        "fitness:",
        "  # chat: true  # put each prompt in the chat template",
        "  holdout: 0.2  # this share of the documents only judges the winner",
        "  tasks:",
        *(tasks or _PLACEHOLDER),
        "    # - arc_easy  # any lm-eval task works too",
        "# minutes: 60  # without a limit, the search stops when it no longer improves",
    ]
    with error_context(f"cannot write {out}", OSError):
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_text("\n".join(text) + "\n", encoding="utf-8", errors="backslashreplace")
    return str(base) if base else None


_PLACEHOLDER = (
    "    - name: my_task",
    "      data: my_data.csv  # your own file: CSV, JSONL, Excel or Parquet",
    '      prompt: "Question: {{question}}\\nAnswer:"  # ' + PROMPT_ADVICE,
    "      answer: answer  # the column with the right answer",
)


def _namesake(file_name: str, models: Sequence[str]) -> str:
    """Returns the one model whose name is in a file's name, or the reverse, or else the placeholder."""

    def is_in(part: str, whole: str) -> bool:
        return bool(re.search(rf"(?i)(?<![^\W_]){re.escape(part)}(?![^\W_])", whole))

    alike = [model for model in models if is_in(model, file_name) or is_in(file_name, model)]
    return alike[0] if len(alike) == 1 else PLACEHOLDER


def _task(name: str, file: Path, path: str, teacher: str) -> Iterator[str]:
    """Yields the YAML lines of the task that is guessed from a data file."""
    rows = [row.cells for row in islice(read_rows(file), _ROWS_TO_GUESS_FROM)]
    yield from (f"    - name: {_scalar(name)}", f"      data: {_scalar(path)}")
    with error_context(str(file)):
        for key, value, comment in guess_task(rows, teacher):
            written = f"[{', '.join(map(_scalar, value))}]" if isinstance(value, list) else _scalar(value)
            yield f"      {key}: {PLACEHOLDER if value == PLACEHOLDER else written}  # {' '.join(comment.splitlines())}"


def _relative(path: Path, recipe: Path) -> str:
    """Returns a path as the recipe should give it: relative to the recipe, or absolute if it is far away."""
    relative = os.path.relpath(path.resolve(), recipe.resolve().parent)
    if relative.startswith("../../"):
        return str(path.resolve())
    return relative if relative.startswith("..") else f"./{relative}"


def _scalar(text: str) -> str:
    """Returns the text as a YAML scalar, quoted unless it is safe without quotes."""
    is_plain = re.fullmatch(r"[A-Za-z./][\w./@-]*", text) and not re.fullmatch(
        r"(?i)true|false|null|\.(nan|inf|\d.*)", text
    )
    return text if is_plain else json.dumps(text, ensure_ascii=False)
