"""How much of a stretch of time some processes lost to the host, or spent on work of their own.

A process that makes no progress is hung only if it had the chance to make some. The kernel says
whether it had: it counts each thread's time on a core, and its wait for one.
"""

import os
import time
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from stress.machine.processes import descendants

# Where the kernel keeps no such counts, this share of the time is taken to have been lost.
_SHARE_IF_UNKNOWN = 0.9
# The kernel's PF_EXITING and PF_DUMPCORE.
_ENDING_FLAGS = 0x4 | 0x200


@dataclass(frozen=True)
class Thread:
    # As /proc has it: R on a core or waiting for one, S asleep, D in the kernel, T stopped.
    state: str
    page_faults: int
    ran_s: float
    # The kernel adds a wait to this only when it is over.
    waited_s: float
    # A large process takes seconds to dump its core and give its memory back.
    is_ending: bool = False


@dataclass(frozen=True)
class Activity:
    """The threads of some processes at one moment, and those of their descendants, by id."""

    time_s: float
    threads: dict[int, Thread]
    descendants: dict[int, Thread]

    def excused_s(self, before: "Activity") -> float:
        """The part of the time since `before` that says nothing of whether they are hung."""
        elapsed_s = self.time_s - before.time_s
        if not any(thread.ran_s for thread in self.threads.values()):
            return elapsed_s * _SHARE_IF_UNKNOWN
        if self.threads.keys() != before.threads.keys() or self._runs_a_program(before):
            return elapsed_s
        preempted_s = woken_late_s = 0.0
        for tid, now in self.threads.items():
            then = before.threads[tid]
            if now.is_ending or "D" in then.state + now.state or now.page_faults > then.page_faults:
                # It dies, reads from a disk or touches new memory. A loop that waits does not.
                return elapsed_s
            if then.state == now.state == "R":
                # Threads that compute lose their time side by side.
                preempted_s = max(preempted_s, elapsed_s - (now.ran_s - then.ran_s))
            else:
                # A message wakes one thread after another, so their waits add up.
                woken_late_s += now.waited_s - then.waited_s
        # The two overlap as much as they would by chance.
        return min(elapsed_s, preempted_s + woken_late_s * (1 - preempted_s / elapsed_s))

    def _runs_a_program(self, before: "Activity") -> bool:
        """Such as a compiler. A helper process that only sleeps does not count."""
        at_work = any(thread.state in "RD" for thread in self.descendants.values())
        return at_work or self.descendants.keys() != before.descendants.keys()


class ActivityReader:
    def __init__(self) -> None:
        self._searched: object = None
        self._descendants: list[int] = []

    def read(self, pids: Collection[int]) -> Activity:
        # The search reads every process of the host, so it is repeated only if there is a new one.
        newest = Path("/proc/loadavg").read_bytes().split()[-1]
        if self._searched != (newest, set(pids)):
            self._searched = (newest, set(pids))
            self._descendants = [process.pid for process in descendants(*pids)]
        return Activity(time.monotonic(), _threads_of(pids), _threads_of(self._descendants))


def _threads_of(pids: Collection[int]) -> dict[int, Thread]:
    threads = {}
    for pid in pids:
        try:
            for tid in os.listdir(f"/proc/{pid}/task"):  # noqa: PTH208
                threads[int(tid)] = _thread(Path(f"/proc/{pid}/task/{tid}"))
        except (OSError, IndexError):
            # It has ended, which shows as a change in the set of threads.
            continue
    return threads


def _thread(folder: Path) -> Thread:
    fields = (folder / "stat").read_bytes().rpartition(b")")[2].split()
    try:
        ran_ns, waited_ns, _ = map(int, (folder / "schedstat").read_bytes().split())
    except FileNotFoundError:
        ran_ns = waited_ns = 0
    page_faults, is_ending = int(fields[7]) + int(fields[9]), bool(int(fields[6]) & _ENDING_FLAGS)
    return Thread(fields[0].decode(), page_faults, ran_ns / 1e9, waited_ns / 1e9, is_ending)
