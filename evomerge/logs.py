"""Sends the package's log to stderr while a command runs, and warns once when a fast path falls back."""

import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from evomerge.errors import first_line

_QUIET_LIBRARIES = {
    "TRANSFORMERS_VERBOSITY": "error",
    "DATASETS_VERBOSITY": "error",
    "HF_HUB_VERBOSITY": "error",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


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


def quiet_libraries() -> None:
    """Turns off the libraries' progress bars and warnings for this process. It must come before they are imported."""
    os.environ.update(_QUIET_LIBRARIES | os.environ.copy())
    logging.getLogger("torch.utils.cpp_extension").disabled = True  # it looks for CUDA even to compile for a CPU
    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    if not sys.warnoptions:
        warnings.filterwarnings("ignore", module=r"(torch|triton|transformers|lm_eval|datasets|huggingface_hub)\b")


_announced: set[str] = set()


def announce_fallback(fallback: str, cause: BaseException | str) -> None:
    """Logs the fallback with its cause, unless this process has logged that fallback before."""
    if fallback not in _announced:
        _announced.add(fallback)
        logging.getLogger(__name__).warning("%s: %s", fallback, first_line(cause) or type(cause).__name__)
