"""Writes a run's folder from a thread, so that a slow disk never holds up the watchdog."""

import json
import threading
from collections.abc import Iterable, Sequence
from typing import Any

from stress.history.parquet import encode
from stress.history.records import TABLES, Record
from stress.history.store import Store

FLUSH_INTERVAL_S = 1.0
CLOSE_TIMEOUT_S = 60.0
VERDICT_NAME = "verdict.json"


class HistoryWriter:
    """Nothing is dropped when a write fails: it stays queued, and `close` says what is left."""

    def __init__(self, store: Store, run_id: str) -> None:
        self.location = store.location
        self._store = store
        self._run_id = run_id
        self._lock = threading.Lock()
        self._flush_lock = threading.Lock()
        self._appended: dict[type[Record], list[Record]] = {}
        # A table with no rows still gets a part, so that a query on it finds its columns.
        self._replaced: dict[type[Record], Sequence[Record]] = dict.fromkeys(TABLES, ())
        self._files: dict[str, bytes] = {}
        self._unwritten: dict[str, bytes] = {}
        self._parts: dict[type[Record], int] = {}
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="history", daemon=True)
        self.error: str | None = None

    def start(self) -> None:
        """Write what is queued before returning, and from then on once a second."""
        self.flush()
        self._thread.start()

    def append(self, rows: Iterable[Record]) -> None:
        with self._lock:
            for row in rows:
                self._appended.setdefault(type(row), []).append(row)

    def replace(self, table: type[Record], rows: Sequence[Record]) -> None:
        """Make `rows` all of a small table. No table is both appended to and replaced."""
        with self._lock:
            self._replaced[table] = rows

    def put(self, name: str, text: str) -> None:
        with self._lock:
            self._files[name] = text.encode(errors="replace")

    def put_verdict(self, verdict: dict[str, Any]) -> None:
        self.put(VERDICT_NAME, json.dumps(verdict, indent=2) + "\n")

    def flush(self) -> bool:
        """Whether everything queued so far is written. If not, `error` says why."""
        with self._flush_lock:
            self._encode()
            # The verdict goes last: whoever sees a final one finds the history complete.
            for name in sorted(self._unwritten, key=lambda name: name == VERDICT_NAME):
                try:
                    self._store.put(name, self._unwritten[name])
                except OSError as error:
                    self.error = f"{name}: {error.strerror or error}"
                    return False
                del self._unwritten[name]
            self.error = None
            return True

    def close(self, timeout_s: float = CLOSE_TIMEOUT_S) -> bool:
        """Whether everything is written."""
        self._closing.set()
        self._thread.join(timeout_s)
        if self._thread.is_alive():
            self.error = self.error or f"the store did not answer for {timeout_s:g} s"
        return self.error is None

    def _run(self) -> None:
        try:
            while not self._closing.wait(FLUSH_INTERVAL_S):
                self.flush()
            self.flush()
        except Exception as error:
            self.error = repr(error)
            raise

    def _encode(self) -> None:
        with self._lock:
            appended, self._appended = self._appended, {}
            replaced, self._replaced = self._replaced, {}
            files, self._files = self._files, {}
        self._unwritten |= files
        for table, rows in replaced.items():
            self._unwritten[_part_name(table, 0)] = encode(table, self._run_id, rows)
        for table, rows in appended.items():
            part = self._parts.get(table, 0)
            self._parts[table] = part + 1
            self._unwritten[_part_name(table, part)] = encode(table, self._run_id, rows)


def _part_name(table: type[Record], part: int) -> str:
    return f"{table.table}/part-{part:06d}.parquet"
