"""Telling the user, once, that a quick way failed on this machine and a slower one is used."""

import logging

from evomerge.errors import first_line

log = logging.getLogger(__name__)

_announced: set[str] = set()


def announce_fallback(fallback: str, cause: BaseException | str) -> None:
    """Logs the fallback with its cause, unless this process has logged that fallback before."""
    if fallback not in _announced:
        _announced.add(fallback)
        log.warning("%s: %s", fallback, first_line(cause) or type(cause).__name__)
