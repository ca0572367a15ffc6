"""Cuts `py-spy dump` output out of a log, for `analysis.stacks_text` to read."""

from bisect import bisect_right
from collections import deque
from dataclasses import replace
from typing import TYPE_CHECKING

from stress.triage.decode.recovery import served_before, serves_after
from stress.triage.read.line_windows import LogWindow

if TYPE_CHECKING:
    from stress.analysis.stacks_text import ProcessSample

CUES = ('"MainThread"', "(idle)", "(active)", "(active+gil)", "Seen by epstress:")
LINES_BEFORE = 8  # a thread's line, to its process's title
LINES_AFTER = 400  # and to its outermost frame
MAX_LINES = 500_000

_MARKS = tuple(cue.encode() for cue in CUES)


class StackDumps:
    """The lines of one file that lie around a thread's header. Of too many, the last are kept."""

    def __init__(self) -> None:
        self._lines: deque[tuple[int, bytes]] = deque(maxlen=MAX_LINES)
        self._began_while_serving = False
        # A report may paste older lines after its dumps, so batches must come on both sides.
        self.served_throughout = False

    def take(self, window: LogWindow, index: int) -> None:
        if not any(map(window.raw[index].__contains__, _MARKS)):
            return
        if not self._lines:
            self._began_while_serving = served_before(window, index)
        self.served_throughout = self._began_while_serving and serves_after(window, index)
        taken = bisect_right(window.numbers, self._lines[-1][0]) if self._lines else 0
        # The last line of the text after a block may be cut short.
        stop = min(index + LINES_AFTER, max(window.own.stop, len(window) - 1))
        stop = bisect_right(window.numbers, window.numbers[stop - 1])
        start = max(index - LINES_BEFORE, taken)
        self._lines.extend(zip(window.numbers[start:stop], window.raw[start:stop], strict=True))

    def samples(self) -> list["ProcessSample"]:
        if not self._lines:
            return []
        # Few logs have a dump, and this import takes longer than reading a small log.
        from stress.analysis.stacks_text import parse_stacks

        numbers = [number for number, _ in self._lines]
        found = parse_stacks(line.decode(errors="replace") for _, line in self._lines)
        return [replace(sample, line=numbers[sample.line - 1]) for sample in found]
