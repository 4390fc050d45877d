"""Reports a long download in the log, where the Hub's own bars would clutter the terminal even for cached files."""

import io
import logging
import time
from typing import Any

from tqdm import tqdm

log = logging.getLogger(__name__)

SECONDS_BETWEEN_LINES = 10


def logging_tqdm(repository: str) -> Any:
    """Returns a `tqdm_class` that draws nothing, and logs the bytes of this repository every few seconds."""
    logged_at = time.monotonic()

    class LoggingTqdm(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            kwargs.pop("name", None)
            super().__init__(*args, **kwargs | {"file": io.StringIO(), "disable": False})

        def display(self, *_: Any, **__: Any) -> None:
            nonlocal logged_at
            if self.unit == "B" and self.n and self.total and time.monotonic() - logged_at >= SECONDS_BETWEEN_LINES:
                logged_at = time.monotonic()
                log.info("Downloading %s: %.2f of %.2f GB.", repository, self.n / 1e9, self.total / 1e9)

    return LoggingTqdm
