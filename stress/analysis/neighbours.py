"""What side traffic and a switch of the expert map add to the account of a failure."""

from collections.abc import Sequence

from stress.analysis.evidence import Evidence
from stress.analysis.first_cause import STALE_MAP, has_rechecked
from stress.analysis.wording import numbered
from stress.history.records import FailureRow
from stress.kinds import Phase
from stress.markers.position import Stage, stage_of


def in_side_traffic(evidence: Evidence) -> list[str]:
    """Sentences on the ranks whose side traffic had begun and not ended when all stood still."""
    schedule, statuses = evidence.schedule, evidence.first_statuses
    opened = [status for status in statuses if status.side_traffic_open]
    if not opened or stage_of(opened[0].position) is not Stage.STEPS:
        return []
    said = f"side traffic had begun and not ended on {numbered('rank', [s.rank for s in opened])}"
    place, positions = schedule.place(opened[0].position), {s.position for s in statuses}
    others = [status.rank for status in statuses if not status.side_traffic_open]
    in_one_dispatch = len(positions) == 1 and place.phase is Phase.DISPATCH
    if not (others and in_one_dispatch and schedule.waits(opened[0].position)):
        return [said]
    said += f", and not on {numbered('rank', others)}, and all stand in {place}"
    if not evidence.gpus:
        return [said]
    return [
        said,
        "ranks that order dispatch and a collective differently can deadlock: the collective "
        "holds SMs while it waits for the peers, and dispatch cannot start without them",
    ]


def late_to_switch(evidence: Evidence, alike: Sequence[FailureRow]) -> set[int]:
    """The ranks that alone routed by the last map, going by the wrong data of one round.

    A receiver tells only of its first wrong row, so it cannot show that the other senders were
    right. Their own sums can: tokens that reach the wrong experts come back wrong.
    """
    received = [row for row in alike if row.buffer == "received" and row.mismatch != "lost"]
    # A row that went astray for another reason may fit the last map by chance, but not two.
    if len(received) < 2 or any(row.mismatch != STALE_MAP for row in received):
        return set()
    senders = {sender for row in received for sender in row.senders}
    wrong_sums = {row.rank for row in alike if row.buffer == "combined"}
    all_have_told = all(has_rechecked(status, received[0]) for status in evidence.statuses)
    return senders if all_have_told and wrong_sums == senders else set()
