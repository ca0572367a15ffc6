"""Times how long a node's ranks have all stood still although they could have moved."""

import time
from collections.abc import Collection

from stress.machine.activity import Activity, ActivityReader

_SAMPLE_S = 0.1
# An agent that comes this late was not running itself, as when the whole host is paused.
_LATE_S = 0.3
# The shortest deadline falls between these, so here the driver is told more often than it asks.
_URGENT_S = (0.4, 1.0)


class StandstillClock:
    """It runs only between two samples, so time that nobody watched is never counted."""

    def __init__(self) -> None:
        self._reader = ActivityReader()
        self._progress_ns = -1
        self._before: Activity | None = None
        self.counted_s = 0.0

    @property
    def is_urgent(self) -> bool:
        return _URGENT_S[0] <= self.counted_s < _URGENT_S[1]

    def look(self, progress_ns: int, pids: Collection[int], held: bool, now: bool = False) -> None:
        """`progress_ns` is the time of the node's last marker. `held` ranks wait for epstress.

        Samples are spaced out, unless one is wanted `now`.
        """
        if progress_ns != self._progress_ns:
            self._progress_ns, self._before, self.counted_s = progress_ns, None, 0.0
            return
        before = self._before
        if before is not None and not now and time.monotonic() - before.time_s < _SAMPLE_S:
            return
        activity = self._reader.read(pids)
        self._before = None if held else activity
        if before is not None and not held and activity.time_s - before.time_s < _LATE_S:
            self.counted_s += activity.time_s - before.time_s - activity.excused_s(before)
