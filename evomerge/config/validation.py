"""Validates a YAML file against a pydantic model, and reports all of its errors at once.

A faulty value is corrected or left out and the rest is validated again, so that no error hides another.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from pydantic import BaseModel, ValidationError

from evomerge.config.settings import MAX_ERRORS, InvalidSettings
from evomerge.config.yaml_file import YamlFile
from evomerge.errors import InputError, KeyPath, ValidationIssue, nearest

_MAX_ROUNDS = 12


class Validation[S: BaseModel]:
    """Holds the result of validating a file: its faults, and the settings that could be salvaged from it."""

    def __init__(self, kind: type[S], file: YamlFile) -> None:
        self.file, self._faults = file, list[ValidationIssue]()
        self._keys: dict[KeyPath, str] = {}  # what a misspelt key or value was probably meant to be
        self._values: dict[KeyPath, str] = {}
        self._left_out: set[KeyPath] = set()
        self._values_left_out: set[KeyPath] = set()  # those left out for a bad value, not an unknown key
        self._origins: dict[KeyPath, KeyPath] = {}
        self._names_left_out: set[str] = set()
        self._salvaged: S | None = None
        content = file.content
        for _ in range(_MAX_ROUNDS):
            try:
                self._salvaged = kind.model_validate(content, context={"folder": file.folder})
                break
            except ValidationError as error:
                self._note(error, content)
            if () in self._left_out or len(self._faults) >= MAX_ERRORS:
                break
            self._origins = {}
            content = self._edited(file.content, (), ())

    def validated(self) -> S:
        """Returns the settings, or raises an `InputError` that lists every fault with its line."""
        with self.collect_errors() as settings:
            return settings

    @contextmanager
    def collect_errors(self) -> Iterator[S]:
        """Yields the salvaged settings for more checks, then raises the file's faults together with the block's."""
        faults = list(self._faults)
        if self._salvaged is not None:
            try:
                yield self._salvaged
            except InputError as error:
                if not error.faults and not faults:
                    raise
                further = error.faults or [ValidationIssue((), str(error))]
                faults += [fault._replace(place=self._origin(fault.place)) for fault in further]
        if faults:
            lines = sorted(((self.file.line(fault.place), fault) for fault in faults), key=lambda pair: pair[0] or 0)
            listed = "\n".join(list(dict.fromkeys(_describe(*each) for each in lines))[:MAX_ERRORS])
            raise InputError(f"{self.file.name} is not valid:\n{listed}")

    def _note(self, error: ValidationError, content: Any) -> None:
        """Records this round's faults, and corrects or leaves out what caused them."""
        gaps, names = set(self._values_left_out), set(self._names_left_out)
        for fault in _faults_in(error, content):
            origin, value = self._origin(fault.place), _value_at(content, fault.place)
            # A value that contains or needs something that was left out may fail only for that reason.
            if names.isdisjoint(fault.needs) and not any(gap[: len(origin)] == origin for gap in gaps):
                self._faults.append(fault._replace(place=origin))
            corrections = self._keys if fault.is_key else self._values
            can_correct = (
                not _has(_value_at(content, fault.place[:-1]), fault.meant) if fault.is_key else isinstance(value, str)
            )
            if fault.meant and can_correct and origin not in corrections:
                corrections[origin] = fault.meant
                continue
            self._left_out.add(origin)
            if not fault.is_key:
                self._values_left_out.add(origin)
                self._names_left_out.update([key for key in origin if isinstance(key, str)][-1:])
                self._names_left_out.update([str(value["name"])] if _has(value, "name") else [])

    def _origin(self, place: KeyPath) -> KeyPath:
        """Maps a place in the edited content back to its place in the file."""
        return self._origins.get(place, place)

    def _edited(self, value: Any, old: KeyPath, new: KeyPath) -> Any:
        """Returns the value with the corrections applied and the faulty parts left out.

        `old` is its place in the file, and `new` is its place in the edited content.
        """
        self._origins[new] = old
        if isinstance(value, dict):
            names: dict[Any, Any] = {
                key: self._keys.get((*old, key), key) for key in value if (*old, key) not in self._left_out
            }
            return {name: self._edited(value[key], (*old, key), (*new, name)) for key, name in names.items()}
        if isinstance(value, list):
            kept = [index for index in range(len(value)) if (*old, index) not in self._left_out]
            return [self._edited(value[index], (*old, index), (*new, n)) for n, index in enumerate(kept)]
        return self._values.get(old, value)


def _faults_in(error: ValidationError, content: Any) -> list[ValidationIssue]:
    specific, of_type = list[ValidationIssue](), dict[KeyPath, ValidationIssue]()
    for detail in error.errors()[: 4 * MAX_ERRORS]:
        place, cause = _place_in(content, detail["loc"]), detail.get("ctx", {}).get("error")
        if isinstance(cause, InvalidSettings):
            specific += [fault._replace(place=place + fault.place) for fault in cause.faults]
        elif detail["type"].endswith(("_type", "_parsing")):
            of_type.setdefault(place, _fault_of(place, detail))
        else:
            specific.append(_fault_of(place, detail))
    # A union fails once for each member. Drop its type errors if one member gave a more specific fault.
    return specific + [f for f in of_type.values() if all(s.place[: len(f.place)] != f.place for s in specific)]


def _place_in(content: Any, location: Sequence[str | int]) -> KeyPath:
    """Returns the keys of an error's location that are in the file, without pydantic's labels for union members."""
    place: KeyPath = ()
    for step in location:
        if _has(content, step):
            place, content = (*place, step), content[step]
    return place


def _has(value: Any, step: str | int | None) -> bool:
    return step in (value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ())


def _value_at(content: Any, place: KeyPath) -> Any:
    for step in place:
        content = content[step] if _has(content, step) else None
    return content


def _fault_of(place: KeyPath, detail: Any) -> ValidationIssue:
    """Converts one of pydantic's errors into a fault with a readable message."""
    message, given = str(detail["msg"]).removeprefix("Value error, "), detail["input"]
    if detail["type"] == "too_short" and detail["ctx"]["min_length"] == 1:
        return ValidationIssue(place, "it must not be empty")
    if detail["type"] == "missing":
        return ValidationIssue(place, f"'{detail['loc'][-1]}' is missing")
    if detail["type"] == "value_error" or not isinstance(given, str | int | float):
        return ValidationIssue(place, message)
    allowed = re.findall(r"'(\w+)'", detail["ctx"]["expected"]) if detail["type"] == "literal_error" else []
    meant = nearest(str(given), allowed)
    return ValidationIssue(
        place, f"{message}, not {given!r:.60}" + (f". Did you mean '{meant}'?" if meant else ""), meant
    )


def _describe(line: int | None, fault: ValidationIssue) -> str:
    place = fault.place[:-1] if fault.is_key else fault.place
    keys = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in place).lstrip(".")
    return "  " + ": ".join(filter(None, [f"line {line}" if line else "", keys, fault.message]))
