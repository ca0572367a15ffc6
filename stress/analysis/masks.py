"""A library that masks a peer drops that peer's data. Only a loss seen from outside excuses it."""

from collections.abc import Collection, Iterator, Sequence

from stress.analysis.wording import numbered
from stress.history.records import FailureRow
from stress.kinds import FailureKind
from stress.markers import position as at
from stress.markers.position import Point, Stage
from stress.markers.status import RankStatus
from stress.scenario.schema import Scenario

MASKED = "masked"


def unjustified_masks(
    scenario: Scenario,
    statuses: Sequence[RankStatus],
    lost: Collection[int],
    sound: Collection[int] = (),
) -> Iterator[FailureRow]:
    """One row for each rank that masked a peer which then went on, or which is known as `sound`.

    A library may notice a loss before the watchdog does, so a mask alone shows nothing. Masks of
    the `lost` ranks, and by them, are not judged.
    """
    for status in statuses:
        wronged = [
            (position, peer)
            for peer, position in zip(status.masked, status.masked_at, strict=False)
            if peer not in lost
            and statuses[peer].gap is None
            and (peer in sound or statuses[peer].position >= _goes_on_at(scenario, position))
        ]
        if wronged and status.rank not in lost:
            yield _failure(scenario, status.rank, wronged)


def _goes_on_at(scenario: Scenario, masked_at: int) -> int:
    """The end of a call that the masking rank had yet to enter. A lost peer cannot come to it."""
    stage, step, layer, point = at.unpack(masked_at)
    if stage in (Stage.WARMUP, Stage.STEPS) and point < Point.COMBINE_ENTER:
        return at.pack(stage, step, layer, Point.COMBINE_EXIT)
    if stage is Stage.WARMUP and step + 1 < at.WARMUP_STEPS:
        return at.pack(stage, step + 1, 0, Point.DISPATCH_EXIT)
    if stage is not Stage.STEPS:
        return at.pack(Stage.STEPS, 0, 0, Point.DISPATCH_EXIT)
    if point is Point.STAGE_EXIT:
        return masked_at
    step, layer = divmod(step * scenario.model.layers + layer + 1, scenario.model.layers)
    return at.pack(stage, step, layer, Point.DISPATCH_EXIT)


def _failure(scenario: Scenario, rank: int, wronged: list[tuple[int, int]]) -> FailureRow:
    """It has no `senders`, which would make suspects of peers that did nothing wrong."""
    position, _ = min(wronged)
    stage, step, layer, point = at.unpack(position)
    on_return = point >= Point.COMBINE_ENTER
    call = Point.COMBINE_ENTER if on_return else Point.DISPATCH_ENTER
    place = at.place_of(at.pack(stage, step, layer, call))
    # A GPU may tell of its mask only after the last step.
    is_placed = point is not Point.STAGE_EXIT
    peers = numbered("rank", [peer for _, peer in wronged])
    return FailureRow(
        rank=rank,
        node=scenario.topology.node_of(rank),
        kind=FailureKind.WRONG_RESULT,
        step=place.step if is_placed else None,
        layer=place.layer if is_placed else None,
        phase=place.phase,
        source="check",
        buffer="combined" if on_return else "received",
        mismatch=MASKED,
        message=f"its library masked {peers}, which had not been lost, and left out that data",
    )
