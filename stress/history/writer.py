"""Writes a run's folder from a thread, so that a slow store never holds up the watchdog."""

import contextlib
import json
import tempfile
import threading
import time
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from stress.errors import BadInput
from stress.history.parquet import encode
from stress.history.records import TABLES, Record
from stress.history.store import Store
from stress.kinds import Verdict

FLUSH_INTERVAL_S = 1.0
CLOSE_TIMEOUT_S = 60.0
VERDICT_NAME = "verdict.json"
# How many parts each table has. It is written when the run ends.
PARTS_NAME = "parts.json"
_RETRY_S = 0.5
_PARALLEL_PUTS = 16


class HistoryWriter:
    """Nothing is dropped when a write fails: it stays queued, and `close` says what is left."""

    def __init__(self, store: Store, run_id: str) -> None:
        self.location = store.location
        self._store = store
        self._run_id = run_id
        self._lock = threading.Lock()
        self._flush_lock = threading.Lock()
        self._appended: dict[type[Record], list[Record]] = {}
        self._blocks: dict[type[Record], list[Mapping[str, Any]]] = {}
        # A table with no rows still gets a part, so that a query on it finds its columns.
        self._replaced: dict[type[Record], Sequence[Record]] = dict.fromkeys(TABLES, ())
        self._files: dict[str, bytes] = {}
        self._unwritten: dict[str, bytes] = {}
        self._parts: dict[type[Record], int] = {}
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="history", daemon=True)
        self._give_up_s = 0.0
        self._abandoned = False
        # Why some rows could not be encoded, and so will never be written.
        self._rows_lost: str | None = None
        self._passes = False
        self.error: str | None = None

    def start(self) -> None:
        """Write what is queued now, and then once a second. If that fails, no folder is left."""
        if self.flush():
            self._thread.start()
        else:
            self._store.discard()

    def append(self, rows: Iterable[Record]) -> None:
        with self._lock:
            for row in rows:
                self._appended.setdefault(type(row), []).append(row)

    def append_columns(self, table: type[Record], columns: Mapping[str, Any]) -> None:
        """Many rows at once, as an array for every field."""
        with self._lock:
            self._appended.setdefault(table, [])
            self._blocks.setdefault(table, []).append(columns)

    def replace(self, table: type[Record], rows: Sequence[Record]) -> None:
        """Make `rows` all of a small table. No table is both appended to and replaced."""
        with self._lock:
            self._replaced[table] = rows

    def put(self, name: str, content: str | bytes) -> None:
        data = content.encode(errors="replace") if isinstance(content, str) else content
        with self._lock:
            self._files[name] = data

    def put_verdict(self, verdict: dict[str, Any]) -> None:
        self._passes = verdict.get("verdict") == Verdict.PASS
        self.put(VERDICT_NAME, json.dumps(verdict, indent=2) + "\n")

    def flush(self) -> bool:
        """Whether everything queued so far is written. If not, `error` says why."""
        with self._flush_lock:
            self._encode()
            # The verdict goes last: whoever sees a final one finds the history complete.
            others = [name for name in self._unwritten if name != VERDICT_NAME]
            self.error = self._write(others) or self._write(list(self._unwritten))
            return self.error is None

    def close(self, timeout_s: float = CLOSE_TIMEOUT_S) -> bool:
        """Whether everything is written. What is not goes to a local folder that `error` names."""
        self._give_up_s = time.monotonic() + (timeout_s if self._store.is_remote else 0)
        self._closing.set()
        self._thread.join(timeout_s)
        if not self._thread.is_alive() and self.error is None:
            self.error = self._rows_lost
            return self.error is None
        self._abandoned = True
        self.error = (self.error or f"the store did not answer for {timeout_s:g} s") + self._spill()
        return False

    def _run(self) -> None:
        try:
            while not self._closing.wait(FLUSH_INTERVAL_S):
                self.flush()
            while not self.flush() and time.monotonic() + _RETRY_S < self._give_up_s:
                time.sleep(_RETRY_S)
        except Exception as error:
            self.error = repr(error)
            raise

    def _write(self, names: list[str]) -> str | None:
        """The first error, if any. An object store takes its time over each file, not over many."""
        errors: list[str] = []
        queue = deque(names)

        def work() -> None:
            with contextlib.suppress(IndexError):
                while not errors:
                    name = queue.popleft()
                    errors.extend(self._write_one(name))

        count = min(len(names), _PARALLEL_PUTS) if self._store.is_remote else 1
        # A pool's threads would keep the process alive for as long as the store is silent.
        threads = [threading.Thread(target=work, daemon=True) for _ in range(count - 1)]
        for thread in threads:
            thread.start()
        work()
        for thread in threads:
            thread.join()
        return errors[0] if errors else None

    def _write_one(self, name: str) -> list[str]:
        if self._abandoned:
            return [self.error or "given up"]
        try:
            self._store.put(name, self._unwritten[name])
        except OSError as error:
            return [f"{name}: {error.strerror or error}"]
        del self._unwritten[name]
        return []

    def _spill(self) -> str:
        self._encode()
        try:
            rescue = Store(tempfile.mkdtemp(prefix="epstress-unsent-"), self._run_id)
            for name, data in dict(self._unwritten).items():
                rescue.put(name, data)
        except (OSError, BadInput):
            return ""
        return f". The rest is in {rescue.location}: copy it over the run's folder"

    def _encode(self) -> None:
        with self._lock:
            appended, self._appended = self._appended, {}
            blocks, self._blocks = self._blocks, {}
            replaced, self._replaced = self._replaced, {}
            files, self._files = self._files, {}
        self._unwritten |= files
        for table, rows in replaced.items():
            self._encode_part(table, 0, rows, ())
        for table, rows in appended.items():
            part = self._parts.get(table, 0)
            self._parts[table] = part + 1
            self._encode_part(table, part, rows, blocks.get(table, ()))
        if self._closing.is_set():
            counts = {table.table: self._parts.get(table, 1) for table in TABLES}
            self._unwritten[PARTS_NAME] = json.dumps(counts).encode()
        if self._rows_lost and self._passes:
            # The folder keeps its last verdict, which says that the run did not finish.
            self._unwritten.pop(VERDICT_NAME, None)

    def _encode_part(
        self,
        table: type[Record],
        part: int,
        rows: Sequence[Record],
        blocks: Sequence[Mapping[str, Any]],
    ) -> None:
        """A value that does not fit its column costs this part, and no other."""
        name = _part_name(table, part)
        try:
            self._unwritten[name] = encode(table, self._run_id, rows, blocks)
        except Exception as error:
            self._rows_lost = self._rows_lost or f"{name} could not be encoded: {error!r:.200}"


def _part_name(table: type[Record], part: int) -> str:
    return f"{table.table}/part-{part:06d}.parquet"
