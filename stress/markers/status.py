"""What an agent can say of one of its ranks at a moment, without the rank's help."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from stress.markers.load import Load
from stress.markers.pace import Pace
from stress.markers.position import NOWHERE, Stage, stage_exit

_NO_LOAD = Load()
# As /proc shows a process that a signal or a debugger has stopped.
STOPPED_STATES = ("T", "t")


@dataclass(frozen=True)
class RankStatus:
    rank: int
    pid: int | None = None
    # Of its last marker.
    position: int = NOWHERE
    # How long ago that was written, or the rank was forked.
    idle_s: float = 0.0
    # For how much of that time it waited for its agent to read its output.
    blocked_s: float = 0.0
    # The first marker that it left out.
    gap: int | None = None
    # The letter in /proc: R running, S sleeping, D in the kernel, T stopped. Read only when idle.
    process_state: str = ""
    # How long after its last marker it was last seen not to be stopped.
    ran_s: float = 0.0
    # As `subprocess` gives it: negative for a signal.
    exit_code: int | None = None
    # The step before which it stands because the driver holds it there.
    held_at: int | None = None
    # The cluster fault for which it waits.
    gate: int | None = None
    started_steps: int = 0
    steps: int = 0
    checked_batches: int = 0
    # Its GPU flagged a mismatch that the host has not described yet.
    unreported_mismatch: bool = False
    overruns: int = 0
    # Its loop ended in an exception.
    raised: bool = False
    # What its experts received in the last batch that was checked.
    rows: int = 0
    # What it said of its requests when it last entered attention.
    load: Load = _NO_LOAD
    # What its allocator holds.
    gpu_bytes: int = 0
    # The peers that its library has given up on, even for a moment.
    masked: tuple[int, ...] = ()
    # For each of those: the position of its last marker when that was first seen.
    masked_at: tuple[int, ...] = ()
    # It has started a round's side traffic, which has not ended.
    side_traffic_open: bool = False
    map_switches: int = 0
    # The experts whose weights came to it from another rank, over all those switches.
    experts_received: int = 0

    @property
    def done(self) -> bool:
        return self.position == stage_exit(Stage.STEPS)

    @property
    def ended(self) -> bool:
        return self.done or self.raised or self.exit_code is not None

    @property
    def held(self) -> bool:
        return self.held_at is not None or self.gate is not None

    @property
    def stopped(self) -> bool:
        return self.process_state in STOPPED_STATES


@dataclass(frozen=True, kw_only=True)
class RankCounters:
    """What is too large to send with every status, and is asked for when the steps are over."""

    # The board's counters, each with an entry for every peer.
    peers: Mapping[str, NDArray[np.int64]]
    pace: Pace
    idle_s: float
