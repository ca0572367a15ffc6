"""Blames the library itself, once every rank and every link is shown to be sound."""

from stress.analysis import fabric
from stress.analysis.evidence import Blame, Evidence
from stress.analysis.first_cause import has_rechecked, own_errors, wrong_results
from stress.history.records import FailureRow
from stress.kinds import MISCOUNTED, CulpritKind, FailureKind, Phase
from stress.markers import position as at
from stress.markers.status import RankStatus

_KERNEL_ERRORS = (FailureKind.ILLEGAL_ADDRESS, FailureKind.DEVICE_ASSERT)
# A fault in any process on a shared GPU makes waiting kernels time out at once.
_LONG_ENOUGH_S = 2.0


def software(evidence: Evidence, first: FailureRow) -> Blame | None:
    """For a failure that no rank, node or link has been blamed for."""
    if evidence.nic is not None:
        links = fabric.why_sound(evidence, first)
    else:
        links = (
            "every rank is on one GPU, with no link between them" if evidence.on_one_gpu else None
        )
    if links and (ranks := _why_no_rank(evidence, first)):
        return Blame(kind=CulpritKind.SOFTWARE, evidence=(first.message, ranks, links))
    return None


def failed_in_the_library(evidence: Evidence) -> bool:
    """Whether each rank that failed by itself did so in a kernel of a dispatch or a combine."""

    def in_a_kernel(row: FailureRow) -> bool:
        if row.kind == FailureKind.LAUNCH_FAILURE:
            # A GPU that fails says the same, so on a GPU of its own it is the rank's.
            return evidence.on_one_gpu
        printed_by_one = row.kind == FailureKind.EP_ASSERTION and row.source == "output"
        return row.kind in _KERNEL_ERRORS or printed_by_one

    errors = own_errors(evidence)
    return bool(errors) and all(
        row.rank in evidence.gpus
        and in_a_kernel(row)
        and _in_an_exchange(evidence, evidence.statuses[row.rank])
        for row in errors
        if row.rank is not None
    )


def _why_no_rank(evidence: Evidence, first: FailureRow) -> str | None:
    if first.source == "nic":
        return "the library's kernels write their requests themselves"
    if first.kind == FailureKind.WRONG_RESULT:
        return _why_no_rank_altered(evidence, first)
    if fabric.is_a_timeout(evidence, first):
        waited_s = min(status.idle_s for status in evidence.first_statuses if not status.done)
        return _why_no_rank_is_late(evidence) if waited_s >= _LONG_ENOUGH_S else None
    if failed_in_the_library(evidence):
        return "that was inside the library's own kernel, on a GPU that every rank shares"
    return None


def _why_no_rank_altered(evidence: Evidence, first: FailureRow) -> str | None:
    alike = [
        row
        for row in wrong_results(evidence)
        if (row.step, row.layer, row.buffer) == (first.step, first.layer, first.buffer)
    ]
    one_element = len(alike) == 1 and first.mismatch == "altered" and first.element is not None
    if one_element and (first.bit is not None or first.buffer != "received"):
        # Memory that fails changes a bit or an element, and the receiver's may have.
        return None
    if len(alike) == 1 and first.mismatch == MISCOUNTED:
        # A count sums numbers from every rank, so one bad bit on any of them would explain it.
        return None
    statuses, senders = evidence.statuses, {sender for row in alike for sender in row.senders}
    if first.buffer is not None and all(
        rank < len(statuses) and has_rechecked(statuses[rank], first) for rank in senders
    ):
        return "the senders' buffers were intact, and more changed than a flipped bit explains"
    # Ranks that hang in the library never come to describe the wrong data, or to recheck theirs.
    return _why_no_rank_is_late(evidence)


def _why_no_rank_is_late(evidence: Evidence) -> str | None:
    """Only the soft NIC can show that a job has stopped, and is not merely slow."""
    unfinished = [status for status in evidence.statuses if not status.done]
    schedule = evidence.schedule
    all_wait = all(
        not status.stopped
        and (schedule.waits(status.position) or schedule.overlaps(status.position) or status.held)
        for status in unfinished
    )
    in_exchange = any(_in_an_exchange(evidence, status) for status in unfinished)
    has_stopped = evidence.nic is not None and evidence.nic.quiet_s >= _LONG_ENOUGH_S
    if all_wait and in_exchange and has_stopped:
        return "every rank had entered its call, and none had died or stopped"
    return None


def _in_an_exchange(evidence: Evidence, status: RankStatus) -> bool:
    position = status.position
    if not evidence.schedule.waits(position) or at.stage_of(position) is at.Stage.INIT:
        return False
    return at.unpack(position)[3].phase in (Phase.DISPATCH, Phase.COMBINE)
