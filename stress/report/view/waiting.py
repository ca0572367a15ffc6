"""Where each rank stood when the run failed, and for whom it waited."""

import re
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from stress.kinds import FailureKind
from stress.report.view.calls import Call, Order
from stress.report.view.run import RankRole, RunView
from stress.report.view.windows import Floats

# After these failures nobody waits: the ranks run on, or all stop at once.
_NO_WAITS = (FailureKind.WRONG_RESULT, FailureKind.DP_BATCH_MISMATCH)
_CLOCK_SLACK_S = 1e-6


@dataclass(frozen=True, order=True)
class Stand:
    """Sorted from furthest behind. Those that say nothing of where a rank stood come last."""

    unknown: bool
    order: tuple[int, ...]
    words: str


_UNRECORDED = Stand(True, (0,), "no call recorded")
_WENT_ON = Stand(True, (1,), "last calls only summarised")
_NOT_BEGUN = Stand(False, (-1,), "before init")


@dataclass(frozen=True)
class RankWait:
    """Each of `ranks` waited for each of `awaited`."""

    ranks: tuple[int, ...]
    awaited: tuple[int, ...]
    # The library's own timeout said so. Otherwise it follows from the markers.
    named: bool


class Waiting:
    def __init__(self, run: RunView) -> None:
        self._run = run
        self.applies = (
            run.failure is not None
            and run.failure.kind not in _NO_WAITS
            and run.failure.source != "markers"
            and (run.has_last_calls or bool(self._named()))
        )
        self._current = [self._current_call(rank) for rank in range(run.ranks)]
        self.stands = [self._stand(rank, call) for rank, call in enumerate(self._current)]
        # The ranks that were inside a call that needs their peers, each with that call.
        self.inside = {
            call.rank: call
            for call in self._current
            if call and self.applies and call.exit_s is None and call.needs_every_rank
            if not self.stands[call.rank].unknown
            and run.roles.get(call.rank) is not RankRole.CULPRIT
        }
        self._saw = {row["rank"]: row["kind"] for row in reversed(run.observations)}
        self.waits = [*self._named(), *self._inferred()] if self.applies else []

    def went_on(self, rank: int) -> bool:
        """Whether the rank ended more calls after its last calls were recorded."""
        run = self._run
        if run.stood_still or not run.has_last_calls:
            return False
        latest_s = max((call.latest_s for call in run.calls[rank]), default=-np.inf)
        return bool(run.phases.windows.ended_s[rank] > latest_s + _CLOCK_SLACK_S)

    @property
    def failed_round(self) -> str:
        """The failure's step and layer, in the words that end the name of a call."""
        failure = self._run.failure
        if failure is None or failure.step is None:
            return ""
        return f" of step {failure.step}, layer {failure.layer or 0}"

    def words(self, rank: int) -> str:
        """What became of a rank. The step and layer are left out if they are the failure's."""
        saw = self._saw.get(rank)
        if not self.applies:
            return f"saw {saw}" if saw else ""
        stand = self.stands[rank]
        if rank in self.inside:
            words = f"{saw or 'waits'} {stand.words}"
        elif missed := self._missed_call(rank):
            words = f"never entered {missed.place}"
        else:
            words = stand.words if stand.unknown else f"last seen {stand.words}"
        return re.sub(rf"{self.failed_round}\b", "", words)

    def _missed_call(self, rank: int) -> Call | None:
        """The call that a rank never entered. None unless its record is known to be whole."""
        run, call = self._run, self._current[rank]
        is_whole = run.stood_still or run.observer == rank
        if not is_whole or run.blames_a_node or (call and call.exit_s is None):
            return None
        waits = [wait for wait in self.waits if not wait.named and rank in wait.awaited]
        calls = (self.inside[waiter] for wait in waits for waiter in wait.ranks)
        return min(calls, key=lambda call: call.order, default=None)

    def arrival_shares(self) -> Floats | None:
        """[rank, peer]: the share of its time in calls that passed before the peer had entered."""
        run = self._run
        times: dict[Order, Floats] = defaultdict(lambda: np.full((2, run.ranks), np.nan))
        for calls in run.calls:
            for call in calls:
                if call.needs_every_rank and call.step is not None:
                    times[call.order][:, call.rank] = call.enter_s, self._end_s(call)
        if not times:
            return None
        before, spent = np.zeros((run.ranks, run.ranks), np.float32), np.zeros(run.ranks)
        late = np.empty_like(before)
        for enter_s, exit_s in times.values():
            spent += (inside_s := np.nan_to_num(exit_s - enter_s).clip(min=0))
            since = (enter_s - np.nanmin(enter_s)).astype(np.float32)
            np.fmax(np.subtract(since[None, :], since[:, None], out=late), 0, out=late)
            before += np.minimum(late, inside_s.astype(np.float32)[:, None], out=late)
        for wait in (wait for wait in self.waits if not wait.named):
            calls = [self.inside[rank] for rank in wait.ranks]
            open_s = np.array([self._end_s(call) - call.enter_s for call in calls])
            before[np.ix_(wait.ranks, wait.awaited)] += np.nan_to_num(open_s)[:, None]
        return np.asarray((before / np.where(spent > 0, spent, np.nan)[:, None]).clip(0, 1))

    def _end_s(self, call: Call) -> float:
        if call.exit_s is not None:
            return call.exit_s
        failed_s = self._run.failed_s
        is_known = failed_s is not None and call.rank in self.inside
        return max(failed_s or 0.0, call.enter_s) if is_known else np.nan

    def _current_call(self, rank: int) -> Call | None:
        calls = self._run.calls[rank] if self._run.has_last_calls else []
        # The host launches a graph ahead of the device, so a replay says nothing of where that is.
        calls = [call for call in calls if call.phase != "graph_replay"]
        unfinished = [call for call in calls if call.exit_s is None]
        return unfinished[-1] if unfinished else max(calls, key=lambda c: c.latest_s, default=None)

    def _stand(self, rank: int, call: Call | None) -> Stand:
        if self.went_on(rank):
            return _WENT_ON
        if call is None:
            in_init = self._run.failure is not None and self._run.failure.phase == "init"
            known = self._run.stood_still or self._run.roles.get(rank) is RankRole.CULPRIT
            return _NOT_BEGUN if in_init and known else _UNRECORDED
        left = call.exit_s is not None
        return Stand(False, (*call.order, left), f"{'after' if left else 'in'} {call.place}")

    def _named(self) -> list[RankWait]:
        ranks = range(self._run.ranks)
        return [
            RankWait((row["rank"],), awaited, named=True)
            for row in self._run.observations
            if row["rank"] is not None and row["rank"] in ranks
            if (awaited := tuple(peer for peer in row["awaited"] or () if peer in ranks))
        ]

    def _inferred(self) -> list[RankWait]:
        """Ranks in a call wait for those furthest behind, who have not entered it."""
        run = self._run
        # Of ranks that were still moving, one may seem behind only for being noted earlier.
        certain = {
            rank: stand
            for rank, stand in enumerate(self.stands)
            if not stand.unknown and (run.stood_still or run.roles.get(rank) is RankRole.CULPRIT)
        }
        if not certain:
            return []
        hindmost = min(certain.values())
        awaited = tuple(rank for rank, stand in certain.items() if stand == hindmost)
        ahead = tuple(rank for rank in self.inside if self.stands[rank] > hindmost)
        return [RankWait(ahead, awaited, named=False)] if ahead else []
