"""Finished work, by key, on disk. Each entry is there whole or not at all, and is plain data."""

import json
import sqlite3
import threading
import zlib
from pathlib import Path
from typing import Any

from evomerge.errors import blaming


class Memo:
    def __init__(self, path: Path | None = None) -> None:
        """Without a path, it lasts only as long as this object."""
        self._blame, self._lock = f"cannot keep the run's state in {path}", threading.Lock()
        with blaming(self._blame, sqlite3.Error):
            self._database = sqlite3.connect(path or ":memory:", isolation_level=None, check_same_thread=False)
            # Exclusive, so that the log needs no shared memory and works on a network disk.
            self._database.executescript(
                "PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"
                "CREATE TABLE IF NOT EXISTS memo (key TEXT PRIMARY KEY, value BLOB)"
            )

    def get(self, key: str) -> Any:
        with self._lock, blaming(self._blame, sqlite3.Error):
            row = self._database.execute("SELECT value FROM memo WHERE key = ?", [key]).fetchone()
        return row and json.loads(zlib.decompress(row[0]))

    def put(self, key: str, value: Any) -> None:
        packed = zlib.compress(json.dumps(value).encode(), 1)
        with self._lock, blaming(self._blame, sqlite3.Error):
            self._database.execute("INSERT OR REPLACE INTO memo VALUES (?, ?)", [key, packed])

    def close(self) -> None:
        with self._lock:
            self._database.close()
