"""The one loop in which a server's run waits: it hears the agents and the load, and sees stalls."""

import math
from collections.abc import Callable

from stress.history.records import FailureRow
from stress.kinds import FailureKind, Phase
from stress.runner.recorder import Recorder
from stress.runner.server.nodes import ServerNodes
from stress.runner.server.requests import RequestBook
from stress.scenario.schema import Deadlines

_LISTEN_S = 0.1
# Longer than the agents take to report, so that ranks whose markers stand still are at rest.
_REST_S = 0.6
# The stacks are taken this long before a stall is called, so that its culprit is known soon after.
_EARLY_S = 1.0


class Failed(Exception):
    """Something wrong has been observed, so the run goes on to examine it."""


class Watch:
    def __init__(
        self,
        deadlines: Deadlines,
        record: Recorder,
        book: RequestBook,
        nodes: ServerNodes | None,
        on_tick: Callable[[], None],
    ) -> None:
        self.record, self.book, self.nodes = record, book, nodes
        self._deadlines, self._on_tick = deadlines, on_tick
        # The key of `deadlines` that is in force.
        self.stage = "warmup"
        # What else is due in each turn of the loop, such as the next requests and faults.
        self.duties: list[Callable[[], None]] = []
        self._calls = self._batches = 0
        self._moved_s = self._computed_s = record.now_s()

    @property
    def deadline_s(self) -> float:
        return self._deadlines.seconds(self.stage)

    def until(self, is_done: Callable[[], bool]) -> None:
        """Raises `Failed` at the first observation. A wait for requests so always has an end."""
        while True:
            if self.record.observations:
                raise Failed
            if is_done():
                return
            self.tick()
            if not self.record.observations:
                self._note_a_stall()

    def for_at_most(self, seconds: float, is_done: Callable[[], bool] = bool) -> bool:
        """Wait whatever is observed. Returns whether it was done in time."""
        end_s = self.record.now_s() + seconds
        while not is_done() and self.record.now_s() < end_s:
            self.tick()
        return is_done()

    @property
    def still_s(self) -> float:
        """For how long no marker has moved. Without the plugin, none ever does."""
        return self.record.now_s() - self._moved_s

    def is_at_rest(self) -> bool:
        """After its last request, vLLM goes on with dummy batches for a while."""
        return self.book.is_idle and self.still_s > _REST_S

    def tick(self) -> None:
        if self.nodes is None:
            self._on_tick()
        else:
            self.nodes.poll()
            self._note_markers(self.nodes)
        self.book.listen(_LISTEN_S if self.nodes is None else 0.0)
        for duty in self.duties:
            duty()

    def _note_markers(self, nodes: ServerNodes) -> None:
        markers = list(filter(None, nodes.markers()))
        calls = sum(one.calls for one in markers)
        # A dummy batch has its DP sync too.
        batches = sum(one.syncs - one.dummy_batches for one in markers)
        if calls != self._calls:
            self._calls, self._moved_s = calls, self.record.now_s()
        if batches > self._batches:
            self._batches, self._computed_s = batches, self.record.now_s()

    def _note_a_stall(self) -> None:
        waited_s, now_s = self.book.waited_s, self.record.now_s()
        # A long prompt gives no token for many batches, which the plugin shows to be work.
        is_prefilling = self.book.long_prompts and waited_s < self._deadlines.warmup
        working_s = now_s - self._computed_s if is_prefilling and self._batches else math.inf
        stalls = [(min(waited_s, working_s), "no request got a token")]
        if self.nodes is not None:
            stalls += [
                (one.stopped_s, f"{one.title} stood still") for one in self.nodes.processes()
            ]
            silence_s = self.nodes.fleet.silence_s
            stalls += [(silence_s[n], f"node {n} did not answer") for n in self.nodes.silent_nodes]
        seconds, what = max(stalls)
        if self.nodes is not None and seconds < max(
            self.deadline_s / 2, self.deadline_s - _EARLY_S
        ):
            self.nodes.forget_stacks()
        elif self.nodes is not None:
            self.nodes.ask_for_stacks()
        if seconds >= self.deadline_s:
            limit = f"deadlines.{self.stage} is {self.deadline_s:g} s"
            row = FailureRow(
                kind=FailureKind.STALL,
                phase=Phase.UNKNOWN,
                message=f"{what} for {seconds:.1f} s ({limit})",
                source="watchdog",
                time_s=now_s,
            )
            self.record.observe(row, seconds)
