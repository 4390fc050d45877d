"""Reads records from CSV files, TSV files and Excel workbooks. Cells stay text, so that NA and 007 are kept as is."""

import csv
import datetime
import re
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from evomerge.errors import InputError, error_context, suggestion
from evomerge.fitness.files.templates import as_text

_LONGEST_CELL = 1 << 30
_ROWS_TO_LOOK_AT = 50  # to find the delimiter and the header
_PADDING = " \t\xa0"

Line = tuple[str, list[str]]  # its location, such as "line 3", and its cells


def read_delimited(file: IO[str], suffix: str) -> Iterator[tuple[str, dict[str, str]]]:
    """Yields each record of a CSV or TSV file, with its line."""
    csv.field_size_limit(_LONGEST_CELL)
    head = list(islice(filter(str.strip, file), _ROWS_TO_LOOK_AT))

    def evidence(delimiter: str) -> tuple[int, int]:
        rows = [cells for cells in csv.reader(head, delimiter=delimiter, skipinitialspace=True) if _filled(cells) > 1]
        return sum(len(cells) == len(rows[0]) for cells in rows), len(rows and rows[0])

    delimiter = max("\t,;|" if suffix == ".tsv" else ",;\t|", key=evidence)
    if delimiter != "\t" and 2 * evidence(delimiter)[0] < len(head) and _filled(head[0].split(delimiter)) < 2:
        delimiter = ","  # the file has one column, and some of its texts merely contain that character
    file.seek(0)
    quoting = csv.QUOTE_NONE if delimiter == "\t" and _has_plain_quotes(file) else csv.QUOTE_MINIMAL
    file.seek(0)
    return _records(_lines(file, delimiter, quoting))


def read_workbook(path: Path, sheet: str | None) -> Iterator[tuple[str, dict[str, str]]]:
    """Yields each record of a workbook's only visible sheet, or of the one that is named."""
    import openpyxl

    with error_context("it is not an Excel workbook", zipfile.BadZipFile, KeyError, ValueError):
        workbook = openpyxl.load_workbook(path, read_only=True, data_only=True)
    with closing(workbook):
        for each in workbook.worksheets:
            each.reset_dimensions()  # some programs write wrong ones, which would hide rows
        sheets = {each.title: each for each in workbook.worksheets if any(map(any, each.values))}
        shown = [name for name, each in sheets.items() if each.sheet_state == "visible"]
        if sheet is None and len(shown) > 1:
            raise InputError(f"it has the sheets {shown}; name one of them with `subset`")
        if sheet is not None and sheet not in sheets:
            raise InputError(f"it has no sheet '{sheet}' with rows.{suggestion(sheet, sheets)}")
        rows = sheets[sheet or shown[0]].iter_rows(min_row=1) if sheet or shown else []
        yield from _records((f"row {n}", [_as_shown(cell) for cell in row]) for n, row in enumerate(rows, 1))


def _as_shown(cell: Any) -> str:
    if cell.data_type == "e":
        raise InputError(f"cell {cell.coordinate} holds the error {cell.value}")
    if isinstance(cell.value, datetime.date | datetime.time):
        return str(cell.value).removesuffix(" 00:00:00")
    is_padded = isinstance(cell.value, int) and re.fullmatch("00+", cell.number_format)
    return f"{cell.value:0{len(cell.number_format)}}" if is_padded else as_text(cell.value)


def _lines(file: IO[str], delimiter: str, quoting: Any) -> Iterator[Line]:
    reader = csv.reader(file, delimiter=delimiter, quoting=quoting, skipinitialspace=delimiter != "\t", strict=True)
    line = 1
    try:
        for cells in reader:
            if reader.line_num > line and _has_swallowed_rows(cells, delimiter):
                raise InputError(
                    f"lines {line} to {reader.line_num} look like rows, but quotation marks make them one cell. "
                    "Remove the marks or, if that is meant, save the file as JSONL"
                )
            yield f"line {line}", cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"line {line} is not valid CSV, perhaps for a stray quotation mark: {error}") from error


def _has_plain_quotes(file: IO[str]) -> bool:
    """Returns whether a TSV file uses no quoting, as many do: each line is a whole row, and one is badly quoted."""
    counts, is_badly_quoted = list[int](), False
    for line in filter(str.strip, file):
        if (count := line.count("\t")) not in counts[-1:] and (count or counts):  # a title has no tab
            counts.append(count)
        if '"' in line and not is_badly_quoted:
            is_badly_quoted = not all(
                re.fullmatch(r'(?!").*|"(?:[^"]|"")*"', cell) for cell in line.rstrip("\n").split("\t")
            )
    return is_badly_quoted and len(counts) == 1


def _has_swallowed_rows(cells: list[str], delimiter: str) -> bool:
    """Returns whether stray quotes joined several rows into one record, each of whose lines is then a whole row.

    Prose does not count. It is recognised by a space after the delimiter, or by digits around it.
    """
    lines, mark = delimiter.join(cells).split("\n"), re.escape(delimiter)
    is_prose = any(re.search(rf"{mark}\s|\d{mark}\d{{3}}", cell) for cell in cells)
    return len(cells) > 1 and not is_prose and all(line.count(delimiter) == len(cells) - 1 for line in lines)


def _records(lines: Iterable[Line]) -> Iterator[tuple[str, dict[str, str]]]:
    """Yields each row keyed by the header, which is the first row unless a title stands above it."""
    stripped = ((place, [cell.strip(_PADDING) for cell in cells]) for place, cells in lines)
    rows = ((place, cells) for place, cells in stripped if any(cells) and cells != ["```"])
    head = list(islice(rows, _ROWS_TO_LOOK_AT))
    if not head:
        return
    wide = [number for number, (_, cells) in enumerate(head) if _filled(cells) > 1]
    start = wide[0] if len(wide) > 1 and 2 * len(wide) > len(head) - wide[0] else 0
    if start and len(above := head[start - 1][1]) == 2 and not above[0]:  # pandas leaves its index unnamed
        start -= 1
    names = [name.strip() for name in head[start][1]]
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise InputError(f"two columns are called '{repeated[0]}'")
    for place, cells in chain(head[start + 1 :], rows):
        if any(cells[len(names) :]):
            raise InputError(f"{place} has {len(cells)} cells, but the header has {len(names)}: {names!r:.80}")
        if cells != names:  # concatenated files repeat the header
            yield place, {name: cell for name, cell in zip(names, cells + [""] * len(names), strict=False) if name}


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)
