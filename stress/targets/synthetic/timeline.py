"""Turns one rank's markers into rows of `phases`: summaries of all, and a few calls in full."""

import numpy as np
from numpy.typing import NDArray

from stress.history.records import PhaseRow
from stress.kinds import Phase
from stress.markers import position as at
from stress.markers.board import Board, Slot
from stress.markers.load import Load
from stress.markers.position import Point, Schedule, Stage
from stress.markers.ring import POSITION, TIME, VALUE, RingReader
from stress.markers.spans import (
    ENTER_NS,
    EXIT_NS,
    NO_SPANS,
    OPEN,
    ROWS,
    SpanBuilder,
    Summary,
    summarise,
)

WINDOW_NS = 500_000_000
DETAILED_SPANS = 64
# A window's slowest call is kept if it is the slowest yet, or this many times the median.
OUTLIER_FACTOR = 10


class PhaseTimeline:
    """Times are nanoseconds since the run began."""

    def __init__(self, rank: int, board: Board, schedule: Schedule, origin_ns: int) -> None:
        self._rank = rank
        self._board = board
        self._origin_ns = origin_ns
        self._host, self._device = RingReader(board.host_ring), RingReader(board.device_ring)
        self.spans = SpanBuilder(schedule)
        self._window: list[NDArray[np.int64]] = []
        self._window_start_ns = self._drained_ns = self._detailed = 0
        self._recent = NO_SPANS
        self._slowest_ns: dict[Phase, int] = {}
        self._rows: list[PhaseRow] = []
        self.progress_ns = self.rows_received = 0
        self._attends = schedule.attention_tp > 0
        self._quiet_ns = round(schedule.quiet_s * 1e9)
        self.load = Load()

    @property
    def overruns(self) -> int:
        return self._host.overruns + self._device.overruns

    @property
    def on_gpu(self) -> bool:
        return self._board.slots[Slot.DEVICE_CLOCK_OFFSET_NS] != 0

    @property
    def clock(self) -> str:
        return clock_of(self.on_gpu)

    def drain(self, now_ns: int) -> NDArray[np.int64]:
        """Returns the new markers."""
        overruns = self.overruns
        markers = self._host.drain()
        offset_ns = self._board.slots[Slot.DEVICE_CLOCK_OFFSET_NS]
        if offset_ns:
            from_device = self._device.drain()
            from_device[:, TIME] += offset_ns
            markers = np.concatenate([markers, from_device])
        if len(markers):
            markers[:, TIME] -= self._origin_ns
            # A GPU's clock drifts, but its marker was written between this look and the last.
            written_ns = max(int(markers[-1, TIME]), self._drained_ns)
            self.progress_ns = max(min(self.progress_ns, now_ns), min(written_ns, now_ns))
            if markers[-1, POSITION] & at.POINT_MASK == Point.IDLE_ENTER:
                # A planned rest counts as progress, so deadlines run from its end.
                self.progress_ns += self._quiet_ns
            self._keep(self.spans.add(markers, self.overruns > overruns))
        if self._attends:
            loads = markers[markers[:, POSITION] & at.POINT_MASK == Point.ATTENTION_ENTER, VALUE]
            self.load = Load.unpack(int(loads[-1])) if len(loads) else self.load
        self._drained_ns = now_ns
        return markers

    def take(self, now_ns: int, final: bool) -> list[PhaseRow]:
        if self._window and (final or now_ns - self._window_start_ns >= WINDOW_NS):
            self._close_window()
            self._window_start_ns = now_ns
        rows, self._rows = self._rows, []
        return rows

    def recent(self) -> NDArray[np.int64]:
        return np.concatenate([self._recent, self.spans.open_spans()])

    def _keep(self, spans: NDArray[np.int64]) -> None:
        self._window.append(spans)
        self._recent = np.concatenate([self._recent, spans[-DETAILED_SPANS:]])[-DETAILED_SPANS:]
        counted = self._recent[self._recent[:, ROWS] >= 0, ROWS]
        self.rows_received = int(counted[-1]) if len(counted) else self.rows_received
        first = spans[: DETAILED_SPANS - self._detailed]
        self._detailed += len(first)
        self._rows += detail_rows(self._rank, "first", first, self.clock)

    def _close_window(self) -> None:
        spans, self._window = np.concatenate(self._window), []
        for summary in summarise(spans):
            self._rows.append(self._summary_row(summary))
            record_ns = self._slowest_ns.get(summary.phase, 0)
            if summary.max_ns > min(record_ns, OUTLIER_FACTOR * summary.p50_ns):
                self._slowest_ns[summary.phase] = max(record_ns, summary.max_ns)
                self._rows += detail_rows(self._rank, "slowest", summary.slowest, self.clock)

    def _summary_row(self, summary: Summary) -> PhaseRow:
        return PhaseRow(
            rank=self._rank,
            detail="summary",
            phase=summary.phase,
            step=summary.last_step,
            first_step=summary.first_step,
            enter_s=summary.enter_ns / 1e9,
            exit_s=summary.exit_ns / 1e9,
            count=summary.count,
            duration_s=summary.total_ns / summary.count / 1e9,
            p50_s=summary.p50_ns / 1e9,
            p99_s=summary.p99_ns / 1e9,
            max_s=summary.max_ns / 1e9,
            rows=summary.mean_rows,
            clock=self.clock,
        )


def clock_of(on_gpu: bool) -> str:
    return "device" if on_gpu else "host"


def detail_rows(rank: int, why: str, spans: NDArray[np.int64], clock: str) -> list[PhaseRow]:
    rows = []
    for span in spans.tolist():
        place, ended = at.place_of(span[POSITION]), span[EXIT_NS] != OPEN
        stage, _, _, point = at.unpack(span[POSITION])
        if stage is not Stage.STEPS and point is not Point.STAGE_ENTER and why == "first":
            # The span of the whole stage stands for the rounds of a warm-up.
            continue
        rows.append(
            PhaseRow(
                rank=rank,
                detail=why,
                phase=place.phase,
                step=place.step,
                layer=place.layer,
                microbatch=None if place.step is None else point.microbatch,
                enter_s=span[ENTER_NS] / 1e9,
                exit_s=span[EXIT_NS] / 1e9 if ended else None,
                duration_s=(span[EXIT_NS] - span[ENTER_NS]) / 1e9 if ended else None,
                rows=span[ROWS] if span[ROWS] >= 0 else None,
                clock=clock,
            )
        )
    return rows
