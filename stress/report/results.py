"""Opens the result of any command, and says it again on a terminal."""

import contextlib
import shlex
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from stress.errors import BadInput
from stress.history.reader import ISOLATE_NAME, Folder
from stress.history.writer import VERDICT_NAME
from stress.kinds import Verdict
from stress.scenario.document import printable
from stress.scenario.topology import MAX_RANKS

_PATHS = ("path", "scenario", "example", "first_trial")
_COMMANDS = ("replay", "shrink", "resume")


class _Part(BaseModel):
    """Only what a report leans on. A default stands for a field that an early release lacked."""

    model_config = ConfigDict(extra="allow")


class _Any(_Part):
    format: int
    run_id: str
    verdict: Literal["pass", "fail", "inconclusive"]
    reason: str
    warnings: list[str] = []


class _Failure(_Part):
    kind: str
    step: int | None
    phase: str | None
    message: str = ""
    detected_after_s: float


class _Culprit(_Part):
    kind: str
    ranks: list[int]
    nodes: list[int]
    suspects: list[int] = []
    machines: list[dict[str, Any]] = []
    evidence: list[str] = []


class _Checks(_Part):
    every: int
    rows: int


class _Run(_Any):
    name: str
    outcome: str
    backend: str
    transport: str
    transport_evidence: str | None = None
    nodes: int = Field(gt=0)
    ranks: int = Field(gt=0, le=MAX_RANKS)
    hosts: int
    gpus: int
    shared_gpus: bool
    steps_completed: int
    failure: _Failure | None
    culprit: _Culprit | None
    consequences: list[str] = []
    stragglers: list[int] = []
    slow_links: list[list[int]] = []
    slow_evidence: list[str] = []
    loaded: list[int] = []
    load_evidence: list[str] = []
    faults: list[dict[str, Any]] = []
    rerun: dict[str, Any] | None = None
    survival: dict[str, Any] | None = None
    checks: _Checks
    speed: dict[str, Any] | None = None
    placement: list[dict[str, Any]] = []
    hardware: dict[str, Any] = {"xids": [], "nics": []}
    labels: dict[str, str] = {}
    first_step_s: float | None = None
    path: str
    replay: str

    @model_validator(mode="after")
    def _adds_up(self) -> "_Run":
        if self.ranks % self.nodes:
            raise ValueError("the ranks do not divide among the nodes")
        if (self.failure is None) != (self.culprit is None):
            raise ValueError("a failure and a culprit come together")
        return self


class _Soak(_Any):
    trials: int
    counts: dict[str, int]
    dispatches: int
    findings: list[dict[str, Any]]
    coverage: dict[str, Any]
    drift: list[dict[str, Any]]
    nodes: int
    ranks: int
    hosts: int
    gpus: int
    duration_s: float


_MODELS: dict[str, type[_Any]] = {"run": _Run, "soak": _Soak}


@dataclass(frozen=True)
class Result:
    folder: Folder
    # run, isolate, or the `type` of a campaign.
    type: str
    # The file as it is, and with defaults filled in and the place where the folder is now.
    written: dict[str, Any]
    document: dict[str, Any]

    @property
    def verdict(self) -> Verdict:
        return Verdict(self.document["verdict"])


def open_result(location: str) -> Result:
    """Raises `BadInput`."""
    return result_in(Folder.of_result(location))


def result_in(folder: Folder) -> Result:
    written = folder.isolation or folder.verdict
    kind = "isolate" if folder.isolation else str(written.get("type", "run"))
    try:
        document = _MODELS.get(kind, _Any).model_validate(written).model_dump()
    except ValidationError as error:
        where = folder.child(ISOLATE_NAME if folder.isolation else VERDICT_NAME).location
        raise BadInput(f"{where}: damaged: {_problem(error)}") from None
    moved = _moved(document, str(document.get("path")), folder.location)
    return Result(folder, kind, written, moved | {"path": folder.location})


def _moved(value: Any, was: str, now: str, key: str = "") -> Any:
    """A folder is often read on another machine, where its commands should still work."""
    if isinstance(value, dict):
        return {name: _moved(item, was, now, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_moved(item, was, now) for item in value]
    if not isinstance(value, str) or was == now:
        return value
    if key in _COMMANDS:
        with contextlib.suppress(ValueError):
            return shlex.join(_moved(word, was, now, "path") for word in shlex.split(value))
    is_inside = key in _PATHS and f"{value}/".startswith(f"{was}/")
    return now + value.removeprefix(was) if is_inside else value


def _problem(error: ValidationError) -> str:
    first = error.errors()[0]
    return printable(": ".join(filter(None, (".".join(map(str, first["loc"])), first["msg"]))))
