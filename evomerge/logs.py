"""Sends the package's log to stderr while a command runs, and warns once when a fast path falls back."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from evomerge.errors import first_line


class _ToStderr(logging.Handler):
    """Prints records to `sys.stderr`, which it looks up each time because a progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        print(record.getMessage(), file=sys.stderr, flush=True)


@contextmanager
def logging_to_stderr(quiet: bool = False) -> Iterator[None]:
    """Prints the package's log to stderr within the block. If `quiet`, the caller's logging settings apply."""
    log = logging.getLogger("evomerge")
    handlers, propagates, level = log.handlers, log.propagate, log.level
    if not quiet:
        log.handlers, log.propagate = [_ToStderr()], False
        log.setLevel(logging.INFO)
    try:
        yield
    finally:
        log.handlers, log.propagate = handlers, propagates
        log.setLevel(level)


_announced: set[str] = set()


def announce_fallback(fallback: str, cause: BaseException | str) -> None:
    """Logs the fallback with its cause, unless this process has logged that fallback before."""
    if fallback not in _announced:
        _announced.add(fallback)
        logging.getLogger(__name__).warning("%s: %s", fallback, first_line(cause) or type(cause).__name__)
