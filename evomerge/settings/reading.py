"""Validating a file. What is faulty is corrected or set aside and the rest checked again, so no fault hides another."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

from pydantic import BaseModel, ValidationError

from evomerge.errors import Fault, InputError, Place, nearest
from evomerge.settings.base import MOST_FAULTS, Invalid
from evomerge.settings.yaml_file import YamlFile

S = TypeVar("S", bound=BaseModel)
_MOST_ROUNDS = 12
_EMPTY = "it must not be empty"


class Reading(Generic[S]):
    def __init__(self, kind: type[S], file: YamlFile) -> None:
        self.file, self._faults = file, list[Fault]()
        self._keys: dict[Place, str] = {}  # what a misspelt key or value was probably meant to be
        self._values: dict[Place, str] = {}
        self._left_out: set[Place] = set()
        self._origins: dict[Place, Place] = {}
        self._words_left_out: set[str] = set()
        self._salvaged: S | None = None
        content = file.content
        for _ in range(_MOST_ROUNDS):
            try:
                self._salvaged = kind.model_validate(content, context={"folder": file.folder})
                break
            except ValidationError as error:
                self._note(error, content)
            if () in self._left_out or len(self._faults) >= MOST_FAULTS:
                break
            self._origins = {}
            content = self._edited(file.content, (), ())

    def sound(self) -> S:
        with self.checking_further() as settings:
            return settings

    @contextmanager
    def checking_further(self) -> Iterator[S]:
        """Yields what could be made of the file. Its own faults are reported with those that the block finds."""
        faults = list(self._faults)
        if self._salvaged is not None:
            try:
                yield self._salvaged
            except InputError as error:
                if not error.faults and not faults:
                    raise
                further = error.faults or [Fault((), str(error))]
                faults += [Fault(self._origins.get(place, place), message) for place, message in further]
        if faults:
            lines = sorted(((self.file.line(place), place, text) for place, text in faults), key=lambda f: f[0] or 0)
            listed = "\n".join(_describe(*each) for each in list(dict.fromkeys(lines))[:MOST_FAULTS])
            raise InputError(f"{self.file.name} is not valid:\n{listed}")

    def _note(self, error: ValidationError, content: Any) -> None:
        words_before = set(self._words_left_out)
        for place, message in _faults_in(error, content):
            origin, value = self._origin(place), _value_at(content, place)
            # One that names what was set aside only follows from that.
            if words_before.isdisjoint(re.findall(r"\w+", message)) and not (message == _EMPTY and words_before):
                self._faults.append(Fault(origin, message))
            is_key, meant = message.startswith("unknown key"), re.search(r"Did you mean '(.*)'\?$", message)
            corrections = self._keys if is_key else self._values
            is_free = meant and (
                not _has(_value_at(content, place[:-1]), meant[1]) if is_key else isinstance(value, str)
            )
            if meant and is_free and origin not in corrections:
                corrections[origin] = meant[1]
                continue
            self._left_out.add(origin)
            if not is_key:
                self._words_left_out.update([key for key in place if isinstance(key, str)][-1:])
                self._words_left_out.update([str(value["name"])] if _has(value, "name") else [])

    def _origin(self, place: Place) -> Place:
        return self._origins.get(place, place)

    def _edited(self, value: Any, old: Place, new: Place) -> Any:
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


def _faults_in(error: ValidationError, content: Any) -> list[Fault]:
    specific, of_type = list[Fault](), dict[Place, Fault]()
    for detail in error.errors()[: 4 * MOST_FAULTS]:
        place, cause = _place_in(content, detail["loc"]), detail.get("ctx", {}).get("error")
        if isinstance(cause, Invalid):
            specific += [Fault(place + inner, message) for inner, message in cause.faults]
        elif detail["type"].endswith(("_type", "_parsing")):
            of_type.setdefault(place, Fault(place, _message(detail)))
        else:
            specific.append(Fault(place, _message(detail)))
    # Of a value that may take several forms, only the form that it was meant to have is worth a word.
    return specific + [f for f in of_type.values() if all(s.place[: len(f.place)] != f.place for s in specific)]


def _place_in(content: Any, location: Sequence[str | int]) -> Place:
    """The user's own keys, without pydantic's labels for the members of a union."""
    place: Place = ()
    for step in location:
        if _has(content, step):
            place, content = (*place, step), content[step]
    return place


def _has(value: Any, step: str | int) -> bool:
    return step in (value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ())


def _value_at(content: Any, place: Place) -> Any:
    for step in place:
        content = content[step] if _has(content, step) else None
    return content


def _message(detail: Any) -> str:
    message, given = str(detail["msg"]).removeprefix("Value error, "), detail["input"]
    if detail["type"] == "too_short" and detail["ctx"]["min_length"] == 1:
        return _EMPTY
    if detail["type"] == "missing":
        return f"'{detail['loc'][-1]}' is missing"
    if detail["type"] != "value_error" and isinstance(given, str | int | float):
        close = detail["type"] == "literal_error" and nearest(str(given), re.findall(r"'(\w+)'", message))
        return f"{message}, not {given!r:.60}" + (f". Did you mean '{close}'?" if close else "")
    return message


def _describe(line: int | None, place: Place, message: str) -> str:
    place = place[:-1] if message.startswith("unknown key") else place
    keys = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in place).lstrip(".")
    return "  " + ": ".join(filter(None, [line and f"line {line}", keys, message]))  # type: ignore[list-item]
