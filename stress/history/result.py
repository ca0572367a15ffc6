"""A run or a campaign as `stress.api` hands it out."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from stress.errors import BadInput

if TYPE_CHECKING:
    import pyarrow as pa

    from stress.history.reader import Folder


@dataclass(frozen=True)
class Failure:
    """The first cause."""

    kind: str
    step: int | None
    phase: str | None
    message: str


@dataclass(frozen=True)
class Culprit:
    """`kind` is rank, node, link, or unknown, and then `suspects` may name ranks."""

    kind: str
    ranks: list[int]
    nodes: list[int]
    hosts: list[str]
    suspects: list[int]
    evidence: list[str]


class Result:
    """A run or a campaign. It is true only if it passed, so `assert` rejects inconclusive too."""

    def __init__(self, folder: Folder, document: dict[str, Any]) -> None:
        self._folder = folder
        # All of verdict.json, or of isolate.json.
        self.document = document
        # Where the folder is now.
        self.path: str = folder.location
        self.run_id: str = document["run_id"]
        # pass, fail or inconclusive.
        self.verdict: str = document["verdict"]
        self.reason: str = document["reason"]
        # clean, failed, interrupted or not_started.
        self.outcome: str | None = document.get("outcome")
        # Whether a fault that can cause its failure had fired. None if an earlier release ran it.
        self.injected: bool | None = document.get("injected")
        self.steps_completed: int | None = document.get("steps_completed")
        self.stragglers: list[int] = document.get("stragglers", [])

    @classmethod
    def of(cls, folder: Folder) -> Result:
        try:
            return cls(folder, folder.isolation or folder.verdict)
        except KeyError as error:
            raise BadInput(f"{folder.location}: its verdict has no {error}") from None

    @property
    def passed(self) -> bool:
        return self.verdict == "pass"

    @property
    def failure(self) -> Failure | None:
        if not (seen := self.document.get("failure")):
            return None
        return Failure(seen["kind"], seen.get("step"), seen.get("phase"), seen.get("message", ""))

    @property
    def culprit(self) -> Culprit | None:
        if not (seen := self.document.get("culprit")):
            return None
        lists = ("ranks", "nodes", "hosts", "suspects", "evidence")
        return Culprit(seen["kind"], **{name: seen.get(name, []) for name in lists})

    def table(self, name: str) -> pa.Table:
        """One of the run's tables, such as `failures`, or all its trials'. Raises `BadInput`.

        The rows of a damaged part are left out, with a `UserWarning` that names it.
        """
        import pyarrow as pa

        folders = [self._folder, *self._trial_folders()]
        table = pa.concat_tables(folder.table(name) for folder in folders)
        for problem in (problem for folder in folders for problem in folder.child(name).damage):
            warnings.warn(f"rows are left out: {problem}", stacklevel=2)
        return table

    def trials(self) -> list[Result]:
        """The runs of a campaign, in order. Raises `BadInput`.

        One whose verdict is damaged is left out, with a `UserWarning` that names it.
        """
        trials = []
        for folder in self._trial_folders():
            try:
                trials.append(Result.of(folder))
            except BadInput as error:
                warnings.warn(f"a trial is left out: {error}", stacklevel=2)
        return trials

    def _trial_folders(self) -> list[Folder]:
        return self._folder.children("" if self._folder.isolation else "trials")

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return f"<{self.verdict}: {self.reason} ({self.path})>"
