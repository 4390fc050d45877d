"""Finished work, by key, on disk. Each entry is there whole or not at all, and is plain data."""

import json
import logging
import sqlite3
import threading
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

from evomerge.errors import error_context

log = logging.getLogger(__name__)


class SqliteCache:
    """Keeps values by key in SQLite. What is damaged counts as missing, and is therefore computed again."""

    def __init__(self, path: Path | None = None) -> None:
        """Without a path, it lasts only as long as this object."""
        self._context, self._lock = f"cannot keep the run's state in {path}", threading.Lock()
        with error_context(self._context, sqlite3.Error, OSError):
            if not self._open(path) and path:
                log.warning("%s is damaged, so the work that it held is done again.", path)
                self._database.close()
                path.replace(path.with_suffix(".damaged"))
                self._open(path)

    def _open(self, path: Path | None) -> bool:
        """Returns whether the database is sound."""
        self._database = sqlite3.connect(path or ":memory:", isolation_level=None, check_same_thread=False)
        try:
            # Exclusive, so that the log needs no shared memory and works on a network disk.
            self._database.executescript(
                "PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"
                "CREATE TABLE IF NOT EXISTS memo (key TEXT PRIMARY KEY, value BLOB)"
            )
            return self._database.execute("PRAGMA quick_check(1)").fetchone() == ("ok",)
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorname not in ("SQLITE_CORRUPT", "SQLITE_NOTADB"):
                raise
            return False

    def get(self, key: str) -> Any:
        """Returns the value that is stored under a key, or None."""
        with suppress(zlib.error, TypeError):  # zlib has a checksum
            return json.loads(zlib.decompress(self.get_bytes(key)))
        return None

    def put(self, key: str, value: Any) -> None:
        """Stores a value under a key."""
        self.put_bytes(key, zlib.compress(json.dumps(value).encode(), 1))

    def get_bytes(self, key: str) -> bytes:
        """Returns the bytes that are stored under a key, unchecked, or none."""
        with self._lock, error_context(self._context, sqlite3.Error):
            row = self._database.execute("SELECT value FROM memo WHERE key = ?", [key]).fetchone()
        return row[0] if row and isinstance(row[0], bytes) else b""

    def put_bytes(self, key: str, content: bytes) -> None:
        """Stores up to a gigabyte under a key."""
        with self._lock, error_context(self._context, sqlite3.Error):
            self._database.execute("INSERT OR REPLACE INTO memo VALUES (?, ?)", [key, content])

    def close(self) -> None:
        """Closes the database."""
        with self._lock:
            self._database.close()
