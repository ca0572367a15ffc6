"""Names the culprit of a server's failure: by its processes, its links, its markers, its stacks.

Each source is asked only if those before it show nothing, since a cut link or a stopped process
can leave a healthy rank's markers and stack looking guilty.
"""

import math
from dataclasses import replace

from stress.analysis.blame import blame_nobody, blame_ranks, blame_silent_nodes
from stress.analysis.evidence import Blame, Evidence
from stress.analysis.links import bad_paths, name_links
from stress.analysis.pauses import lost_nodes
from stress.analysis.server import markers as marked
from stress.analysis.server.audit import changed_ranks
from stress.analysis.server_evidence import EngineMarkers, ServerEvidence, ServerProcess
from stress.analysis.stacks import diagnose_stacks
from stress.analysis.stacks_findings import Reason
from stress.analysis.stacks_text import parse_stacks
from stress.analysis.wording import counted, numbered
from stress.faults.base import TIMEOUTS
from stress.history.records import FailureRow
from stress.kinds import CulpritKind, FailureKind

# What a log says when one of the server's processes has gone.
_ECHOES_OF_A_DEATH = (FailureKind.PROCESS_DIED, FailureKind.NETWORK_ERROR)
# What a rank says of its peers, or of the way to them.
_COMPLAINTS = (*TIMEOUTS, *_ECHOES_OF_A_DEATH, FailureKind.DP_BATCH_MISMATCH, FailureKind.UNKNOWN)
# A process that follows another into death takes longer than this to do so.
_DEATH_LEAD_S = 0.02
# An agent may see a process stopped this much later than its peers began to wait for it.
_STOP_SLACK_S = 0.5
_SHORTEST_TIMEOUT_S = 2.0


def conclude_server(evidence: Evidence, server: ServerEvidence) -> tuple[int, FailureRow, Blame]:
    """The first cause's index among the observations, the first cause, and the culprit."""
    first = _first_cause(evidence)
    index, markers = evidence.observations.index(first), _markers(server)
    if not server.ranks:
        return index, first, blame_nobody((), "with server.url, no rank can be examined")
    if first.kind == FailureKind.WRONG_RESULT:
        return index, first, _by_gaps(evidence, markers) or _by_audit(evidence, server)
    culprit = (
        _by_state(evidence, server, first)
        or _by_gaps(evidence, markers)
        or _by_links(evidence)
        or _by_deaths(evidence, server, first)
        or _by_the_log(evidence, server, first)
    )
    if culprit is None:
        culprit = _by_arrival(evidence, server, markers)
        if culprit.kind is CulpritKind.RANK and markers and first.source == "watchdog":
            first = replace(first, phase=marked.awaited_phase(markers) or first.phase)
    return index, first, culprit


def is_frozen(process: ServerProcess, deadline_s: float) -> bool:
    return process.stopped_s >= max(deadline_s / 2, deadline_s - _STOP_SLACK_S)


def _first_cause(evidence: Evidence) -> FailureRow:
    """The log's row holds only what was printed before any process died."""
    seen = evidence.observations
    if seen[0].source in ("check", "watchdog"):
        return seen[0]
    logged = [row for row in seen if row.source == "log"]
    errors = [row for row in logged if row.kind not in _ECHOES_OF_A_DEATH]
    deaths = [row for row in seen if row.source in ("exit", "heartbeat")]
    deaths.sort(key=lambda row: (row.source != "heartbeat", row.time_s or 0.0))
    return next(iter((*errors, *deaths, *logged, *seen)))


def _markers(server: ServerEvidence) -> list[EngineMarkers]:
    markers = [rank.markers for rank in server.ranks if rank.markers is not None]
    return markers if len(markers) == len(server.ranks) else []


def _by_state(evidence: Evidence, server: ServerEvidence, first: FailureRow) -> Blame | None:
    """What stands still for less than the deadline has only paused, and is no culprit."""
    if lost := lost_nodes(evidence, replace(first, rank=None)):
        return blame_silent_nodes(evidence, lost)
    limit_s = evidence.deadline_s
    if first.source == "log" and server.longest_wait_s >= _SHORTEST_TIMEOUT_S:
        # The engine's own timeout came before the deadline.
        limit_s = min(limit_s, server.longest_wait_s)
    stopped = [one for one in server.processes if is_frozen(one, limit_s)]
    if not stopped or first.kind not in TIMEOUTS:
        return None
    reasons = [
        f"{one.title} has been stopped by a signal for {one.stopped_s:.1f} s" for one in stopped
    ]
    ranks = [rank for one in stopped for rank in one.ranks]
    return blame_ranks(evidence, ranks, *reasons) if ranks else blame_nobody((), *reasons)


def _by_gaps(evidence: Evidence, markers: list[EngineMarkers]) -> Blame | None:
    gaps = marked.left_out(markers)
    reasons = [f"rank {rank} went on without {call}" for rank, call in gaps.items()]
    return blame_ranks(evidence, gaps, *reasons) if gaps else None


def _by_links(evidence: Evidence) -> Blame | None:
    """Nobody knows what rate the server needs, so only a link that loses packets is named."""
    findings = list(bad_paths(evidence.paths, {}).values())
    return name_links(evidence, findings, measured=True) if findings else None


def _by_deaths(evidence: Evidence, server: ServerEvidence, first: FailureRow) -> Blame | None:
    """The others soon follow the first to die, and the server's exit code says nothing."""
    if first.source != "exit":
        return None
    if server.was_told_to_stop:
        return blame_nobody((), "the server was told to shut down, and then ended its own ranks")
    times_s = {one: one.died_s for one in server.processes if one.died_s is not None}
    end_s = min(times_s.values(), default=math.inf) + _DEATH_LEAD_S + server.clock_error_s
    earliest = [one for one, time_s in times_s.items() if time_s <= end_s]
    # SGLang's ranks can follow within milliseconds, but first say that they have lost a peer.
    silent = [one for one in earliest if not set(one.ranks) & set(server.lost_a_peer)]
    if len(silent) == 1 and times_s[silent[0]] == min(times_s.values()):
        earliest = silent
    ranks = [rank for one in earliest for rank in one.ranks]
    names = " and ".join(one.title for one in earliest[:4]) or "the server's command"
    if len(earliest) != 1 or not ranks:
        return blame_nobody(ranks, f"{names} ended first, which singles out no rank")
    reasons = f"{names} ended before any other process", "it had logged no error of its own"
    return blame_ranks(evidence, ranks, *reasons)


def _by_the_log(evidence: Evidence, server: ServerEvidence, first: FailureRow) -> Blame | None:
    if first.source == "watchdog" or first.kind in TIMEOUTS:
        return None
    named = [rank for rank in (first.rank, *server.log_suspects) if rank is not None]
    named = [rank for rank in named if rank < len(server.ranks)]
    if first.kind not in _COMPLAINTS and server.log_suspects == (first.rank,) and named:
        return blame_ranks(evidence, named, f"rank {first.rank} alone failed: {first.message}")
    return blame_nobody(named, "the error does not show which rank is at fault")


def _by_arrival(evidence: Evidence, server: ServerEvidence, markers: list[EngineMarkers]) -> Blame:
    stacks = diagnose_stacks(parse_stacks(server.stacks), known_stalled=True)
    said = [stacks.summary, *stacks.caveats] if server.stacks else []
    absent = marked.absent(markers) if markers else []
    if absent:
        phase = marked.awaited_phase(markers) or "call"
        said.insert(0, f"{numbered('rank', absent)} did not come to the {phase} that others are in")
    if any(one.died_s is not None for one in server.processes):
        gave_up = "the server gave up waiting first: set deadlines.step below its own timeout"
        return blame_nobody(absent, *said, gave_up)
    if not server.stood_still or any(one.stopped_s for one in server.processes):
        return blame_nobody((), "the ranks were moving or paused when they were examined")
    if stacks.reason is Reason.STOPPED:
        # That process has gone on since, so it had only paused.
        stacks = replace(stacks, culprits=[], awaited=[])
    named = [rank for rank in stacks.culprits if rank < len(server.ranks)]
    if absent:
        # A rank on a GPU can be held outside any call by a kernel that waits for its peers.
        is_plain = len(absent) == 1 and not server.ranks[absent[0]].on_gpu
        named = absent if is_plain and not named else named if set(named) <= set(absent) else []
    if not named:
        return blame_nobody([*absent, *stacks.awaited], *said or ["no rank could be examined"])
    dp_ranks = {None, *(server.ranks[rank].dp_rank for rank in named)}
    if prompts := [one.tokens for one in server.long_prompts if one.dp_rank in dp_ranks]:
        busy = (
            f"{numbered('rank', named)} may only be busy with a prompt of {max(prompts):,} tokens"
        )
        return blame_nobody(named, busy, "if so, raise deadlines.step", *said)
    return blame_ranks(evidence, named, *said)


def _by_audit(evidence: Evidence, server: ServerEvidence) -> Blame:
    changed = changed_ranks(server.ranks)
    reasons = [
        f"rank {rank} received {counted(rows, 'row')} as before the load, and returned others"
        for rank, rows in changed.items()
    ]
    if len(changed) == 1:
        return blame_ranks(evidence, changed, *reasons, "no other rank's experts had changed")
    if changed or any(rank.audits for rank in server.ranks):
        return blame_nobody(changed, *reasons, "a second look at the experts singled out no rank")
    return blame_nobody((), "every rank works on each answer: set server.plugin to tell them apart")
