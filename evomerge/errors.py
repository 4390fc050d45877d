"""The error that users see as a message rather than a traceback."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class InputError(Exception):
    """Something that the user gave us is wrong; the text names the cause."""


def suggestion(name: str, known: Iterable[str]) -> str:
    """A hint to append to a message about an unknown name."""
    names = sorted(known)
    if nearest := difflib.get_close_matches(name, names, n=1):
        return f" Did you mean '{nearest[0]}'?"
    return f" Choose from: {', '.join(names)}." if 0 < len(names) <= 16 else ""


@contextmanager
def blaming(subject: str, *causes: type[Exception]) -> Iterator[None]:
    """Report a library's failure on the user's input, or our own, as a fault of `subject`."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{subject}: {error}") from error
    except causes as error:
        first_line = next(iter(str(error).strip().splitlines()), "")
        raise InputError(f"{subject}: {type(error).__name__}: {first_line}") from error
