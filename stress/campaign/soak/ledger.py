"""The trials that a soak has counted. It is all that a resumed soak needs to know."""

import contextlib
import dataclasses
import json
import secrets
from collections.abc import Iterator
from typing import Any

from pydantic import TypeAdapter, ValidationError

from stress.analysis.signature import Signature
from stress.campaign.folder import CampaignFolder
from stress.errors import BadInput, CannotStart
from stress.history.results.base import WhatRan
from stress.kinds import Word

LOST_NODE = "lost_node"
# The two owners of a `Sample` that are not nodes. Ledgers store these, so they cannot be reworded.
THE_DRIVER, THE_REFERENCE_TRIAL = "the driver", "the reference trial"
_FOLDER, _OWNER_NAME = "ledger", "ledger/driver"
# An object store cannot append, so the last part is written again after each trial.
_LINES_IN_A_PART = 64


class TrialOutcome(Word):
    CLEAN = "clean"
    CONTAINED = "contained"
    FAILED = "failed"
    INCONCLUSIVE = "inconclusive"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Problem:
    """One occurrence of a finding."""

    signature: str
    kind: str
    phase: str | None = None
    mismatch: str | None = None
    message: str
    hosts: tuple[str, ...] = ()
    # Whether it is its run's first cause, which `shrink` can work on.
    is_the_cause: bool = False
    # Whether it is a failure that the trial's fault can have caused.
    injected: bool = False

    @classmethod
    def of(cls, signature: Signature, message: str, **more: Any) -> "Problem":
        kind, phase, mismatch = signature.kind, signature.phase, signature.mismatch
        return cls(
            signature=str(signature),
            kind=kind,
            phase=phase,
            mismatch=mismatch,
            message=message,
            **more,
        )


@dataclasses.dataclass(frozen=True)
class Sample:
    metric: str
    of: str
    # Changes when the process does, and a new series begins.
    epoch: str
    value: float


@dataclasses.dataclass(frozen=True, kw_only=True)
class Entry:
    """One trial, as a line of the ledger."""

    number: int
    run_id: str
    role: str
    result: TrialOutcome
    reason: str
    cell: dict[str, str]
    lethal: bool
    hollow: bool = False
    started: bool
    # How much of the soak's time had been used when the trial ended.
    elapsed_s: float
    dispatches: int
    duration_s: float = 0.0
    # Each node's host.
    hosts: tuple[str, ...]
    ran: WhatRan
    problems: tuple[Problem, ...] = ()
    samples: tuple[Sample, ...] = ()
    warnings: tuple[str, ...] = ()
    # Only in a clean trial: the versions of epstress and of the libraries that its ranks loaded.
    versions: dict[str, str] = dataclasses.field(default_factory=dict)

    @property
    def lost_a_node(self) -> bool:
        return any(problem.kind == LOST_NODE for problem in self.problems)


_ENTRY = TypeAdapter(Entry)


class Ledger:
    def __init__(self, writer: CampaignFolder) -> None:
        self._writer, self._folder = writer, writer.reader
        self.driver = secrets.token_hex(4)
        self._lines: list[bytes] = []
        self._unwritten: dict[str, bytes] = {}
        # The trials that have a finding and are not written yet.
        self.unwritten_failures: list[Entry] = []

    def claim(self) -> None:
        """Mark this driver as the owner, so that an earlier one stops. Raises `BadInput`."""
        self._writer.put(_OWNER_NAME, self.driver.encode())

    def check_claim(self) -> None:
        owner = None
        # While the store is away, nothing can be written to it either.
        with contextlib.suppress(BadInput):
            owner = self._folder.read(_OWNER_NAME)
        if owner not in (None, self.driver.encode()):
            raise CannotStart(
                f"another driver has resumed {self._writer.location}, so this one ends"
            )

    def read(self) -> Iterator[Entry]:
        """The entries in order, read one part at a time. Raises `BadInput`."""
        number = 0
        names = self._folder.files(_FOLDER)
        for name in (name for name in names if name.startswith(f"{_FOLDER}/part-")):
            self._lines = (self._folder.read(name) or b"").splitlines(keepends=True)
            for index, line in enumerate(self._lines):
                where = f"{self._folder.child(name).location}:{index + 1}"
                try:
                    entry = _ENTRY.validate_json(line)
                except ValidationError:
                    raise BadInput(f"{where}: damaged, so the soak cannot be resumed") from None
                if entry.number != number:
                    raise BadInput(
                        f"{where}: trial {number} is missing, so the soak cannot be resumed"
                    )
                number += 1
                yield entry

    def add(self, entry: Entry) -> None:
        part, place = divmod(entry.number, _LINES_IN_A_PART)
        line = json.dumps(_ENTRY.dump_python(entry), separators=(",", ":")) + "\n"
        self._lines = [*self._lines[:place], line.encode()]
        self._unwritten[f"{_FOLDER}/part-{part:06d}.jsonl"] = b"".join(self._lines)
        if entry.problems:
            self.unwritten_failures.append(entry)

    def flush(self) -> None:
        """Write the new entries. After a `BadInput`, the rest are kept for the next call."""
        for name in sorted(self._unwritten):
            self._writer.put(name, self._unwritten[name])
            del self._unwritten[name]
        self.unwritten_failures.clear()
