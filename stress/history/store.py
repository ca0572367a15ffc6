"""Where a run's folder lives. Every file appears whole or not at all."""

import os
from pathlib import Path

from stress.errors import BadInput


class Store:
    """The folder of one run. Making it proves that it can be written."""

    def __init__(self, out: str, run_id: str) -> None:
        self._root = Path(out).expanduser().absolute() / run_id
        self.location = str(self._root)
        try:
            self._root.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise BadInput(f"--out {out}: cannot be written: {error.strerror}") from None
        try:
            self._root.mkdir()
        except FileExistsError:
            raise BadInput(f"{self._root} exists already: choose another --run-id") from None
        except OSError as error:
            raise BadInput(f"--out {out}: cannot be written: {error.strerror}") from None

    def put(self, name: str, data: bytes) -> None:
        """Create or replace a file. Raises `OSError`."""
        path = self._root / name
        path.parent.mkdir(exist_ok=True)
        # Readers of a Parquet folder pass over names that start with a dot.
        partial = path.with_name(f".{path.name}.{os.getpid()}.tmp")
        try:
            partial.write_bytes(data)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
