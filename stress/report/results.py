"""Opens the stored result of any command as its typed model."""

import contextlib
import shlex
from dataclasses import dataclass
from typing import Any

from stress.errors import BadInput
from stress.history.reader import ISOLATE_NAME, Folder
from stress.history.results.base import FolderResult
from stress.history.results.isolate import IsolateResult
from stress.history.results.run import RunResult
from stress.history.results.series import RepeatResult, ShrinkResult, SweepResult
from stress.history.results.snapshot import SnapshotResult
from stress.history.results.soak import SoakResult
from stress.history.writer import VERDICT_NAME

_PATHS = ("path", "scenario", "example", "first_trial")
_COMMANDS = ("replay", "shrink", "resume")
_MODELS: dict[str, type[FolderResult]] = {
    "run": RunResult,
    "repeat": RepeatResult,
    "sweep": SweepResult,
    "shrink": ShrinkResult,
    "soak": SoakResult,
    "isolate": IsolateResult,
    "snapshot": SnapshotResult,
}
# Those that have a page.
RESULT_TYPES = tuple(kind for kind in _MODELS if kind != "snapshot")


@dataclass(frozen=True)
class OpenedResult:
    folder: Folder
    # One of `RESULT_TYPES`, `snapshot`, or a type that a later release has added.
    type: str
    # The file's JSON, unchanged.
    written: dict[str, Any]
    # Its paths and commands name the place where the folder is now.
    result: FolderResult


def open_result(location: str) -> OpenedResult:
    """Raises `BadInput`."""
    return result_in(Folder.of_result(location))


def result_in(folder: Folder) -> OpenedResult:
    written = folder.isolation or folder.verdict
    kind = "isolate" if folder.isolation else str(written.get("type", "run"))
    where = folder.child(ISOLATE_NAME if folder.isolation else VERDICT_NAME).location
    moved = _moved(written, str(written.get("path")), folder.location) | {"path": folder.location}
    result = _MODELS.get(kind, FolderResult).read(moved, where)
    if isinstance(result, RunResult) and result.contradiction:
        raise BadInput(f"{where}: damaged: {result.contradiction}")
    return OpenedResult(folder, kind, written, result)


def _moved(value: Any, was: str, now: str, key: str = "") -> Any:
    """Rewrite the paths in stored JSON, so that its commands work where the folder is now."""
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
