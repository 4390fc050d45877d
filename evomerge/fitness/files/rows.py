"""Reads the rows of a user's file or of a Hub dataset, one at a time."""

import gzip
import json
import math
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from evomerge.errors import InputError, error_context, suggestion
from evomerge.fitness.files.tables import read_delimited, read_workbook

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".xlsx", ".parquet")


class Row(NamedTuple):
    """Holds one record of a file, with its line or row number for error messages."""

    place: str
    cells: dict[str, Any]


def suffix_of(path: Path | str) -> str:
    """Returns the suffix that tells a file's format, which for `rows.jsonl.gz` is `.jsonl`."""
    return Path(str(path).lower().removesuffix(".gz")).suffix


def read_rows(data: Path | str, subset: str | None = None, split: str | None = None) -> Iterator[Row]:
    """Yields the rows that are not empty. `data` is a file, or a dataset on the Hub."""
    is_empty = True
    with error_context(str(data), OSError, EOFError, zlib.error, RecursionError):
        for place, cells in _hub(data, subset, split) if isinstance(data, str) else _file(data, subset, split):
            if not isinstance(cells, dict):
                raise InputError(f"{place} is not an object with named fields")
            # pandas writes a missing value as NaN.
            cells = {k.strip(): None if isinstance(v, float) and math.isnan(v) else v for k, v in cells.items()}
            if any(cell not in ("", None) for cell in cells.values()):
                is_empty = False
                yield Row(place, cells)
        if is_empty:
            raise InputError("it has no rows")


def _file(path: Path, sheet: str | None, split: str | None) -> Iterator[tuple[str, Any]]:
    suffix = suffix_of(path)
    if suffix not in SUFFIXES:
        raise InputError(f"save it as one of {', '.join(SUFFIXES)}")
    if (sheet and suffix != ".xlsx") or (split and suffix != ".json"):
        raise InputError("for a file, 'subset' names a workbook's sheet, and 'split' a list in a JSON object")
    if suffix == ".xlsx":
        yield from read_workbook(path, sheet)
    elif suffix == ".parquet":
        import pyarrow.parquet

        with error_context("it is not a Parquet file", ValueError), pyarrow.parquet.ParquetFile(path) as table:
            yield from _numbered(row for batch in table.iter_batches() for row in batch.to_pylist())
    else:
        try:
            with _open(path, "rt", encoding="utf-8-sig") as file:
                is_table = suffix in (".csv", ".tsv")
                yield from read_delimited(file, suffix) if is_table else _json(file, suffix, split)
        except UnicodeDecodeError as error:
            with _open(path, "rb") as file:
                line = next(n for n, raw in enumerate(file, 1) if raw.decode(errors="ignore").encode() != raw)
            raise InputError(f"line {line} is not UTF-8; save the file with that encoding") from error


def _open(path: Path, mode: str, **options: Any) -> IO[Any]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    return opener(path, mode, **options)


def _json(file: IO[str], suffix: str, split: str | None) -> Iterator[tuple[str, Any]]:
    """Reads a record from each line or, if the file is one document, the records in it."""
    filled = (line.rstrip() for line in file if line.strip())
    first, second = next(filled, "{}"), next(filled, "")
    file.seek(0)
    if first.lstrip().startswith("[") or (suffix == ".json" and not (first.endswith("}") and second.startswith("{"))):
        return _numbered(_records(_parse_json(file.read() or "[]", 0), split))
    return ((f"line {n + 1}", _parse_json(line.rstrip(), n)) for n, line in enumerate(file) if line.strip())


def _records(document: Any, split: str | None) -> list[Any]:
    """Returns a JSON document's rows: a list itself, the list in {"data": [...]}, or pandas' columns transposed."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    lists = {name: each for name, each in document.items() if isinstance(each, list) and each}
    lists = {name: each for name, each in lists.items() if isinstance(each[0], dict)}
    if split in lists or (len(lists) == 1 and split is None):
        return lists[split or next(iter(lists))]
    if lists:
        raise InputError(f"it holds the lists {list(lists)}; name one of them with `split`")
    columns = {name: dict(enumerate(each)) if isinstance(each, list) else each for name, each in document.items()}
    indices = {tuple(each) if isinstance(each, dict) else None for each in columns.values()}
    if len(indices) != 1 or (index := indices.pop()) is None or not all(str(key).isdecimal() for key in index):
        raise InputError("it is one JSON object, which holds neither a list of rows nor columns of equal length")
    return [{name: column[key] for name, column in columns.items()} for key in index]


def _parse_json(text: str, lines_before: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(f"line {lines_before + error.lineno} is not valid JSON: {error.msg}") from error


def _hub(name: str, subset: str | None, split: str | None) -> Iterator[tuple[str, Any]]:
    import datasets

    with error_context("it is not a file, and the Hub did not provide it", Exception):
        splits = datasets.load_dataset(name, subset)
    split = split or ("train" if "train" in splits else next(iter(splits)))
    if split not in splits:
        raise InputError(f"it has no split '{split}'.{suggestion(split, splits)}")
    return _numbered(splits[split])


def _numbered(rows: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))
