"""Watches one rank from outside: its board, its output, its events and its process."""

import contextlib
import json
import math
import os
import time
from collections import deque
from pathlib import Path
from typing import Any

import numpy as np

from stress.kinds import FailureKind
from stress.machine.processes import look_up
from stress.markers import position as at
from stress.markers.board import Board, Slot
from stress.markers.gaps import GapMeter
from stress.markers.pace import PaceMeter
from stress.markers.position import Place, Schedule, Stage
from stress.markers.status import STOPPED_STATES, RankCounters, RankStatus
from stress.scenario.schema import MAX_STEPS, Scenario
from stress.targets.reports import RankReport
from stress.targets.synthetic.alarms import alarming_lines
from stress.targets.synthetic.failure_classifier import FailureClassifier
from stress.targets.synthetic.ledger import FaultLedger, TrafficLedger
from stress.targets.synthetic.logs import Log
from stress.targets.synthetic.pipes import LinePipe
from stress.targets.synthetic.rank.mismatches import Check
from stress.targets.synthetic.timeline import PhaseTimeline

# Of what a rank prints between two reports, this much is kept at each end.
_KEPT_CHARACTERS = 2**17
# What a rank printed last may say why it died.
_LAST_WORDS_LINES, _LAST_WORDS_LINE_BYTES = 200, 4000
# How long a rank is given to describe a mismatch that its GPU has flagged.
_DESCRIBE_S = 2.0
_IDLE_BEFORE_STATE_S = 0.1


class RankMonitor:
    def __init__(self, scenario: Scenario, rank: int, origin_ns: int) -> None:
        self.rank = rank
        self.board = Board.create(scenario.topology.ranks)
        self.end_at(scenario.workload.steps or MAX_STEPS)
        self.output, self.events = LinePipe(), LinePipe(max_line_bytes=math.inf)
        self.faults = FaultLedger(scenario, rank, self.board, origin_ns)
        self._origin_ns = origin_ns
        self._schedule = Schedule.of(scenario)
        self._timeline = PhaseTimeline(rank, self.board, self._schedule, origin_ns)
        self._timeline.progress_ns = self.now_ns()
        self._traffic = TrafficLedger(self.board.peers)
        self._pace = PaceMeter(self._schedule)
        self.gaps = GapMeter(scenario.workload.check_every) if scenario.deadlines.is_auto else None
        self._classifier = FailureClassifier(scenario, rank)
        self._log = Log(_KEPT_CHARACTERS)
        self._last_words: deque[tuple[float, bytes]] = deque(maxlen=_LAST_WORDS_LINES)
        # For each peer that its library has ever masked: the rank's last marker at that time.
        self._masked_at: dict[int, int] = {}
        self._facts: dict[str, Any] = {}
        self._progress = self._undescribed = self._seen_running_ns = 0
        self._flagged_s: float | None = None
        self._raised = self._gap_told = self._flag_told = self._dismissed = False
        self._exit_code: int | None = None
        self.pid: int | None = None
        self.gone = False
        self.cannot_start: str | None = None

    @property
    def urgent(self) -> bool:
        return bool(self._classifier.observations)

    @property
    def done(self) -> bool:
        return self._timeline.spans.last_position == at.stage_exit(Stage.STEPS)

    @property
    def needs_ticks(self) -> bool:
        """Whether anything must be done for it between one report and the next."""
        return self._timeline.on_gpu or self.faults.may_thaw

    @property
    def has_marked(self) -> bool:
        return self._timeline.spans.last_position != at.NOWHERE

    @property
    def is_held(self) -> bool:
        """Whether it waits for the driver, or for the end of a planned idle gap."""
        slots, rests = self.board.slots, self._timeline.progress_ns > self.now_ns()
        return bool(slots[Slot.HELD] or slots[Slot.GATE] or rests)

    @property
    def has_a_new_shape(self) -> bool:
        """GPU libraries compile or tune a kernel for a batch size when they first meet it."""
        timeline = self._timeline
        return timeline.on_gpu and self.gaps is not None and not self.gaps.has_run(timeline.load)

    def progress_ns(self) -> int:
        """When it wrote its latest marker, or when the idle gap that began there ends."""
        self._drain()
        return self._timeline.progress_ns

    def now_ns(self) -> int:
        return time.monotonic_ns() - self._origin_ns

    def end_at(self, step: int) -> None:
        self.board.slots[Slot.END] = step
        self.board.slots[Slot.LIMIT] = step

    def forked(self, pid: int) -> None:
        self.pid = self._facts["pid"] = pid
        self._timeline.progress_ns = self.now_ns()

    def dismiss(self) -> None:
        """What a rank does once its peers are being killed is no evidence. Wrong data still is."""
        self.look()
        self._dismissed = True

    def add_to_log(self, text: str) -> None:
        """For words about the rank. Unlike its own output, they are not searched for errors."""
        self._log.add(text)

    def exited(self, code: int) -> None:
        self.gone = True
        self.look(final=True)
        if not self._dismissed:
            self._exit_code = code
            for time_s, line in self._last_words:
                self._classifier.printed(line.decode(errors="replace"), self._place(), time_s)
            self._classifier.exited(code, self._place(), self.now_ns() / 1e9)

    def look(self, final: bool = False) -> None:
        """In the reverse of the order in which a rank writes, so no news is seen without its cause.

        A rank reports a mismatch, then ends the step, then marks that it is done.
        """
        self._drain()
        self._progress = self.board.slots[Slot.PROGRESS]
        described = self.board.slots[Slot.REPORTED_MISMATCHES]
        self._undescribed = self._progress & at.POINT_MASK & ~described
        events, output = self.events.read(), self.output.read_block(final)
        if events or output:
            self._drain()
        self._look_at_masks()
        now_s = self.now_ns() / 1e9
        self._look_at_markers(now_s, final)
        if output:
            self._read(output, now_s)
        for event in events:
            kind, body = json.loads(event)
            self._hear(kind, body, now_s)

    def report(self, final: bool = False) -> RankReport:
        self.look(final)
        now_ns = self.now_ns()
        report = RankReport(
            status=self._status(now_ns),
            rows=[*self._timeline.take(now_ns, final), *self.faults.take(now_ns / 1e9, self.gone)],
            arrivals=self._traffic.take(now_ns / 1e9, final),
            observations=self._classifier.observations,
            facts=self._facts,
            output=str(self._log),
            recent=self._timeline.recent(),
        )
        self._classifier.observations, self._facts, self._log = [], {}, Log(_KEPT_CHARACTERS)
        return report

    def account(self) -> RankCounters:
        self.look()
        return RankCounters(
            peers={name: counts.copy() for name, counts in self.board.peers.items()},
            pace=self._pace.pace(),
            idle_s=max(0, self.now_ns() - self._timeline.progress_ns) / 1e9,
        )

    def note_starvation(self) -> None:
        """The kernel counts the time for which the rank was ready to run and had no core."""
        if self.pid and not self.gone and self._timeline.on_gpu:
            with contextlib.suppress(OSError, IndexError):
                total_ns = int(Path(f"/proc/{self.pid}/schedstat").read_bytes().split()[1])
                self._pace.note_starvation(self.now_ns(), total_ns)

    def close(self) -> None:
        self.output.close()
        self.events.close()
        os.close(self.board.fd)

    def _drain(self) -> None:
        markers = self._timeline.drain(self.now_ns())
        if len(markers):
            self.output.forget_blocking()
        self.note_starvation()
        self._pace.add(markers)
        if self.gaps is not None:
            self.gaps.add(markers)

    def _place(self) -> Place:
        return self._schedule.place(self._timeline.spans.last_position)

    def _read(self, output: bytes, now_s: float) -> None:
        self._log.add(output.decode(errors="replace"))
        lines = output.rsplit(b"\n", _LAST_WORDS_LINES + 1)[-_LAST_WORDS_LINES - 1 : -1]
        self._last_words.extend((now_s, line[:_LAST_WORDS_LINE_BYTES]) for line in lines)
        for line in () if self._dismissed else alarming_lines(output):
            self._classifier.printed(line, self._place(), now_s)

    def _hear(self, kind: str, body: dict[str, Any], now_s: float) -> None:
        if kind == "facts":
            self._facts |= body
        elif kind == "mismatch":
            self._classifier.add("check", self._place(), now_s, **body)
        elif kind == "cannot_start":
            self.cannot_start = body["message"]
            self._log.add(f"{self.cannot_start}\n")
        elif kind == "exception" and not self._dismissed:
            self._raised = True
            self._log.add(f"{body['text'].rstrip()}\n")
            self._classifier.raised(body["text"], body["summary"], self._place(), now_s)

    def _look_at_masks(self) -> None:
        """A CPU rank writes its last marker as the flag. A GPU writes 1, some time after it."""
        flags = self.board.peers["masked"]
        peers = [peer for peer in np.flatnonzero(flags).tolist() if peer not in self._masked_at]
        written = flags[peers].tolist()
        if peers:
            self._drain()
        last = max(0, self._timeline.spans.last_position)
        for peer, flag in zip(peers, written, strict=True):
            self._masked_at[peer] = flag if at.pack(Stage.WARMUP) <= flag <= last else last

    def _look_at_markers(self, now_s: float, final: bool) -> None:
        gap = self._timeline.spans.gap
        if gap is not None and not self._gap_told:
            self._gap_told, place = True, at.place_of(gap)
            message = f"rank {self.rank} left out {place} and went on"
            kind = FailureKind.DP_BATCH_MISMATCH
            self._classifier.add("markers", place, now_s, kind=kind, message=message)
        self._flagged_s = (self._flagged_s or now_s) if self._undescribed else None
        if self._flagged_s is None or self._flag_told:
            return
        if final or now_s - self._flagged_s > _DESCRIBE_S:
            self._flag_told = True
            names = [check.name.lower() for check in Check if self._undescribed >> check & 1]
            message = f"the '{names[0]}' check failed on the GPU, and the rank gave no details"
            kind = FailureKind.WRONG_RESULT
            self._classifier.add("check", self._place(), now_s, kind=kind, message=message)

    def _status(self, now_ns: int) -> RankStatus:
        slots, timeline = self.board.slots, self._timeline
        idle_s = max(0, now_ns - timeline.progress_ns) / 1e9
        process = None
        if self.pid and not self.gone and idle_s > _IDLE_BEFORE_STATE_S:
            process = look_up(self.pid)
        if process and process.state not in STOPPED_STATES:
            self._seen_running_ns = now_ns
        stage, step, _, _ = at.unpack(self._progress & ~at.POINT_MASK)
        held, gate = slots[Slot.HELD], slots[Slot.GATE]
        return RankStatus(
            rank=self.rank,
            pid=self.pid,
            position=timeline.spans.last_position,
            idle_s=idle_s,
            blocked_s=self.output.blocked_s,
            gap=timeline.spans.gap,
            process_state=process.state if process else "",
            ran_s=max(0, self._seen_running_ns - timeline.progress_ns) / 1e9,
            exit_code=self._exit_code,
            held_at=held - 1 if held else None,
            gate=gate - 1 if gate else None,
            started_steps=slots[Slot.STARTED_STEPS],
            steps=step if stage is Stage.STEPS else 0,
            checked_batches=slots[Slot.CHECKED_BATCHES],
            unreported_mismatch=bool(self._undescribed),
            overruns=timeline.overruns,
            raised=self._raised,
            rows=timeline.rows_received,
            load=timeline.load,
            gpu_bytes=slots[Slot.GPU_BYTES],
            side_traffic_open=bool(slots[Slot.SIDE_TRAFFIC_OPEN]),
            map_switches=slots[Slot.MAP_SWITCHES],
            experts_received=slots[Slot.EXPERTS_RECEIVED],
            masked=tuple(sorted(self._masked_at)),
            masked_at=tuple(position for _, position in sorted(self._masked_at.items())),
        )
