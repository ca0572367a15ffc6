"""Reads `py-spy dump` output: as `sample_ranks` stores it, as engines log it, or as pasted."""

import contextlib
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from pydantic import BaseModel, ValidationError

from stress.machine.rank_processes import RankName, Status, parse_title
from stress.machine.stacks import NOTES_PREFIX, StackProblem

# Nothing is anchored at the start of a line, where a log collector may have put a prefix.
_PROCESS = re.compile(r"\bProcess (\d{1,10}): (\S.*)")
_THREAD = re.compile(r"\bThread (\w{1,20}) \((?:active|idle)[+\w]{0,8}\)(?:: \"(.*)\")?$")
_LOCATION = re.compile(r"(\S+\.py|<[\w .]+>)(?::(\d{1,9}))?\)|(\S+\.so[.\d]*)\)")
_COLOUR = re.compile(r"\x1b\[[\d;]{0,20}m")
_MAIN = '"MainThread"'
_MAX_LINE = 2000
# A dump is over after this many lines in a row that are no part of it.
_MAX_STRAY_LINES = 8


@dataclass(frozen=True)
class Frame:
    function: str
    """With its class, if py-spy gave that."""
    file: str
    line: int | None = None
    is_native: bool = False

    @property
    def name(self) -> str:
        return self.function.rpartition(".")[2]

    def __str__(self) -> str:
        return f"{self.name} ({self.file}{f':{self.line}' if self.line else ''})"


@dataclass
class ThreadStack:
    is_main: bool
    frames: list[Frame] = field(default_factory=list)
    """The innermost comes first."""


class Seen(BaseModel, frozen=True):
    """The notes of `machine.stacks`. A pasted dump has none."""

    host: str | None = None
    rank: int | None = None
    at_s: float | None = None
    status: Status | None = None
    cpu_s: float | None = None
    wakeups: int | None = None
    problem: StackProblem | None = None
    gpu_busy: bool | None = None
    fabric_bytes: int | None = None
    resending: bool = False


@dataclass
class ProcessSample:
    """One process at one moment."""

    pid: int
    title: str
    line: int
    """Where it starts in the text, counted from 1."""
    seen: Seen = field(default_factory=Seen)
    threads: list[ThreadStack] = field(default_factory=list)

    @property
    def main(self) -> ThreadStack | None:
        return next((thread for thread in self.threads if thread.is_main), None)

    @property
    def name(self) -> RankName | None:
        name = parse_title(self.title)
        return name if self.seen.rank is None else replace(name or RankName(), rank=self.seen.rank)


def parse_stacks(text: str | Iterable[str]) -> list[ProcessSample]:
    """Every dump in a text or in its lines, in order. Whatever else is there is passed over."""
    samples: list[ProcessSample] = []
    strays = _MAX_STRAY_LINES
    for number, whole in enumerate(text.split("\n") if isinstance(text, str) else text, 1):
        if strays >= _MAX_STRAY_LINES and "Process " not in whole and _MAIN not in whole:
            continue
        line = _COLOUR.sub("", whole[:_MAX_LINE]).replace("\xa0", " ").rstrip()
        if found := _PROCESS.search(line):
            samples.append(ProcessSample(int(found[1]), found[2], number))
            strays = 0
        elif _MAIN in line and (strays >= _MAX_STRAY_LINES or samples[-1].main):
            # This dump's title was cut off. A main thread has the id of its process.
            found, strays = _THREAD.search(line), _MAX_STRAY_LINES
            if found and found[1].isdecimal():
                samples.append(ProcessSample(int(found[1]), "python", number))
                samples[-1].threads.append(ThreadStack(is_main=True))
                strays = 0
        elif strays < _MAX_STRAY_LINES:
            strays = 0 if _add_line(samples[-1], line) else strays + bool(line)
    return [sample for sample in samples if sample.threads or sample.seen.status]


def _add_line(sample: ProcessSample, line: str) -> bool:
    """Returns whether the line belongs to the dump."""
    if NOTES_PREFIX in line:
        with contextlib.suppress(ValidationError):
            sample.seen = Seen.model_validate_json(line.partition(NOTES_PREFIX)[2])
        return True
    if found := _THREAD.search(line):
        is_main = found[2] == "MainThread" or found[1] == str(sample.pid)
        sample.threads.append(ThreadStack(is_main))
        return True
    before, _, after = line.rpartition(" (")
    if sample.threads and before.strip() and (found := _LOCATION.fullmatch(after)):
        line_number = int(found[2]) if found[2] else None
        frame = Frame(before.split()[-1], found[1] or found[3], line_number, bool(found[3]))
        sample.threads[-1].frames.append(frame)
        return True
    # These are the variables of `--locals`, and the native frames that have a source file.
    return bool(sample.threads) and "    " in line
