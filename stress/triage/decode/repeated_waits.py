"""Finds the warnings that an engine repeats while it waits, and that no progress follows.

A healthy engine prints these too, as when it compiles. They show a stall only if one process keeps
printing them until the log ends.
"""

from dataclasses import replace
from functools import cache
from typing import Any

import re2

from stress.kinds import Phase
from stress.triage.decode.evidence import LogEvent
from stress.triage.read.line_windows import LogWindow

WAITS_WHILE_SERVING = 2
WAITS_WHILE_STARTING = 5  # compiling and loading take minutes
MAX_LINES_BACK = 60

REPEATED_WAITS = ("engine_waiting", "soft_watchdog", "engine_starting")
# A response's status is no progress: a streamed one is logged before its first token.
_SERVES = (
    rb"fired up and ready|Application startup complete|(?:Prefill|Decode) batch"
    rb"|generation throughput: (?:[1-9]|0\.[1-9])"
)
_STARTS = (
    rb"torch\.compile t|Dynamo bytecode|Compiling a graph|Capturing |Capture cuda graph|[Ww]arm ?up"
    rb"|Loading \w+ checkpoint|[Ll]oading (?:weights )?took|Load weight|Starting to load model"
    rb"|KV cache (?:size|memory)|init engine|[Aa]utotun|server_args=|non-default args"
)


class RepeatedWaits:
    """Follows one file, and costs nothing until a process waits."""

    def __init__(self) -> None:
        # By the message's own event: its first repeat since the last progress, with a count.
        self._since_progress: dict[int, LogEvent] = {}
        self._has_waited = False
        self._unread = 0  # the window's first line that has not been searched for progress

    def saw(self, event: LogEvent, window: LogWindow, index: int) -> None:
        """Note that the line at `index` is one more of `event`."""
        if event.signature.name not in REPEATED_WAITS or event.mentioned:
            return
        self._read_up_to(window, index)
        self._has_waited, self._unread = True, index + 1
        if waiting := self._since_progress.get(id(event)):
            waiting.count += 1
            return
        starting = event.signature.name == "engine_starting" or _is_starting(window, index)
        self._since_progress[id(event)] = replace(
            event,
            line=window.numbers[index],
            stamp=window[index].stamp,
            phase=Phase.INIT if starting else Phase.UNKNOWN,
            count=1,
        )

    def finish(self, window: LogWindow) -> None:
        self._read_up_to(window, window.own.stop)
        self._unread = 0

    def read(self, text: bytes) -> None:
        if self._since_progress and shows_progress(text):
            self._since_progress.clear()

    @property
    def all_answered(self) -> bool:
        return self._has_waited and not self._since_progress

    def unanswered(self) -> list[LogEvent]:
        """The waits that were repeated often enough, at the end of the file."""
        return [
            event
            for event in self._since_progress.values()
            if event.count
            >= (WAITS_WHILE_STARTING if event.phase is Phase.INIT else WAITS_WHILE_SERVING)
        ]

    def _read_up_to(self, window: LogWindow, stop: int) -> None:
        if self._since_progress:
            self.read(b"\n".join(window.raw[max(self._unread, window.own.start) : stop]))


def shows_progress(text: bytes) -> bool:
    """Whether an engine serves in these lines, or takes a step of its start."""
    return _progress().search(text) is not None


def _is_starting(window: LogWindow, index: int) -> bool:
    before = b"\n".join(window.raw[max(index - MAX_LINES_BACK, 0) : index + 1])
    signs = list(_progress().finditer(before))
    return bool(signs) and signs[-1][1] is None


@cache
def _progress() -> Any:
    options = re2.Options()
    options.encoding = re2.Options.Encoding.LATIN1
    return re2.compile(b"(" + _SERVES + b")|" + _STARTS, options)
