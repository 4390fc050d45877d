"""The error that users see as a message rather than a traceback."""

import difflib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

Place = tuple[str | int, ...]  # the keys that lead to a value in a file


class Fault(NamedTuple):
    """One thing that is wrong in a file, and where."""

    place: Place
    message: str
    meant: str | None = None  # the name that a misspelt one is closest to
    is_key: bool = False  # it is the place's last key that is unknown, and not its value
    needs: tuple[str, ...] = ()  # keys or names whose absence alone would explain it


class InputError(Exception):
    """Something that the user gave us is wrong; the text names the cause."""

    faults: Sequence[Fault] = ()  # where there are several causes


class Faults:
    """Collects what is wrong, so that the user hears of everything at once."""

    def __init__(self) -> None:
        self.found: list[Fault] = []

    @contextmanager
    def at(self, *place: str | int) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self.found += error.faults or [Fault(place, str(error))]

    def raise_any(self) -> None:
        if self.found:
            error = InputError("\n".join(fault.message for fault in self.found))
            error.faults = self.found
            raise error


def suggestion(name: str, known: Iterable[str]) -> str:
    """A hint to append to a message about an unknown name."""
    names = sorted(known)
    if close := nearest(name, names):
        return f" Did you mean '{close}'?"
    return f" Choose from: {', '.join(names)}." if 0 < len(names) <= 20 else ""


def unknown_name(place: Place, kind: str, name: str, known: Iterable[str]) -> Fault:
    """Returns the fault of a name that is not among the known ones, with the nearest of those."""
    names = list(known)
    return Fault(
        place, f"unknown {kind} '{name}'.{suggestion(name, names)}", nearest(name, names), kind == "key", (name,)
    )


def nearest(name: str, known: Iterable[str]) -> str | None:
    return next(iter(difflib.get_close_matches(name[:200], list(known), n=1)), None)


@contextmanager
def error_context(subject: str, *causes: type[Exception]) -> Iterator[None]:
    """Report a library's failure on the user's input, or our own, as a fault of `subject`."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{subject}: {error}") from error
    except causes as error:
        raise InputError(f"{subject}: {type(error).__name__}: {first_line(error)}") from error


def first_line(error: BaseException | str) -> str:
    """Returns the first line of an error's message."""
    return next(iter(str(error).strip().splitlines()), "")
