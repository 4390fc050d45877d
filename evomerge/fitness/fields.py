"""Taking a prompt, an answer or choices out of a user's row."""

import json
from collections.abc import Collection
from typing import Any

import jinja2
import jinja2.meta
import xxhash
from jinja2.sandbox import SandboxedEnvironment

from evomerge.errors import InputError, blaming


def as_text(value: Any) -> str:
    """A cell as it would stand in a CSV file, so that every format gives the same documents."""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False, default=_by_content)


def _by_content(value: Any) -> str:
    """An image's own text holds its address in memory."""
    return xxhash.xxh3_128_hexdigest(value.tobytes()) if hasattr(value, "tobytes") else str(value)


_TEMPLATES = SandboxedEnvironment(undefined=jinja2.StrictUndefined, keep_trailing_newline=True, finalize=as_text)


class Field:
    """A column's name, or a template in which {{name}} or {{row["any name"]}} stands for a cell."""

    def __init__(self, key: str, given: str, columns: Collection[str]) -> None:
        self._key, self._given, self._template = key, given, None
        needed = {given}
        if "{{" in given or "{%" in given:
            with blaming(f"{key} is not a valid template", jinja2.TemplateError):
                self._template = _TEMPLATES.from_string(given)
                needed = jinja2.meta.find_undeclared_variables(_TEMPLATES.parse(given)) - {"row"}
        self._columns = {name: _column(key, name, columns) for name in sorted(needed)}

    def value(self, cells: dict[str, Any]) -> Any:
        named = {name: cells[column] for name, column in self._columns.items() if column in cells}
        if self._template is None:
            return named.get(self._given)
        with blaming(self._key, Exception):
            return self._template.render({"row": cells} | named)

    def text(self, cells: dict[str, Any]) -> str:
        text = as_text(self.value(cells))
        if not text.strip() or (self._columns and not any(as_text(cells.get(c)) for c in self._columns.values())):
            raise InputError(f"its {self._key} ({self._given}) is empty")
        return text

    def items(self, cells: dict[str, Any]) -> list[Any]:
        """A list, which in a CSV file is written as JSON."""
        value = self.value(cells)
        with blaming(f"its {self._key} ({self._given}) is not a list in JSON", ValueError):
            value = json.loads(value) if isinstance(value, str) and value else value
        if not isinstance(value, list):
            raise InputError(f"its {self._key} ({self._given}) is not a list")
        return value


def _column(key: str, name: str, columns: Collection[str]) -> str:
    """Capitals matter only where two columns differ in nothing else."""
    alike = [name] if name in columns else [column for column in columns if column.casefold() == name.casefold()]
    if len(alike) != 1:
        raise InputError(f"{key} needs a column '{name}', but the columns are {list(columns)}")
    return alike[0]
