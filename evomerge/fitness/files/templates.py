"""Extracts a prompt, an answer or choices from a user's row, by column name or Jinja template."""

import json
import unicodedata
from collections.abc import Collection
from typing import Any

import jinja2
import jinja2.meta
import jinja2.nodes
import xxhash
from jinja2.sandbox import SandboxedEnvironment

from evomerge.errors import InputError, error_context


def as_text(value: Any) -> str:
    """Returns a cell as it would be written in a CSV file, so that every format gives the same documents."""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False, default=_by_content)


def _by_content(value: Any) -> str:
    """Returns a hash of the bytes of an image or array, because an image's `str` holds its memory address."""
    return xxhash.xxh3_128_hexdigest(value.tobytes()) if hasattr(value, "tobytes") else str(value)


def _finalize(value: Any) -> str:
    if isinstance(value, jinja2.Undefined):
        return str(value)  # raises an error that names the undefined variable
    if callable(value):
        raise InputError(f"'{getattr(value, '__name__', value)}' is a function, and not a column")
    return as_text(value)


class _Templates(SandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        """Looks up a column before a dict method, so that {{row.items}} can name a column."""
        return obj[attribute] if isinstance(obj, dict) and attribute in obj else super().getattr(obj, attribute)


_TEMPLATES = _Templates(undefined=jinja2.StrictUndefined, keep_trailing_newline=True, finalize=_finalize)
_RESERVED = {*_TEMPLATES.globals, "self"}  # Jinja's own names, which a column of the same name overrides
_RENAMED = "column_"


class ColumnTemplate:
    """Reads a value from a row, by a column's name or by a Jinja template with {{name}} or {{row["any name"]}}."""

    def __init__(self, key: str, given: str, columns: Collection[str] | None) -> None:
        """Takes the file's columns, or None to take the template's names as they are."""
        self._key, self._given = key, given
        self._template: jinja2.Template | None = None
        names, self._by_subscript = {given: given}, list[str]()
        if "{{" in given or "{%" in given:
            with error_context(f"{key} is not a valid template", jinja2.TemplateError):
                names = self._compile(_TEMPLATES.parse(given), {column.casefold() for column in columns or ()})
        self._columns = {
            variable: name if columns is None else _column(key, name, columns)
            for variable, name in sorted(names.items())
        }

    @property
    def columns(self) -> list[str]:
        """Returns the names of the columns that are read."""
        return [*self._columns.values(), *self._by_subscript]

    def _compile(self, tree: jinja2.nodes.Template, columns: set[str]) -> dict[str, str]:
        """Returns the name of the column that each of the template's variables stands for."""
        lookups = [
            node
            for node in tree.find_all((jinja2.nodes.Getitem, jinja2.nodes.Getattr))
            if getattr(node.node, "name", None) == "row"  # type: ignore[attr-defined]
        ]
        self._by_subscript = [getattr(node, "attr", None) or getattr(node.arg, "value", "") for node in lookups]  # type: ignore[attr-defined]
        reserved = _RESERVED & columns | {"self"} | (set() if lookups else {"row"} & columns)
        renamed = {}
        for node in tree.find_all(jinja2.nodes.Name):
            if node.name in reserved:
                renamed[_RENAMED + node.name], node.name = node.name, _RENAMED + node.name
        self._template = _TEMPLATES.from_string(tree)
        return {name: renamed.get(name, name) for name in jinja2.meta.find_undeclared_variables(tree) - {"row"}}

    def inputs(self, cells: dict[str, Any]) -> list[str]:
        """Returns, as text, the cells that the column name or template reads."""
        return [as_text(cells.get(column)) for column in self.columns]

    def value(self, cells: dict[str, Any]) -> Any:
        """Returns the column's cell as it is, or the rendered template."""
        named = {name: cells.get(column) for name, column in self._columns.items()}
        if self._template is None:
            return named[self._given]
        with error_context(self._key, Exception):
            return self._template.render({"row": cells} | named)

    def text(self, cells: dict[str, Any]) -> str:
        """Returns the value as NFC-normalised text, and raises if it, or every cell that it reads, is blank."""
        text = unicodedata.normalize("NFC", as_text(self.value(cells)))  # macOS stores accents decomposed
        if not text.strip() or ((inputs := self.inputs(cells)) and not any(map(str.strip, inputs))):
            raise InputError(f"its {self._key} ({self._given}) is empty")
        return text

    def items(self, cells: dict[str, Any]) -> list[Any]:
        """Returns the value as a list, parsing it as JSON if it is text, as in a CSV file."""
        value = self.value(cells)
        with error_context(f"its {self._key} ({self._given}) is not a list in JSON", ValueError):
            value = json.loads(value) if isinstance(value, str) and value else value
        if not isinstance(value, list):
            raise InputError(f"its {self._key} ({self._given}) is not a list")
        return value


def _column(key: str, name: str, columns: Collection[str]) -> str:
    """Returns the column with this name. Case matters only where two columns differ in nothing else."""
    alike = [name] if name in columns else [column for column in columns if column.casefold() == name.casefold()]
    if len(alike) != 1:
        raise InputError(f"{key} needs a column '{name}', but the columns are {list(columns)}")
    return alike[0]
