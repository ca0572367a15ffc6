"""Names the culprit from evidence alone, and says `unknown` rather than guess."""

import statistics
from collections.abc import Iterable, Sequence

from stress.analysis import fabric
from stress.analysis import first_cause as causes
from stress.analysis.evidence import Blame, Evidence
from stress.analysis.first_cause import has_rechecked
from stress.analysis.links import name_links
from stress.analysis.load import in_attention, may_be_attending
from stress.analysis.masks import MASKED
from stress.analysis.neighbours import late_to_switch
from stress.analysis.pauses import is_frozen, lost_nodes
from stress.analysis.software import failed_in_the_library, software
from stress.analysis.wording import numbered
from stress.history.records import FailureRow
from stress.kinds import MISCOUNTED, CulpritKind, FailureKind
from stress.markers import position as at
from stress.markers.position import Point, Stage
from stress.markers.status import RankStatus

# A rank whose experts have this many times the median load may simply be busy.
HEAVY_LOAD = 2.0
_MIN_ABSENCE_S = 0.5
# For each buffer that can be wrong, the one in which its senders recheck what they sent.
_RECHECKED_IN = {
    **dict.fromkeys(("expert_output", "combined"), "expert_output"),
    **dict.fromkeys(("side_sent", "side_received"), "side_sent"),
    **dict.fromkeys(("weights_sent", "weights_received"), "weights_sent"),
}


def blame(evidence: Evidence, first: FailureRow) -> Blame:
    culprit = _by_the_ranks(evidence, first)
    if culprit.kind is not CulpritKind.RANK and lost_nodes(evidence, first):
        return culprit
    damage = fabric.damage(evidence)
    if culprit.kind is CulpritKind.UNKNOWN:
        if findings := damage + fabric.blockages(evidence, first):
            return name_links(evidence, findings, measured=True)
        return software(evidence, first) or culprit
    if (
        damage
        and first.kind != FailureKind.PROCESS_DIED
        and not fabric.is_a_timeout(evidence, first)
    ):
        # What a rank does with a request that was lost or altered is no fault of its own.
        link = name_links(evidence, damage, measured=True)
        return blame_nobody((*culprit.ranks, *link.ranks), *culprit.evidence, *link.evidence[:1])
    return culprit


def _by_the_ranks(evidence: Evidence, first: FailureRow) -> Blame:
    if first.source == "markers":
        gaps = [row for row in evidence.observations if row.source == "markers"]
        return blame_ranks(evidence, [row.rank for row in gaps], *(row.message for row in gaps))
    if first.kind == FailureKind.WRONG_RESULT:
        return _wrong_data(evidence, first)
    if first.kind == FailureKind.DP_BATCH_MISMATCH:
        return _scheduling(evidence)
    lost = lost_nodes(evidence, first)
    if first.kind == FailureKind.PROCESS_DIED:
        return _deaths(evidence, first, lost)
    if first in causes.own_errors(evidence):
        return _own_error(evidence, first)
    absence = _absence(evidence, first, lost)
    if lost and not (absence and absence.kind is CulpritKind.RANK):
        return blame_silent_nodes(evidence, lost)
    return absence or _nobody_is_absent(evidence, first)


def blame_ranks(evidence: Evidence, ranks: Iterable[int | None], *reasons: str) -> Blame:
    named = sorted({rank for rank in ranks if rank is not None})
    if len(named) == len(evidence.statuses) > 1:
        return blame_nobody(
            named, *reasons, "the same is true of every rank, so it sets none apart"
        )
    nodes = tuple(sorted({evidence.node_of(rank) for rank in named}))
    return Blame(kind=CulpritKind.RANK, ranks=tuple(named), nodes=nodes, evidence=reasons)


def _nodes(evidence: Evidence, nodes: Iterable[int], *reasons: str) -> Blame:
    named = tuple(sorted(nodes))
    ranks = tuple(s.rank for s in evidence.statuses if evidence.node_of(s.rank) in named)
    return Blame(kind=CulpritKind.NODE, ranks=ranks, nodes=named, evidence=reasons)


def blame_nobody(suspects: Iterable[int | None], *reasons: str) -> Blame:
    named = tuple(sorted({rank for rank in suspects if rank is not None}))
    return Blame(kind=CulpritKind.UNKNOWN, suspects=named, evidence=reasons)


def _scheduling(evidence: Evidence) -> Blame:
    rows = [row for row in evidence.observations if row.kind == FailureKind.DP_BATCH_MISMATCH]
    refusing = numbered("rank", sorted({row.rank for row in rows if row.rank is not None}))
    return blame_nobody(
        (),
        f"the batch was refused by {refusing} before any token was exchanged",
        "the cause is in how batches are made: not a rank, and not the fabric",
    )


def blame_silent_nodes(evidence: Evidence, silent: frozenset[int]) -> Blame:
    reason = f"no heartbeat comes from the agent of {numbered('node', silent)}"
    if len(silent) == evidence.nodes:
        return blame_nobody(
            (), reason, "none answers, so the driver may be the one that is cut off"
        )
    return _nodes(evidence, silent, reason, "the other agents answer")


def _deaths(evidence: Evidence, first: FailureRow, lost: frozenset[int]) -> Blame:
    """An agent may see a rank die just before it dies itself. Then the node has died."""
    deaths = causes.unexplained_deaths(evidence)
    dead_nodes = frozenset(row.node for row in deaths if row.rank is None and row.node is not None)
    if first.node in dead_nodes:
        return blame_silent_nodes(evidence, dead_nodes | lost)
    deaths = [row for row in deaths if row.node not in dead_nodes]
    ranks = [row.rank for row in deaths]
    unexplained = f"no earlier error of {numbered('rank', ranks)} explains that"
    return blame_ranks(evidence, ranks, *(row.message for row in deaths), unexplained)


def _own_error(evidence: Evidence, first: FailureRow) -> Blame:
    assert first.rank is not None
    ranks = {row.rank for row in causes.own_errors(evidence)}
    if first.kind == FailureKind.OUT_OF_MEMORY and (hog := _memory_hog(evidence, first.rank)):
        return hog
    if failed_in_the_library(evidence):
        said = f"a kernel of the library failed on {numbered('rank', ranks)}: {first.message}"
        return blame_nobody(ranks, said, "that kernel works on what other ranks send it")
    if len(ranks) > 1:
        return blame_nobody(ranks, f"{numbered('rank', ranks)} each failed by themselves, together")
    position = evidence.statuses[first.rank].position
    behind = [s.rank for s in evidence.statuses if s.position < position and not s.ended]
    if behind and at.stage_of(position) is not Stage.STEPS:
        return blame_nobody(
            ranks, f"{numbered('rank', behind)} had not come as far, and may fail alike"
        )
    return blame_ranks(
        evidence, ranks, f"rank {first.rank} alone failed by itself: {first.message}"
    )


def _memory_hog(evidence: Evidence, victim: int) -> Blame | None:
    """On a shared GPU, the rank that finds no memory need not be the one that took it."""
    gpu = evidence.gpus.get(victim)
    sharers = [s for s in evidence.statuses if gpu and evidence.gpus.get(s.rank) == gpu]
    if len(sharers) < 2:
        return None
    hog = max(sharers, key=lambda status: status.gpu_bytes)
    if hog.gpu_bytes <= 2 * sum(s.gpu_bytes for s in sharers if s is not hog):
        return blame_nobody(
            (s.rank for s in sharers), "these ranks share a GPU, and none holds most"
        )
    held = f"{hog.gpu_bytes / 2**30:.1f} GiB"
    reason = f"rank {hog.rank} holds {held}, far more than the others on its GPU"
    return blame_ranks(evidence, [hog.rank], reason)


def _wrong_data(evidence: Evidence, first: FailureRow) -> Blame:
    alike = [
        row
        for row in causes.wrong_results(evidence)
        if (row.step, row.layer) == (first.step, first.layer)
    ]
    own = [row for row in alike if row.buffer == _RECHECKED_IN.get(first.buffer or "", "sent")]
    if own:
        reasons = [f"rank {row.rank} rechecked what it had sent: {row.message}" for row in own]
        return blame_ranks(evidence, [row.rank for row in own], *reasons)
    seen = [row for row in alike if row.buffer == first.buffer]
    observers = {row.rank for row in seen}
    senders = {sender for row in seen for sender in row.senders}
    said = f"rank {first.rank} saw that {first.message}"
    if first.mismatch == causes.STALE_MAP and (late := late_to_switch(evidence, alike)):
        return blame_ranks(evidence, late, said, "no other rank's tokens came back wrong")
    if first.mismatch == MISCOUNTED:
        everyone = (status.rank for status in evidence.statuses)
        why = "the rows were right, and the count is a sum of numbers from every rank"
        return blame_nobody(everyone, said, why)
    if first.mismatch == MASKED:
        return blame_nobody(observers, said, "no agent had seen that peer die or stall")
    if first.buffer is None or not _have_rechecked(evidence, senders, first):
        return blame_nobody(observers | senders, said, "not every sender has rechecked its buffer")
    # With no sender, the sum itself has one wrong bit that no addend could have caused.
    # Anything more than a bit may as well be the library's doing.
    if len(observers) == 1 and senders <= observers and first.bit is not None:
        return blame_ranks(evidence, observers, said, "that data had passed through no other rank")
    where = "in the library, on the way or on arrival"
    if not senders:
        return blame_nobody(observers, said, f"no sender is known, and it may have changed {where}")
    why = f"the sender's buffer was intact, so it changed {where}"
    return blame_nobody(observers | senders, said, why)


def _have_rechecked(evidence: Evidence, senders: Iterable[int], first: FailureRow) -> bool:
    statuses = evidence.statuses
    return all(rank < len(statuses) and has_rechecked(statuses[rank], first) for rank in senders)


def _absence(evidence: Evidence, first: FailureRow, lost: frozenset[int]) -> Blame | None:
    """Blame goes by arrival: the ranks that are inside a call are waiting for one that is not."""
    # What was last heard of a lost node's ranks is out of date.
    live = [s for s in evidence.first_statuses if not (s.ended or evidence.node_of(s.rank) in lost)]
    stopped = [s for s in live if is_frozen(evidence, first, s.rank)]
    timed_out = first.kind in causes.TIMEOUTS or causes.trapped_while_waiting(evidence, first)
    late = _not_arrived(evidence, first, live, bool(lost)) if timed_out else []
    absent = [s for s in late if s not in stopped]
    reasons = [f"rank {s.rank} is stopped by a signal, {_where(evidence, s)}" for s in stopped]
    reasons += [
        f"rank {s.rank} has been {_where(evidence, s)} for {s.idle_s:.1f} s" for s in absent
    ]
    median = statistics.median(s.rows for s in evidence.first_statuses)
    busy = [s for s in absent if _in_experts(s) and s.rows > HEAVY_LOAD * median]
    loaded = [s for s in absent if may_be_attending(s, evidence.first_statuses)]
    busy += [s for s in absent if s not in (*busy, *loaded) and _may_be_making_rows(evidence, s)]
    guilty = [s for s in (*stopped, *absent) if s not in busy and s not in loaded]
    if guilty:
        return blame_ranks(
            evidence, [s.rank for s in guilty], *reasons, *_waiters(evidence, guilty)
        )
    if loaded:
        loads = [f"rank {s.rank} is under load: it is in the attention of {s.load}" for s in loaded]
        advice = "that is no fault of a rank or of the fabric: raise deadlines.step or send less"
        return blame_nobody((s.rank for s in busy), *loads[:3], advice, *_waiters(evidence, loaded))
    if busy:
        load = f"{numbered('rank', [s.rank for s in busy])} may only be busy, with far more rows"
        return blame_nobody((s.rank for s in busy), *reasons, load)
    return None


def _may_be_making_rows(evidence: Evidence, status: RankStatus) -> bool:
    """A batch that is far larger than its peers' takes time to make, and to check afterwards."""
    tokens = evidence.tokens or [s.load.tokens for s in evidence.first_statuses]
    ours = tokens[status.rank]
    return (
        ours > HEAVY_LOAD * statistics.median_low(tokens)
        and status.idle_s < ours * evidence.token_s
    )


def _not_arrived(
    evidence: Evidence, first: FailureRow, live: list[RankStatus], node_is_lost: bool
) -> list[RankStatus]:
    schedule = evidence.schedule
    # A rank that was away for less was only passing between calls when it was last seen.
    least_s = evidence.deadline_s / 2
    if first.rank is not None:
        least_s = max(_MIN_ABSENCE_S, evidence.first_statuses[first.rank].idle_s / 2)
    away = [s for s in live if not (schedule.waits(s.position) or s.held) and s.idle_s >= least_s]
    # Side traffic that waits for a peer can hold up whatever its rank does next on that GPU.
    away = [s for s in away if not (s.side_traffic_open and s.rank in evidence.gpus)]
    # A rank with an exchange in flight may be held up by it, unless no rank is further behind.
    furthest_behind = min((s.position for s in live), default=at.NOWHERE)
    absent = [s for s in away if not schedule.overlaps(s.position)]
    if node_is_lost:
        # That node may hold up any exchange, or whatever all the other ranks are doing.
        return absent if len(absent) < len(live) else []
    return absent or [s for s in away if s.position == furthest_behind]


def _nobody_is_absent(evidence: Evidence, first: FailureRow) -> Blame:
    awaited = {rank for row in evidence.observations for rank in row.awaited}
    unfinished = [s for s in evidence.first_statuses if not s.done]
    behind = min((s.position for s in unfinished), default=at.NOWHERE)
    suspects = awaited or {s.rank for s in unfinished if s.position == behind}
    reason = "every rank had entered its call, and none had died or stopped"
    if first.kind not in causes.TIMEOUTS:
        suspects = awaited | {row.rank for row in evidence.observations if row.rank is not None}
        reason = "no rank had died or stopped, and this error names none"
    # A peer that was masked gets no more data, and waits for it.
    maskers = [status for status in evidence.statuses if status.masked]
    masks = [f"the library of rank {s.rank} masked {numbered('rank', s.masked)}" for s in maskers]
    return blame_nobody(suspects | {status.rank for status in maskers}, reason, *masks[:3])


def _in_experts(status: RankStatus) -> bool:
    point = status.position & at.POINT_MASK
    return status.position != at.NOWHERE and point in (Point.EXPERTS_ENTER, Point.EXPERTS_ENTER_B)


def _where(evidence: Evidence, status: RankStatus) -> str:
    position = status.position
    entered = position != at.NOWHERE and "ENTER" in Point(position & at.POINT_MASK).name
    inside = evidence.schedule.waits(position) or _in_experts(status) or in_attention(status)
    inside |= entered and at.stage_of(position) is not Stage.STEPS
    return f"{'in' if inside else 'just before'} {evidence.schedule.place(position)}"


def _waiters(evidence: Evidence, absent: Sequence[RankStatus]) -> list[str]:
    places: dict[at.Place, list[int]] = {}
    for status in evidence.first_statuses:
        if status not in absent and evidence.schedule.waits(status.position):
            places.setdefault(evidence.schedule.place(status.position), []).append(status.rank)
    return [f"waiting in {place}: {numbered('rank', ranks)}" for place, ranks in places.items()]
