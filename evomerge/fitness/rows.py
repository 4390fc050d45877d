"""The rows of a user's file or of a hub dataset. Cells of a CSV file stay text, so that NA and 007 mean themselves."""

import csv
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from evomerge.errors import InputError, blaming, suggestion

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
_LONGEST_CELL = 1 << 30


class Row(NamedTuple):
    place: str  # for messages
    cells: dict[str, Any]


def read_rows(data: Path | str, subset: str | None = None, split: str | None = None) -> list[Row]:
    """`data` is a file, or a dataset on the Hub."""
    rows = []
    with blaming(str(data), OSError, RecursionError):
        for place, cells in _hub(data, subset, split) if isinstance(data, str) else _file(data):
            if not isinstance(cells, dict):
                raise InputError(f"{place} is not an object with named fields")
            cells = {name.strip(): cell.strip() if isinstance(cell, str) else cell for name, cell in cells.items()}
            if any(cell not in ("", None) for cell in cells.values()):
                rows.append(Row(place, cells))
        if not rows:
            raise InputError("it has no rows")
    return rows


def _file(path: Path) -> Iterator[tuple[str, Any]]:
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise InputError(f"save it as one of {', '.join(SUFFIXES)}")
    if suffix == ".parquet":
        import pyarrow.parquet

        with blaming("it is not a Parquet file", ValueError):
            return _numbered(pyarrow.parquet.read_table(path).to_pylist())
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise InputError(f"line {line} is not UTF-8; save the file with that encoding") from error
    if suffix in (".csv", ".tsv"):
        return _table(text)
    if text.lstrip().startswith("["):
        return _numbered(_parse_json(text, 0))
    return ((f"line {n + 1}", _parse_json(line, n)) for n, line in enumerate(text.split("\n")) if line.strip())


def _parse_json(text: str, lines_before: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(f"line {lines_before + error.lineno} is not valid JSON: {error.msg}") from error


def _table(text: str) -> Iterator[tuple[str, Any]]:
    csv.field_size_limit(_LONGEST_CELL)
    heading = next((line for line in io.StringIO(text) if line.strip()), "")
    delimiter = max(",;\t", key=lambda mark: len(next(csv.reader([heading], delimiter=mark), [])))
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=delimiter != "\t", strict=True)
    names: list[str] = []
    line = 1
    try:
        for cells in reader:
            is_empty = not any(cell.strip() for cell in cells)
            if not names and not is_empty:
                names = [name.strip() for name in cells]
                if repeated := [name for name in names if name and names.count(name) > 1]:
                    raise InputError(f"two columns are called '{repeated[0]}'")
            elif not is_empty:
                if any(cell.strip() for cell in cells[len(names) :]):
                    raise InputError(
                        f"line {line} has {len(cells)} cells, but the heading has {len(names)}: {heading.strip():.80}"
                    )
                yield (
                    f"line {line}",
                    {name: cell for name, cell in zip(names, cells + [""] * len(names), strict=False) if name},
                )
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"line {line} is not valid CSV, perhaps for a stray quotation mark: {error}") from error


def _hub(name: str, subset: str | None, split: str | None) -> Iterator[tuple[str, Any]]:
    import datasets

    with blaming("it is not a file, and the Hub did not provide it", Exception):
        splits = datasets.load_dataset(name, subset)
    split = split or ("train" if "train" in splits else next(iter(splits)))
    if split not in splits:
        raise InputError(f"it has no split '{split}'.{suggestion(split, splits)}")
    return _numbered(splits[split].to_list())


def _numbered(rows: list[Any]) -> Iterator[tuple[str, Any]]:
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))
