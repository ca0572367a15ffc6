"""What the plugin's markers say of a server whose ranks have come to rest."""

from collections import Counter
from collections.abc import Sequence

from stress.analysis.server_evidence import EngineMarkers


def are_level(markers: Sequence[EngineMarkers | None]) -> bool:
    """Whether ranks at rest have counted alike, without which their counts show nothing."""
    counts = {
        one and (one.syncs, one.dispatches, one.combines, one.layers_begun, one.layers_ended)
        for one in markers
    }
    first = markers[0] if markers else None
    return len(counts) == 1 and first is not None and first.combines == first.layers_ended


def left_out(markers: Sequence[EngineMarkers]) -> dict[int, str]:
    """The ranks that went on without a call, each with the call's name."""
    gaps = {}
    for rank, own in enumerate(markers):
        if own.dispatches < own.layers_ended or own.dispatches < own.layers_begun - 1:
            gaps[rank] = "a dispatch"
        elif own.combines < own.layers_ended:
            gaps[rank] = "a combine"
        elif any(own.syncs < m.syncs and own.layers_begun > m.layers_begun for m in markers):
            gaps[rank] = "the DP sync"
    return gaps


def absent(markers: Sequence[EngineMarkers]) -> list[int]:
    """The ranks that are furthest behind and in no call, while a rank ahead waits in one."""
    fewest = min(one.calls for one in markers)
    if not any(one.inside and one.calls > fewest for one in markers):
        return []
    return [rank for rank, one in enumerate(markers) if one.calls == fewest and not one.inside]


def awaited_phase(markers: Sequence[EngineMarkers]) -> str | None:
    """The call that the absent ranks have not come to."""
    fewest = min(one.calls for one in markers)
    phases = Counter(one.inside for one in markers if one.inside and one.calls == fewest + 1)
    return phases.most_common(1)[0][0] if phases else None
