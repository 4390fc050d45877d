"""Defines the error that users see as a message rather than a traceback, and helpers that build its text."""

import difflib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

KeyPath = tuple[str | int, ...]  # the keys that lead to a value in a file


class ValidationIssue(NamedTuple):
    """Describes one error in an input file, and the keys that lead to it."""

    place: KeyPath
    message: str
    meant: str | None = None  # the name that a misspelt one is closest to
    is_key: bool = False  # the last key of `place` is itself unknown, rather than its value being wrong
    needs: tuple[str, ...] = ()  # keys or names whose absence would be enough to cause this fault


class InputError(Exception):
    """Signals that the user's input is wrong. Its message names the cause."""

    faults: Sequence[ValidationIssue] = ()  # the individual causes, if the error was raised by `ErrorCollector`


class ErrorCollector:
    """Collects input errors, so that all of them can be reported at once."""

    def __init__(self) -> None:
        self.found: list[ValidationIssue] = []

    @contextmanager
    def at(self, *place: str | int) -> Iterator[None]:
        """Catches and records an `InputError` from the block, under the keys `place` unless it has its own faults."""
        try:
            yield
        except InputError as error:
            self.found += error.faults or [ValidationIssue(place, str(error))]

    def raise_any(self) -> None:
        """Raises one `InputError` with all the recorded faults, if there are any."""
        if self.found:
            error = InputError("\n".join(fault.message for fault in self.found))
            error.faults = self.found
            raise error


def suggestion(name: str, known: Iterable[str]) -> str:
    """Returns a hint to append to a message about an unknown name: the closest known name, or a list of them."""
    names = sorted(known)
    if close := nearest(name, names):
        return f" Did you mean '{close}'?"
    return f" Choose from: {', '.join(names)}." if 0 < len(names) <= 20 else ""


def unknown_name(place: KeyPath, kind: str, name: str, known: Iterable[str]) -> ValidationIssue:
    """Returns the fault for a name that is not among the known ones, with the closest match as a suggestion."""
    names = list(known)
    return ValidationIssue(
        place, f"unknown {kind} '{name}'.{suggestion(name, names)}", nearest(name, names), kind == "key", (name,)
    )


def nearest(name: str, known: Iterable[str]) -> str | None:
    """Returns the known name that is most similar to `name`, or None if none is close."""
    return next(iter(difflib.get_close_matches(name[:200], list(known), n=1)), None)


@contextmanager
def error_context(subject: str, *causes: type[Exception]) -> Iterator[None]:
    """Re-raises an `InputError`, or one of `causes`, as an `InputError` whose message starts with `subject`."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{subject}: {error}") from error
    except causes as error:
        raise InputError(f"{subject}: {type(error).__name__}: {first_line(error)}") from error


def first_line(error: BaseException | str) -> str:
    """Returns the first line of an error's message."""
    return next(iter(str(error).strip().splitlines()), "")
